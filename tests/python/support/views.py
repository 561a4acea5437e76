"""Ways to hold the same values in memory. All memory around and between them is NaN."""

import math

import torch


def _nans(like, *shape):
    # With every bit set, a number is NaN in all five dtypes.
    size = math.prod(shape) * like.element_size()
    raw = torch.full((size,), 0xFF, dtype=torch.uint8, device=like.device)
    return raw.view(like.dtype).view(shape)


def one_element_in(x):
    return _nans(x, x.numel() + 2)[1:-1].view(x.shape).copy_(x)


def every_second_column(x):
    return _nans(x, *x.shape, 2)[..., 0].copy_(x)


def every_second_row(x):
    return _nans(x, *x.shape[:-1], 2, x.shape[-1])[..., 0, :].copy_(x)


def slice_of_columns(x):
    return _nans(x, *x.shape[:-1], x.shape[-1] + 8)[..., 3:-5].copy_(x)


def aligned_slice_of_columns(x):
    """Fit for the widest loads, which must not bring in the NaN that follows each row."""
    columns = x.shape[-1]
    return _nans(x, *x.shape[:-1], columns // 16 * 16 + 48)[..., 16 : 16 + columns].copy_(x)


def transposed(x):
    return _nans(x, *x.mT.shape).mT.copy_(x)


def transposed_slice(x):
    return slice_of_columns(x.mT).mT


def transposed_aligned_slice(x):
    return aligned_slice_of_columns(x.mT).mT


VIEWS = [
    one_element_in,
    every_second_column,
    every_second_row,
    slice_of_columns,
    aligned_slice_of_columns,
    transposed,
    transposed_slice,
    transposed_aligned_slice,
]
