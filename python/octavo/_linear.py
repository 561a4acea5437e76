"""The FP8 linear function, with autograd. Its formula also serves `grouped_linear`."""

from typing import Any

import torch
from torch import Tensor

from octavo import _linear_passes
from octavo._checks import FLOAT_DTYPES, check_tensor, is_dtensor
from octavo._engine import (
    may_need_gradient,
    output_dtype,
    refuse_second_derivative,
    unused_gradients,
)
from octavo._formula import Formula
from octavo._layout import is_column_major
from octavo._operator import is_direct
from octavo._recipe import RECIPES, check_recipe
from octavo._weight import FrozenWeight, check_layer

_NO_GRADIENTS = (None,) * 3
_FOR_OPTIONS = (None,) * 8


def _save(ctx: Any, inputs: tuple[Any, ...], output: _linear_passes.Outputs) -> None:
    x, weight, bias, recipe, _, _, offsets, *frozen = inputs
    _, x_codes, x_scale, weight_scale = output
    if weight_scale is None:
        weight_scale = frozen[0]
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    ctx.settings = (
        recipe,
        weight.shape[-1],
        x.dtype,
        weight.dtype,
        bias.dtype if needs_bias else None,
        offsets is not None and is_column_major(weight),
    )
    if not needs_x:
        weight = weight_scale = None
    if not needs_weight:
        x_codes = x_scale = None
    ctx.save_for_backward(weight, weight_scale, x_codes, x_scale, offsets)


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return _NO_GRADIENTS + _FOR_OPTIONS
    weight, weight_scale, x_codes, x_scale, offsets = ctx.saved_tensors
    refuse_second_derivative("linear" if offsets is None else "grouped_linear")
    recipe, in_features, x_dtype, weight_dtype, bias_dtype, column_major = ctx.settings
    unused = unused_gradients(ctx, gradient, in_features)
    gradients = _linear_passes.backward(
        gradient,
        None if 0 in unused else weight,
        None if 1 in unused else x_codes,
        x_dtype,
        weight_dtype,
        None if 2 in unused else bias_dtype,
        weight_scale,
        x_scale,
        recipe,
        offsets,
        column_major,
    )
    return gradients + _FOR_OPTIONS


FORMULA = Formula("linear", _linear_passes.forward, _linear_passes.run_forward, _save, _backward)


def _is_usual(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str) -> bool:
    """A quick way past the checks, for right arguments that the core can read as they lie."""
    if not is_direct([x, weight] if bias is None else [x, weight, bias]):
        return False
    shape = weight.shape
    return (
        type(recipe) is str
        and recipe in RECIPES
        and x.dtype in FLOAT_DTYPES
        and weight.dtype in FLOAT_DTYPES
        and len(shape) == 2
        and x.ndim > 0
        and x.shape[-1] == shape[1]
        and (bias is None or (bias.dtype in FLOAT_DTYPES and bias.shape == (shape[0],)))
        and not torch._C._are_functorch_transforms_active()
    )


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
        recipe: "rowwise", "tensorwise" or "blockwise".
    """
    if _is_usual(x, weight, bias, recipe):
        options = recipe, output_dtype(x), may_need_gradient(weight)
        return FORMULA.enter(x, weight, bias, *options, None, _linear_passes.run_forward)
    check_recipe("linear", recipe)
    if is_dtensor(weight) or is_dtensor(x) or is_dtensor(bias):
        from octavo import _tensor_parallel

        return _tensor_parallel.linear(linear, x, weight, bias, recipe)
    check_tensor("linear", "x", x, FLOAT_DTYPES)
    check_layer("linear", x.shape, weight, bias)
    options = recipe, output_dtype(x), may_need_gradient(weight)
    return FORMULA.apply("linear", x, weight, bias, *options, None)


def run_frozen(
    operation: str,
    x: Tensor,
    weight: FrozenWeight,
    bias: Tensor | None,
    offsets: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> Tensor:
    """For checked arguments. `input_scale` is one value, or [rows, 1]."""
    options = weight.recipe, output_dtype(x), False, offsets
    arguments = x, weight.codes, bias, *options, weight.scale, weight.amax_limit, input_scale
    if not torch.is_grad_enabled():
        # Decoding is bound by the host, so it skips even the autograd function.
        return _linear_passes.forward(*arguments)[0]
    return FORMULA.apply(operation, *arguments)


def frozen_linear(x: Tensor, weight: FrozenWeight, bias: Tensor | None) -> Tensor:
    check_tensor("linear", "x", x, FLOAT_DTYPES)
    check_layer("linear", x.shape, weight, bias)
    return run_frozen("linear", x, weight, bias, None, weight.input_scale)
