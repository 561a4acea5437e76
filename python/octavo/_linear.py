"""The FP8 linear function, with autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo import _linear_passes
from octavo._checks import FLOAT_DTYPES, check_layer, check_tensor
from octavo._engine import (
    entry_of,
    may_need_gradient,
    output_dtype,
    refuse_function_transforms,
    refuse_second_derivative,
    unused_gradients,
)
from octavo._operator import is_direct
from octavo._recipe import RECIPES, check_recipe

_NO_GRADIENTS = (None,) * 3
_FOR_OPTIONS = (None,) * 4


def _save(ctx: Any, inputs: tuple[Any, ...], output: _linear_passes.Outputs) -> None:
    x, weight, bias, recipe = inputs[:4]
    weight_scale: Tensor | None
    _, x_codes, x_scale, weight_scale = output
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    ctx.settings = (
        recipe,
        weight.shape[1],
        x.dtype,
        weight.dtype,
        bias.dtype if needs_bias else None,
    )
    if not needs_x:
        weight = weight_scale = None
    if not needs_weight:
        x_codes = x_scale = None
    ctx.save_for_backward(weight, weight_scale, x_codes, x_scale)


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return _NO_GRADIENTS + _FOR_OPTIONS
    refuse_second_derivative("linear")
    weight, weight_scale, x_codes, x_scale = ctx.saved_tensors
    recipe, in_features, x_dtype, weight_dtype, bias_dtype = ctx.settings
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
    )
    return gradients + _FOR_OPTIONS


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: _linear_passes.Outputs) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(*(saved for saved in output[1:] if saved is not None))
    ctx.set_materialize_grads(False)


torch.library.register_autograd(
    "octavo::linear_forward", _backward, setup_context=_save_for_operator
)


class _Linear(torch.autograd.Function):
    """The operator's formula without the dispatcher, whose host time eager mode can't afford."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        """The last input is the function that runs the pass."""
        output = inputs[-1](*inputs[:-1])
        _save(ctx, inputs, output)
        y: Tensor = output[0]
        return y

    backward = staticmethod(_backward)


_enter: Callable[..., Tensor] = entry_of(_Linear)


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

    Args:
        x: [..., in_features], in float32, float16 or bfloat16.
        weight: [out_features, in_features], in any of those.
        bias: [out_features], in any of those.
        recipe: "rowwise", "tensorwise" or "blockwise".
    """
    if _is_usual(x, weight, bias, recipe):
        options = recipe, output_dtype(x), may_need_gradient(weight)
        return _enter(x, weight, bias, *options, _linear_passes.run_forward)
    check_recipe("linear", recipe)
    check_tensor("linear", "x", x, FLOAT_DTYPES)
    check_layer("linear", x.shape, weight, bias)
    arguments = x, weight, bias, recipe, output_dtype(x), may_need_gradient(weight)
    if torch.compiler.is_compiling():
        return _linear_passes.forward(*arguments)[0]
    refuse_function_transforms("linear")
    y: Tensor = _Linear.apply(*arguments, _linear_passes.forward)  # type: ignore[no-untyped-call]
    return y
