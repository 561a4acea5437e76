"""The FP8 linear function, with autograd."""

from typing import Any

import torch
from torch import Tensor

from octavo import _linear_passes
from octavo._checks import FLOAT_DTYPES, check_bias, check_tensor
from octavo._engine import may_need_gradient, unused_gradients
from octavo._recipe import check_recipe


def _save(ctx: Any, inputs: tuple[Any, ...], output: _linear_passes.Outputs) -> None:
    x, weight, bias, ctx.recipe, _, _ = inputs
    _, x_codes, x_scale, weight_scale = output
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    ctx.save_for_backward(
        *((weight, weight_scale) if needs_x else (None, None)),
        *((x_codes, x_scale) if needs_weight else (None, None)),
    )
    ctx.dtypes = x.dtype, weight.dtype, bias.dtype if needs_bias else None


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * 6
    # once_differentiable would let a gradient penalty lose this layer's share in silence.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "octavo.linear: backward was called with create_graph=True, but an FP8 layer has "
            "no second derivative; leave this layer unconverted"
        )
    weight, weight_scale, x_codes, x_scale = ctx.saved_tensors
    x_dtype, weight_dtype, bias_dtype = ctx.dtypes
    unused = unused_gradients(ctx)
    gradients = _linear_passes.backward(
        gradient,
        None if 0 in unused else weight,
        None if 1 in unused else x_codes,
        x_dtype,
        weight_dtype,
        None if 2 in unused else bias_dtype,
        weight_scale,
        x_scale,
        ctx.recipe,
    )
    return *gradients, None, None, None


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
        output = _linear_passes.forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_backward)


def _output_dtype(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    if kind is not None and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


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
    check_recipe("linear", recipe)
    check_tensor("linear", "x", x, FLOAT_DTYPES)
    check_tensor("linear", "weight", weight, FLOAT_DTYPES)
    if x.dim() == 0 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"octavo.linear: x is {list(x.shape)} and weight is {list(weight.shape)}, but they "
            "must be [..., in_features] and [out_features, in_features]"
        )
    check_bias("linear", bias, weight.shape[0])
    arguments = x, weight, bias, recipe, _output_dtype(x), may_need_gradient(weight)
    if torch.compiler.is_compiling():
        return _linear_passes.forward(*arguments)[0]
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "octavo.linear: it was called under a torch.func transform such as grad or vmap, but "
            "an FP8 layer supports none; use torch.autograd, or leave this layer unconverted"
        )
    y: Tensor = _Linear.apply(*arguments)  # type: ignore[no-untyped-call]
    return y
