"""Octavo's arithmetic in plain PyTorch, for checking it. Nothing here calls Octavo.

A recipe is written as the two operands of each of its three products, rounded to FP8 and given back
as real values in float64. Beside Octavo's three recipes there is "torchao_rowwise", which casts
both operands of each product along its summed axis, as torchao's recipe "rowwise" does.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Granularity = str | tuple[int, int]
Operands = tuple[Tensor, Tensor]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAN_CODE = 0x7F
SMALLEST_SCALE = 2.0**-126


class Cast(NamedTuple):
    data: Tensor
    scale: Tensor
    granularity: Granularity


def _divide(number: float, tensor: Tensor) -> Tensor:
    # `number / tensor` multiplies by a reciprocal, and so rounds twice.
    return torch.full_like(tensor, number) / tensor


def _amax(x: Tensor, granularity: Granularity) -> Tensor:
    if isinstance(granularity, str):
        axes = {"tensor": tuple(range(x.dim())), "row": (-1,), "column": (-2,)}[granularity]
        # amax refuses a group without elements. Its sum is the 0 that is wanted.
        reduce = torch.amax if x.numel() else torch.sum
        return reduce(x.abs(), axes, keepdim=granularity != "tensor")
    *leading, rows, columns = x.shape
    height, width = granularity
    down, across = -(-rows // height), -(-columns // width)
    padded = x.new_zeros(*leading, down * height, across * width)
    padded[..., :rows, :columns] = x.abs()
    return padded.view(*leading, down, height, across, width).amax((-3, -1))


def _spread(per_group: Tensor, granularity: Granularity, like: Tensor) -> Tensor:
    """One value for each group, in a shape that broadcasts over `like`."""
    if isinstance(granularity, str):
        return per_group
    height, width = granularity
    repeated = per_group.repeat_interleave(height, -2).repeat_interleave(width, -1)
    return repeated[..., : like.shape[-2], : like.shape[-1]]


def quantize(
    x: Tensor,
    granularity: Granularity = "row",
    *,
    dtype: torch.dtype = E4M3,
    power_of_two: bool = False,
    scale: Tensor | None = None,
    amax_limit: float | None = None,
    amax_of_zeros: float = 1e-12,
) -> Cast:
    x = x.detach().float()
    largest = torch.finfo(dtype).max
    if scale is None:
        amax = _amax(x, granularity)
        capped = amax.masked_fill(amax == 0, amax_of_zeros).clamp(max=amax_limit or torch.inf)
        multiplier = _divide(largest, capped.clamp(min=largest * SMALLEST_SCALE))
        if power_of_two:
            multiplier = multiplier / (2 * torch.frexp(multiplier).mantissa)
        multiplier = multiplier.where(amax.isfinite(), torch.nan)
        scale = _divide(1, multiplier)
    else:
        multiplier = _divide(1, scale)
    scaled = x * _spread(multiplier, granularity, x)
    codes = scaled.clamp(-largest, largest).to(dtype).view(torch.uint8)
    codes = codes.masked_fill(scaled.isnan() | x.isinf(), NAN_CODE)
    return Cast(codes.view(dtype), scale, granularity)


def real_values(cast: Any) -> Tensor:
    """`data * scale` of a `Cast` or an `octavo.Quantized`. Float64 holds it exactly."""
    return cast.data.float().double() * _spread(cast.scale.double(), cast.granularity, cast.data)


def cast_operand(x: Tensor, recipe: str) -> Cast:
    """W as the forward pass casts it, or X as it is saved."""
    if recipe == "blockwise":
        return quantize(x, (128, 128), amax_of_zeros=0)
    if recipe == "tensorwise":
        return quantize(x, "tensor", amax_of_zeros=0)
    return quantize(x, "row", power_of_two=True, amax_of_zeros=0)


def _round_gradient(gradient: Tensor, granularity: Granularity, dtype: torch.dtype) -> Tensor:
    return real_values(quantize(gradient, granularity, dtype=dtype))


def capped_folds(scales: Tensor) -> Tensor:
    """The tokens' scales, each at most 2^10 times the median of its 128, if 2^-20 of it is."""
    if len(scales) == 0:
        return scales
    folds = []
    for tile in scales.split(128):
        of_values = tile[~(tile <= SMALLEST_SCALE)].nan_to_num(torch.inf)
        cap = of_values.median() * 2**10 if len(of_values) else torch.inf
        folds.append(tile.where(~(tile > cap), (tile * 2**-20).clamp(min=cap)))
    return torch.cat(folds)


def _backward_operands(gradient: Tensor, saved: Tensor, recipe: str, recast: bool) -> Operands:
    if recipe == "torchao_rowwise":
        return (
            real_values(quantize(gradient, "row", power_of_two=True)),
            real_values(quantize(saved, "column", power_of_two=True)),
        )
    cast = cast_operand(saved, recipe)
    if recast:
        # Only the scale is kept, and its reciprocal need not be the first cast's multiplier.
        cast = quantize(saved, cast.granularity, scale=cast.scale)
    if recipe == "tensorwise":
        return _round_gradient(gradient, "tensor", E5M2), real_values(cast)
    if recipe == "blockwise":
        return _round_gradient(gradient, (1, 128), E4M3), real_values(cast)
    folds = (cast.scale if recast else capped_folds(cast.scale)).mT
    rounded = _round_gradient(gradient.float() * folds, (1, 128), E4M3)
    return rounded * (cast.scale.mT / folds), cast.data.float().double()


def output_operands(x: Tensor, weight: Tensor, recipe: str) -> Operands:
    """[M, K] and [K, N], whose product is Y without the bias."""
    x_cast = quantize(x, (1, 128)) if recipe == "blockwise" else cast_operand(x, recipe)
    return real_values(x_cast), real_values(cast_operand(weight, recipe)).mT


def input_gradient_operands(gradient: Tensor, weight: Tensor, recipe: str) -> Operands:
    """[M, N] and [N, K], whose product is dX."""
    return _backward_operands(gradient, weight, recipe, recast=True)


def weight_gradient_operands(gradient: Tensor, x: Tensor, recipe: str) -> Operands:
    """[N, M] and [M, K], whose product is dW."""
    return _backward_operands(gradient.mT, x, recipe, recast=False)


def signal_to_noise(actual: Tensor, exact: Tensor) -> float:
    """In decibels."""
    return 20 * (exact.double().norm() / (actual.double() - exact).norm()).log10().item()
