"""How tensors are laid out for the core."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo import _core

_ROW_ALIGNMENT = 16


def aligned_length(codes: int) -> int:
    return (codes + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT


def empty_codes(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Row-major FP8 whose rows are aligned, so that a product reads it in place."""
    strides = [1, aligned_length(shape[-1])]
    for length in shape[-2:0:-1]:
        strides.append(strides[-1] * length)
    return like.new_empty_strided(shape, strides[::-1], dtype=dtype)


def kept_shape(dense: Sequence[int]) -> tuple[int, ...]:
    """Of a sparse matrix's codes."""
    return *dense[:-1], _core.sparse_sizes(1, dense[-1])[0]


def metadata_bytes(dense: Sequence[int]) -> int:
    return _core.sparse_sizes(math.prod(dense[:-1]), dense[-1])[1]


def is_column_major(x: Tensor) -> bool:
    return bool(x.stride(-2) < x.stride(-1))


def empty_matrices(
    like: Tensor, shape: Sequence[int], dtype: torch.dtype, column_major: bool
) -> Tensor:
    """Only a stack may be column-major."""
    if not column_major:
        return like.new_empty(size=shape, dtype=dtype)
    _, rows, columns = shape
    return like.new_empty_strided(shape, (rows * columns, 1, rows), dtype=dtype)


def as_stack(x: Tensor) -> Tensor:
    """`x` with at most one leading dimension. Copies only if they aren't evenly spaced."""
    return x if x.dim() <= 3 else x.flatten(0, -3)


def as_rows(x: Tensor) -> Tensor:
    """`x` with evenly spaced rows. Copies only if they aren't."""
    return x if x.dim() <= 2 or x.is_contiguous() else x.flatten(0, -2)


def has_padded_rows(x: Tensor) -> bool:
    """Whether its rows are contiguous and start at multiples of 16 bytes."""
    outer = zip(x.shape[:-1], x.stride()[:-1], strict=True)
    return (
        (x.shape[-1] <= 1 or x.stride(-1) == 1)
        and x.data_ptr() % _ROW_ALIGNMENT == 0
        and all(
            n <= 1 or (step > 0 and step * x.itemsize % _ROW_ALIGNMENT == 0) for n, step in outer
        )
    )


def as_padded_rows(x: Tensor) -> Tensor:
    return x if has_padded_rows(x) else empty_codes(x, x.shape, x.dtype).copy_(x.detach())


def as_padded_matrix(x: Tensor) -> Tensor:
    """`x` with evenly spaced, aligned rows of any width. Copies only if it lacks them."""
    features = x.shape[-1]
    if x.is_contiguous() and (x.data_ptr() | features * x.itemsize) % _ROW_ALIGNMENT == 0:
        return x
    return as_padded_rows(x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), features))


def as_aligned_rows(x: Tensor) -> Tensor:
    """For the fused kernels, whose widths keep contiguous rows aligned. Copies only if needed."""
    if x.is_contiguous() and x.data_ptr() % _ROW_ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
