"""The fused operators under autograd: what the forward pass saves, and what backward computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo._engine import (
    entry_of,
    kept,
    refuse_function_transforms,
    refuse_second_derivative,
    unused_gradients,
)
from octavo._formula import register_formula
from octavo._fused.backward import backward
from octavo._fused.forward import (
    COUNTS,
    OF_INPUT,
    PRODUCT_SCALE,
    YS,
    forward,
    run_forward,
    scales_of,
)
from octavo._fused.signature import (
    BIASES,
    FROZEN_SCALES,
    INPUT_COUNT,
    MOST_LAYERS,
    NORM_WEIGHT,
    SETTINGS,
    WEIGHTS,
    Settings,
    X,
)
from octavo._operator import is_direct

# The operator's other arguments, and the function that runs the pass.
_FOR_OPTIONS = (None,) * (FROZEN_SCALES.stop - INPUT_COUNT + 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> list[bool]:
    """Returns whether each layer's output is a result with a gradient."""
    tensors, needs = inputs[:INPUT_COUNT], ctx.needs_input_grad[:INPUT_COUNT]
    ctx.settings = Settings(*inputs[SETTINGS])
    ctx.dtypes = [t.dtype if need else None for t, need in zip(tensors, needs, strict=True)]
    ctx.positions = [position for position, tensor in enumerate(tensors) if tensor is not None]
    ctx.in_features = tensors[X].shape[-1]
    ctx.set_materialize_grads(False)

    is_gated = ctx.settings.activation is not None
    needs_input, needs_weight = needs[X] or needs[NORM_WEIGHT], needs[WEIGHTS]
    has_gradient = [
        needs_input or weight or bias
        for weight, bias in zip(needs_weight, needs[BIASES], strict=True)
    ]
    needs_third_input = has_gradient[0] or has_gradient[1] if is_gated else needs_input
    weights, scales = tensors[WEIGHTS], scales_of(inputs, output)
    x_codes, x_scale, inverse_rms = output[OF_INPUT]
    ctx.save_for_backward(
        *kept(needs_input, *weights[:2]),
        *kept(needs_third_input, weights[2]),
        *kept(needs_input, *scales[:2]),
        *kept(needs_third_input, scales[2]),
        *kept(any(needs_weight[:2] if is_gated else needs_weight), x_codes, x_scale),
        *kept(needs_input and inverse_rms is not None, *tensors[:2], inverse_rms),
        *kept(is_gated and (needs_third_input or needs_weight[2]), *output[:2]),
        *kept(needs_weight[2], output[PRODUCT_SCALE]),
    )
    return [False, False, True] if is_gated else has_gradient


def _backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    gradients, settings, dtypes = incoming[:MOST_LAYERS], ctx.settings, list(ctx.dtypes)
    some_gradient = next((gradient for gradient in gradients if gradient is not None), None)
    if some_gradient is None:
        return (None,) * INPUT_COUNT + _FOR_OPTIONS
    refuse_second_derivative("linear")
    for position in unused_gradients(ctx, some_gradient, ctx.in_features):
        dtypes[ctx.positions[position]] = None
    for layer, gradient in enumerate(gradients):
        if gradient is None and settings.activation is None:
            dtypes[WEIGHTS.start + layer] = dtypes[BIASES.start + layer] = None
    return backward(*gradients, *ctx.saved_tensors, *dtypes, *settings) + _FOR_OPTIONS


def _mark_constants(ctx: Any, results: tuple[Any, ...], has_gradient: list[bool]) -> None:
    constant = [y for y, varies in zip(results[YS], has_gradient, strict=True) if not varies]
    ctx.mark_non_differentiable(*(t for t in (*constant, *results[YS.stop :]) if t is not None))


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _mark_constants(ctx, output, _save(ctx, inputs, output))


register_formula("fused", _save_for_operator, _backward)


class _Fused(torch.autograd.Function):
    """The operator's formula without the dispatcher, whose host time eager mode can't afford."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        """The last input is the function that runs the pass."""
        arguments = inputs[:-1]
        output = inputs[-1](*arguments)
        has_gradient = _save(ctx, arguments, output)
        ys = output[YS] if ctx.settings.activation is None else (None, None, output[2])
        results = *ys, output[COUNTS]
        _mark_constants(ctx, results, has_gradient)
        return results

    backward = staticmethod(_backward)


_enter: Callable[..., tuple[Any, ...]] = entry_of(_Fused)


def apply(*arguments: Any) -> tuple[Any, ...]:
    """The three layers' outputs, then any counts. Of an MLP's three, only the last may be used."""
    if torch.compiler.is_compiling():
        return forward(*arguments)[: COUNTS + 1]
    refuse_function_transforms("linear")
    tensors = *arguments[:INPUT_COUNT], *arguments[FROZEN_SCALES]
    if is_direct([tensor for tensor in tensors if tensor is not None]):
        return _enter(*arguments, run_forward)
    ys: tuple[Any, ...] = _Fused.apply(*arguments, forward)  # type: ignore[no-untyped-call]
    return ys
