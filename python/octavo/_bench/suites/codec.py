"""`codec.encode` and `codec.decode` as shares of the ceiling, and the host's time for a call."""

from collections.abc import Iterator
from functools import partial

import torch

from octavo import codec
from octavo._bench.cast_reference import E4M3, check_rounded
from octavo._bench.casts import DTYPES, cast_series, cast_trial, count_sets, normal
from octavo._bench.codec_reference import TRAILER_BYTES, check_decoded, check_encoded, padded_width
from octavo._bench.row_shapes import ROW_SHAPES
from octavo._bench.suite import GIGABYTES, Case, Contender, Series, Shape, Suite, Trial
from octavo._bench.timers import WallClock

_ENCODE = "octavo encode"
_DECODE = "octavo decode"
_PLAIN_CAST = "plain cast"


def _encode_trial(shape: Shape, dtype: torch.dtype, device: torch.device) -> Trial:
    return cast_trial(
        count_sets(shape, dtype.itemsize, device),
        partial(normal, shape, dtype, device),
        lambda x: (codec.encode(x),),
        check_encoded,
    )


def _decode_trial(shape: Shape, dtype: torch.dtype, device: torch.device) -> Trial:
    return cast_trial(
        count_sets(shape, E4M3.itemsize, device),
        lambda: codec.encode(normal(shape, dtype, device)),
        lambda payload: (codec.decode(payload, dtype=dtype),),
        partial(check_decoded, dtype=dtype),
    )


def _plain_cast_trial(shape: Shape, dtype: torch.dtype, device: torch.device) -> Trial:
    return cast_trial(
        count_sets(shape, dtype.itemsize, device),
        partial(normal, shape, dtype, device),
        lambda x: (x.to(E4M3),),
        check_rounded,
    )


def _moved_bytes(shape: Shape, dtype: torch.dtype) -> int:
    rows, columns = shape
    return rows * (columns * dtype.itemsize + padded_width(columns) + TRAILER_BYTES)


def _row_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for dtype in DTYPES:
        contenders = [
            Contender(_ENCODE, partial(_encode_trial, shape, dtype, device)),
            Contender(_DECODE, partial(_decode_trial, shape, dtype, device)),
        ]
        yield Case(shape, _moved_bytes(shape, dtype), contenders, dtype)


def _eager_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    dtype = torch.float32
    contenders = [
        Contender(_ENCODE, partial(_encode_trial, shape, dtype, device)),
        Contender(_PLAIN_CAST, partial(_plain_cast_trial, shape, dtype, device), peer=True),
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
SUITE = Suite("codec", GIGABYTES, [_ROWS, _EAGER])
