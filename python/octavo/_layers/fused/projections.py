"""The block of up to five linear layers that read one input."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.autograd import can_pass
from octavo._bridge.fields import Flat
from octavo._bridge.gathered import unpack
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import as_rows
from octavo._layers.fused import layer_input
from octavo._layers.fused.adapter import Adapted, Adapters, separate
from octavo._layers.fused.layer_input import INPUT_VALUES, NORM_READS, OPERATION, LayerBlock
from octavo._layers.fused.operands import (
    NO_NORM,
    NO_RESIDUAL,
    Norm,
    Residual,
    check_residual,
    core_residual,
    sum_dtype,
)
from octavo._layers.recipe import RECIPES, BlockShape
from octavo._layers.weight import Weight, check_layer

MAX_LAYERS = _core.MAX_PROJECTIONS
_COUNTS = tuple(range(1, MAX_LAYERS + 1))
_PerLayer = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class _Inputs(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    residual: Tensor | None
    weights: _PerLayer
    biases: _PerLayer
    firsts: _PerLayer
    seconds: _PerLayer
    seeds: _PerLayer
    frozen_scales: _PerLayer
    adapter_options: tuple[float, ...]
    epsilon: float | None
    """None if there is no norm."""
    weight_offset: float
    is_centered: bool
    multiplier: float
    amax_limit: float | None
    recipe: str
    dtype: torch.dtype
    saves_input: bool
    recasts_input: bool
    passes_input: bool


class _Outputs(NamedTuple):
    ys: _PerLayer
    codes: Tensor | None
    scales: Tensor | None


def _adapters(given: _Inputs) -> Adapters:
    return Adapters(given.firsts, given.seconds, given.seeds, given.adapter_options)


def _layers(
    given: _Inputs,
    sizes: BlockShape,
    third: _PerLayer,
    fourth: _PerLayer,
    gradients: Adapters | None = None,
) -> tuple[Any, ...]:
    adapters = _adapters(given)
    return tuple(
        [
            (
                *unpack(given.weights[i], given.frozen_scales[i], sizes.features, given.recipe),
                third[i],
                fourth[i],
                *adapters.for_core(i, gradients),
            )
            for i in range(len(sizes.widths))
        ]
    )


# The layout of the saved scales depends on whether there are frozen ones.
_ADAPTERS = ("firsts", "seconds", "seeds", "scales", "frozen_scales")
_THROUGH_WEIGHTS = ("weights", *_ADAPTERS, *NORM_READS)


class _Projections(LayerBlock[_Inputs, _Outputs]):
    inputs, outputs, results = _Inputs, _Outputs, ("ys",)
    weights = "weights", "firsts", "seconds"
    reads: ClassVar = {
        "x": _THROUGH_WEIGHTS,
        "norm_weight": _THROUGH_WEIGHTS,
        "norm_bias": _THROUGH_WEIGHTS,
        "residual": (),
        "weights": ("codes", "scales"),
        "biases": (),
        "firsts": (*_ADAPTERS, INPUT_VALUES),
        "seconds": _ADAPTERS,
    }

    def check(self, given: _Inputs) -> None:
        layer_input.check_input(given)
        shape, widths = given.x.shape, []
        for weight, bias, scale in zip(
            given.weights, given.biases, given.frozen_scales, strict=True
        ):
            if weight is not None:
                check_layer(OPERATION, shape, layer_input.as_weight(weight, scale), bias)
                widths.append(weight.shape[0])
        if given.residual is not None and len(widths) > 1:
            raise ValueError(
                f"octavo.{OPERATION}: a residual came with {len(widths)} weights, but can be added "
                "only to the output of one; add it afterwards"
            )
        check_residual(OPERATION, given.residual, (*shape[:-1], widths[0]))

    def sizes(self, given: _Inputs) -> BlockShape:
        shape = given.x.shape
        return BlockShape(
            RECIPES[given.recipe],
            math.prod(shape[:-1]),
            shape[-1],
            groups=None,
            widths=tuple([weight.shape[0] for weight in given.weights if weight is not None]),
            is_mlp=False,
            has_norm=given.epsilon is not None,
            is_frozen=given.frozen_scales[0] is not None,
            saves_input=given.saves_input,
            recasts_input=given.recasts_input,
            is_centered=given.is_centered,
            ranks=_adapters(given).ranks(),
        )

    def allocate(self, given: _Inputs, sizes: BlockShape) -> _Outputs:
        x, leading, dtype = given.x, given.x.shape[:-1], sum_dtype(given.residual, given.dtype)
        ys = [x.new_empty(size=(*leading, width), dtype=dtype) for width in sizes.widths]
        return _Outputs(_padded(ys), *sizes.empty_saved(x))

    def forward(self, given: _Inputs, sizes: BlockShape, out: _Outputs) -> CoreCall:
        return partial(
            _core.project_forward,
            host,
            sizes.with_saved(out),
            layer_input.forward_input(given),
            _layers(given, sizes, given.biases, out.ys),
            None,
            core_residual(given.residual, given.multiplier),
        )

    def backward(
        self, given: _Inputs, sizes: BlockShape, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        of_ys = incoming[: len(sizes.widths)]
        return partial(
            _core.project_backward,
            host,
            sizes.with_saved(out),
            layer_input.backward_input(given, gradients, skip=incoming[-1]),
            _layers(given, sizes, gradients.weights, gradients.biases, _adapters(gradients)),
            tuple([None if gradient is None else as_rows(gradient) for gradient in of_ys]),
            None,
            given.multiplier,
        )


_PROJECTIONS = _Projections("projections", OPERATION)


def _padded(tensors: Sequence[Tensor | None]) -> Any:
    return (*tensors, None, None, None, None)[:MAX_LAYERS]


def project(
    x: Tensor,
    weights: Sequence[Weight | Adapted],
    biases: Sequence[Tensor | None],
    *,
    norm: Norm | None = None,
    recipe: str,
    dtype: torch.dtype | None = None,
    residual: Residual | None = None,
    input_is_kept: bool = False,
    passes_input: bool = False,
) -> tuple[Tensor, ...]:
    """The outputs of one to five linear layers of the same input, which is cast once.

    Args:
        x: [..., in_features].
        weights: all frozen, or none. Each may have an adapter.
        biases: a tensor or None for each weight.
        norm: applied to `x` first.
        recipe: that of frozen weights, if they are.
        dtype: of the outputs; by default autocast's, or that of `x`.
        residual: added to the output of a lone layer.
        input_is_kept: whether something else saves `x`. Its codes are then not saved too.
        passes_input: also return `x`, for a residual sum whose gradient the norm's kernel adds.
    """
    count, dtype = len(weights), layer_input.product_dtype(x, dtype)
    layer_input.check_counts(count, len(biases), _COUNTS)
    norm_weight, epsilon, weight_offset, norm_bias, is_centered = norm or NO_NORM
    addend, multiplier = residual or NO_RESIDUAL
    bare, adapters = separate(weights, MAX_LAYERS)
    codes, scales, amax_limit = layer_input.flat_weights(bare)
    passes = passes_input and can_pass(x)
    flat: Flat = (
        *(x, norm_weight, norm_bias, addend, _padded(codes), _padded(biases)),
        *(*adapters[:3], _padded(scales), adapters.options),
        *(epsilon, weight_offset, is_centered, multiplier, amax_limit, recipe, dtype),
        *layer_input.plan_saving(x, norm, bare, input_is_kept),
        passes,
    )
    out: tuple[Tensor, ...] = _PROJECTIONS(_Inputs(*flat))
    return (*out[:count], out[-1] if passes else x) if passes_input else out[:count]
