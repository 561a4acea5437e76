"""The FP8 linear function, with autograd. The same block with offsets is `grouped_linear`."""

import math
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.autograd import may_need_gradient, output_dtype
from octavo._bridge.block import Block
from octavo._bridge.checks import FLOAT_DTYPES, PLAIN_TYPES, check_tensor, is_dtensor
from octavo._bridge.fields import Flat
from octavo._bridge.gathered import unpack
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import as_rows
from octavo._layers.recipe import RECIPES, BlockShape, check_recipe
from octavo._layers.weight import FrozenWeight, Weight, check_layer


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    """Floats, FP8 codes with a `frozen_scale`, or the packed rows of an FP8 all-gather."""
    bias: Tensor | None
    offsets: Tensor | None
    """With these, the weight and the bias have one more dimension."""
    frozen_scale: Tensor | None
    input_scale: Tensor | None
    """A static one: one value, or [rows, 1]."""
    amax_limit: float | None
    recipe: str
    dtype: torch.dtype
    saves_input: bool


class _Outputs(NamedTuple):
    y: Tensor
    codes: Tensor | None
    scales: Tensor | None


def _check(x: Tensor, weight: Weight, bias: Tensor | None, recipe: str) -> None:
    check_recipe("linear", recipe)
    check_tensor("linear", "x", x, FLOAT_DTYPES)
    check_layer("linear", x.shape, weight, bias)


class _Linear(Block[_Inputs, _Outputs]):
    inputs, outputs, weights = _Inputs, _Outputs, ("weight",)
    reads: ClassVar = {
        "x": ("weight", "frozen_scale", "scales", "offsets"),
        "weight": ("codes", "scales", "offsets"),
        "bias": ("offsets",),
    }

    def check(self, given: _Inputs) -> None:
        if given.offsets is None and given.frozen_scale is None:
            _check(given.x, given.weight, given.bias, given.recipe)

    def sizes(self, given: _Inputs) -> BlockShape:
        (*leading, features), weight = given.x.shape, given.weight.shape
        return BlockShape(
            RECIPES[given.recipe],
            math.prod(leading),
            features,
            groups=weight[0] if len(weight) == 3 else None,
            widths=(weight[-2], 0, 0),
            is_mlp=False,
            has_norm=False,
            is_frozen=given.frozen_scale is not None,
            saves_input=given.saves_input,
        )

    def allocate(self, given: _Inputs, sizes: BlockShape) -> _Outputs:
        x = given.x
        y = x.new_empty(size=(*x.shape[:-1], sizes.widths[0]), dtype=given.dtype)
        return _Outputs(y, *sizes.empty_saved(x))

    def forward(self, given: _Inputs, sizes: BlockShape, out: _Outputs) -> CoreCall:
        weight, scale = unpack(given.weight, given.frozen_scale, sizes.features, given.recipe)
        return partial(
            _core.project_forward,
            host,
            sizes.with_saved(out),
            (as_rows(given.x), None, given.amax_limit, given.input_scale),
            ((weight, scale, given.bias, out.y),),
            given.offsets,
        )

    def backward(
        self, given: _Inputs, sizes: BlockShape, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        weight, scale = unpack(given.weight, given.frozen_scale, sizes.features, given.recipe)
        return partial(
            _core.project_backward,
            host,
            sizes.with_saved(out),
            (gradients.x, None),
            ((weight, scale, gradients.weight, gradients.bias),),
            (as_rows(incoming[0]),),
            given.offsets,
        )


_LINEAR, _GROUPED_LINEAR = _Linear("linear"), _Linear("grouped_linear")


def apply_layer(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    recipe: str = "rowwise",
    offsets: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """For checked arguments. A frozen weight has a recipe of its own."""
    dtype = output_dtype(x)
    if isinstance(weight, FrozenWeight):
        frozen = weight.scale, input_scale, weight.amax_limit
        given = _Inputs(x, weight.codes, bias, offsets, *frozen, weight.recipe, dtype, False)
    else:
        saves_input = may_need_gradient(weight)
        given = _Inputs(x, weight, bias, offsets, None, None, None, recipe, dtype, saves_input)
    y: Tensor = (_LINEAR if offsets is None else _GROUPED_LINEAR)(given)
    return y


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, recipe: str = "rowwise"
) -> Tensor:
    """`torch.nn.functional.linear`, with the products of both passes in FP8.

    The output has the dtype of `x`, or autocast's. Each gradient has the dtype of its tensor.
    The tensors may all be DTensors, and the output is then one too.

    Args:
        x: [..., in_features], in float32, float16 or bfloat16.
        weight: [out_features, in_features], in any of those.
        bias: [out_features], in any of those.
        recipe: "rowwise", "tensorwise", "blockwise" or "backward".
    """
    # The block checks plain tensors, once for each signature.
    are_plain = type(x) in PLAIN_TYPES and type(weight) in PLAIN_TYPES
    if not (are_plain and type(recipe) is str and (bias is None or type(bias) in PLAIN_TYPES)):
        if is_dtensor(weight) or is_dtensor(x) or is_dtensor(bias):
            from octavo._layers import tensor_parallel

            return tensor_parallel.linear(linear, x, weight, bias, recipe)
        _check(x, weight, bias, recipe)
    options = recipe, output_dtype(x), may_need_gradient(weight)
    y: Tensor = _LINEAR(_Inputs(x, weight, bias, None, None, None, None, *options))
    return y


def frozen_linear(x: Tensor, weight: FrozenWeight, bias: Tensor | None) -> Tensor:
    _check(x, weight, bias, weight.recipe)
    return apply_layer(x, weight, bias, input_scale=weight.input_scale)
