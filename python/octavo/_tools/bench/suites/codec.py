"""`codec.encode` and `codec.decode` as shares of the ceiling, and the host's time for a call."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from octavo import codec
from octavo._tools.bench.cast_reference import (
    E4M3,
    check_bits,
    check_form,
    check_rounded,
    divide,
    group_amax,
)
from octavo._tools.bench.casts import DTYPES, cast_series, cast_trial, count_sets, normal
from octavo._tools.bench.row_shapes import ROW_SHAPES
from octavo._tools.bench.suite import GIGABYTES, Case, Contender, Series, Shape, Suite, Trial
from octavo._tools.bench.timers import WallClock

# After its padded codes, a row has a float32 multiplier and four bytes of zeros.
TRAILER_BYTES = 8
_MULTIPLIER = slice(-8, -4)

_LARGEST = 0.9375
# A code of the format stands for the e4m3 value of the same bits, divided by this.
_CODE_UNIT = 256
_EPSILON = 1e-20
_MAX_ROWS_WITHOUT_FLOOR = 20

_ENCODE = "octavo encode"
_DECODE = "octavo decode"
_PLAIN_CAST = "plain cast"


def padded_width(columns: int) -> int:
    return (columns + 3) // 4 * 4


def check_encoded(x: Tensor, payload: Tensor) -> None:
    row_count, columns = x.shape
    check_form("payload", payload, (row_count, padded_width(columns) + TRAILER_BYTES), torch.uint8)
    amax = group_amax(x, "row")
    if row_count > _MAX_ROWS_WITHOUT_FLOOR:
        amax = amax.clamp(min=_EPSILON)
    multiplier = divide(_LARGEST, amax + _EPSILON)

    def expected_payload(rows: slice) -> Tensor:
        numbers = (x[rows].float() * multiplier[rows]).clamp_(-_LARGEST, _LARGEST)
        expected = torch.zeros_like(payload[rows])
        expected[:, :columns] = numbers.mul_(_CODE_UNIT).to(E4M3).view(torch.uint8)
        expected[:, _MULTIPLIER].view(torch.float32).copy_(multiplier[rows])
        return expected

    check_bits("payload", payload, expected_payload)


def check_decoded(payload: Tensor, values: Tensor, *, dtype: torch.dtype) -> None:
    codes = payload[:, :-TRAILER_BYTES].view(E4M3)
    multiplier = payload[:, _MULTIPLIER].view(torch.float32)
    check_form("values", values, codes.shape, dtype)

    def expected_values(rows: slice) -> Tensor:
        return (codes[rows].float().div_(_CODE_UNIT) / multiplier[rows]).to(dtype)

    check_bits("values", values, expected_values)


def _encode_trial(shape: Shape, dtype: torch.dtype, device: torch.device, plain: bool) -> Trial:
    return cast_trial(
        count_sets(shape, dtype.itemsize, device),
        partial(normal, shape, dtype, device),
        (lambda x: (x.to(E4M3),)) if plain else (lambda x: (codec.encode(x),)),
        check_rounded if plain else check_encoded,
    )


def _decode_trial(shape: Shape, dtype: torch.dtype, device: torch.device) -> Trial:
    return cast_trial(
        count_sets(shape, E4M3.itemsize, device),
        lambda: codec.encode(normal(shape, dtype, device)),
        lambda payload: (codec.decode(payload, dtype=dtype),),
        partial(check_decoded, dtype=dtype),
    )


def _moved_bytes(shape: Shape, dtype: torch.dtype) -> int:
    rows, columns = shape
    return rows * (columns * dtype.itemsize + padded_width(columns) + TRAILER_BYTES)


def _row_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for dtype in DTYPES:
        contenders = [
            Contender(_ENCODE, partial(_encode_trial, shape, dtype, device, plain=False)),
            Contender(_DECODE, partial(_decode_trial, shape, dtype, device)),
        ]
        yield Case(shape, _moved_bytes(shape, dtype), contenders, dtype)


def _eager_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    dtype = torch.float32
    contenders = [
        Contender(_ENCODE, partial(_encode_trial, shape, dtype, device, plain=False)),
        Contender(_PLAIN_CAST, partial(_encode_trial, shape, dtype, device, plain=True), peer=True),
    ]
    yield Case(shape, _moved_bytes(shape, dtype), contenders, dtype)


_ROWS = cast_series(
    name="rows",
    axes=("rows", "columns"),
    gpu_shapes=ROW_SHAPES,
    cpu_shapes=[(32, 32), (267, 513), (1000, 1024)],
    cases=_row_cases,
)
_EAGER = Series(
    name="eager",
    axes=("rows", "columns"),
    gpu_shapes=[(32, 32)],
    cpu_shapes=[(32, 32)],
    cases=_eager_cases,
    comparisons=[(_ENCODE, _PLAIN_CAST)],
    gpu_timer=WallClock,
)
SUITE = Suite("codec", [_ROWS, _EAGER], GIGABYTES)
