"""The sparse MLP under autograd: what the forward pass saves, and what backward computes."""

from typing import Any

from torch import Tensor

from octavo._engine import kept, refuse_second_derivative, unused_gradients
from octavo._formula import Formula
from octavo._sparse_mlp import passes

# x, both weights and both biases.
_INPUT_COUNT = 5
# The output's dtype, `saves_input` and the function that runs the pass.
_FOR_OPTIONS = (None,) * 3


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    tensors, needs = inputs[:_INPUT_COUNT], ctx.needs_input_grad[:_INPUT_COUNT]
    _, up, down, _, _ = tensors
    _, _, x_codes, x_scale, *activation = output
    needs_x, needs_up, needs_down, needs_up_bias, _ = needs
    ctx.dtypes = [t.dtype if need else None for t, need in zip(tensors, needs, strict=True)]
    ctx.positions = [position for position, tensor in enumerate(tensors) if tensor is not None]
    ctx.widths = up.shape[1], up.shape[0]
    passes_down = needs_x or needs_up or needs_up_bias
    ctx.save_for_backward(
        *kept(needs_x, up),
        *kept(passes_down, down),
        *kept(needs_up, x_codes, x_scale),
        *kept(passes_down or needs_down, *activation),
    )


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * _INPUT_COUNT + _FOR_OPTIONS
    refuse_second_derivative(passes.OPERATION)
    dtypes = list(ctx.dtypes)
    for position in unused_gradients(ctx, gradient, ctx.widths[1]):
        dtypes[ctx.positions[position]] = None
    return passes.backward(gradient, *ctx.saved_tensors, *ctx.widths, *dtypes) + _FOR_OPTIONS


FORMULA = Formula("sparse_mlp", passes.forward, passes.run_forward, _save, _backward, reports=1)
