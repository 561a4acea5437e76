"""Checks every byte of a cast against plain PyTorch, on the tensors' own device."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from octavo import Quantized
from octavo._layers.plain_sparsity import prune
from octavo._ops.granularities import Granularity, scale_shape
from octavo._tools.bench.suite import WrongResultError
from octavo.sparse import Sparse

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
AMAX_FLOOR = LARGEST * 2.0**-126

_SLAB_ELEMENTS = 2**25
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_EXPONENT_BITS = 0x7F800000


def divide(number: float, divisor: Tensor) -> Tensor:
    """A true division. `number / divisor` multiplies by a reciprocal, and so rounds twice."""
    return torch.full_like(divisor, number) / divisor


def floor_to_power_of_two(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)


def _slabs(x: Tensor) -> Iterator[slice]:
    """Splits the rows into chunks, to keep the reference's temporaries small."""
    rows = x.shape[-2]
    step = max(_SLAB_ELEMENTS * rows // x.numel(), 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def check_form(name: str, result: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if result.shape != tuple(shape) or result.dtype != dtype:
        raise WrongResultError(
            f"{name} is {result.dtype} of {list(result.shape)}, "
            f"but must be {dtype} of {list(shape)}"
        )


def check_bits(name: str, result: Tensor, expected_rows: Callable[[slice], Tensor]) -> None:
    bits = _INTEGERS[result.itemsize]
    for rows in _slabs(result):
        found, expected = result[..., rows, :], expected_rows(rows)
        differs = found.view(bits) != expected.view(bits)
        if differs.any():
            index = differs.nonzero()[0].tolist()
            value, wanted = (t[tuple(index)].float().item() for t in (found, expected))
            index[-2] += rows.start
            raise WrongResultError(f"{name}{index} is {value:.9g}, but should be {wanted:.9g}")


def _group(x: Tensor, granularity: Granularity) -> tuple[int, int]:
    """The rows and columns of a matrix that share a scale."""
    if isinstance(granularity, tuple):
        return granularity
    rows, columns = x.shape[-2:]
    return {"tensor": (rows, columns), "row": (1, columns), "column": (rows, 1)}[granularity]


def group_amax(x: Tensor, granularity: Granularity) -> Tensor:
    for axis, size in zip((-2, -1), _group(x, granularity), strict=True):
        if size > 1:
            # Unlike `abs().amax()`, the norm makes no copy of x.
            parts = x.split(size, axis)
            x = torch.cat([torch.linalg.vector_norm(p, math.inf, axis, True) for p in parts], axis)
    return x.float().abs()


def _for_each_element(
    per_group: Tensor, x: Tensor, granularity: Granularity, rows: slice
) -> Tensor:
    height, width = _group(x, granularity)
    per_row = per_group[..., torch.arange(rows.start, rows.stop, device=x.device) // height, :]
    if per_row.shape[-1] == 1:
        return per_row
    return per_row[..., torch.arange(x.shape[-1], device=x.device) // width]


def check_quantized(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    *,
    granularity: Granularity,
    power_of_two: bool = False,
) -> None:
    check_form("data", codes, x.shape, E4M3)
    check_form("scale", scale, scale_shape(x.shape, granularity), torch.float32)
    multiplier = divide(LARGEST, group_amax(x, granularity).clamp(min=AMAX_FLOOR))
    if power_of_two:
        multiplier = floor_to_power_of_two(multiplier)

    def expected_codes(rows: slice) -> Tensor:
        scaled = x[..., rows, :].float() * _for_each_element(multiplier, x, granularity, rows)
        return scaled.clamp_(-LARGEST, LARGEST).to(E4M3)

    check_bits("scale", torch.atleast_2d(scale), lambda rows: divide(1, multiplier[..., rows, :]))
    check_bits("data", codes, expected_codes)


def check_sparsified(x: Tensor, sparse: Sparse, given_scale: Tensor | None) -> None:
    """Checks one sparse matrix by its values, because its codes and metadata are opaque."""
    if given_scale is None:
        multiplier = divide(LARGEST, group_amax(x, "row").clamp(min=AMAX_FLOOR))
        scale = divide(1, multiplier)
    else:
        multiplier, scale = divide(1, given_scale), given_scale

    def expected_values(rows: slice) -> Tensor:
        scaled = prune(x[rows]).float() * multiplier[rows]
        return scaled.clamp_(-LARGEST, LARGEST).to(E4M3).float() * scale[rows]

    check_bits("scale", sparse.scale, lambda rows: scale[rows])
    check_bits("values", sparse.dequantize(), expected_values)


def real_values(q: Quantized, rows: slice | None = None) -> Tensor:
    """`q.dequantize()` in plain PyTorch, so that the reference rests on no kernel of Octavo's."""
    rows = rows or slice(0, q.shape[-2])
    scale = _for_each_element(torch.atleast_2d(q.scale), q.data, q.granularity, rows)
    return q.data[..., rows, :].float() * scale


def check_dequantized(q: Quantized, values: Tensor, *, dtype: torch.dtype) -> None:
    """Checks dequantized values, which must lie within the range of `dtype`."""
    check_form("values", values, q.shape, dtype)
    check_bits("values", values, lambda rows: real_values(q, rows).to(dtype))


def check_rounded(x: Tensor, codes: Tensor, row_scale: Tensor | None = None) -> None:
    """The looser check for peers: row-major codes of normal data, within e4m3's rounding error."""
    check_form("data", codes, x.shape, E4M3)
    if not codes.is_contiguous():
        raise WrongResultError("data is not row-major")
    for rows in _slabs(x):
        values = codes[..., rows, :].float()
        if row_scale is not None:
            values *= row_scale[..., rows, :]
        if not torch.allclose(values, x[..., rows, :].float(), rtol=2**-4, atol=2**-10):
            raise WrongResultError("the cast is off by more than e4m3's rounding")
