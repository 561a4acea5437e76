"""The nodes of autograd around deferred logits.

Logits get the graph that the plain code would give them, so wrappers such as DDP and FSDP find all
that they look for. A fused loss goes past that graph, and sends no gradient through it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import autograd, torch_internals
from octavo.nn._head import pending


def _head_forward(
    ctx: Any, x: Tensor, weight: Tensor, _bias: Tensor | None, make: Callable[[], Tensor]
) -> Tensor:
    trains_x, trains_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if trains_weight else None, weight if trains_x else None)
    ctx.set_materialize_grads(False)
    return make()


def _head_backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    # This node runs before the weight gets its gradient, and so before a step inside backward.
    pending.save_weights()
    if gradient is None:
        return None, None, None, None
    x, weight = ctx.saved_tensors
    rows = gradient.reshape(-1, gradient.shape[-1])
    with torch.autocast(rows.device.type, enabled=False):
        return (
            None
            if weight is None
            else (rows @ weight.to(rows.dtype)).view(*gradient.shape[:-1], -1),
            None if x is None else rows.t() @ x.reshape(len(rows), -1),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


def _loss_forward(
    ctx: Any,
    fused: Tensor,
    _logits: Tensor,
    dtype: torch.dtype,
    is_asked: Callable[[], bool],
    plain_gradient: Callable[[Tensor], Tensor],
) -> Tensor:
    ctx.is_asked, ctx.plain_gradient = is_asked, plain_gradient
    ctx.set_materialize_grads(False)
    # Programs scale a loss in place, which autograd refuses for a view of an input.
    return fused.to(dtype, copy=True)


def _loss_backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    plain_gradient = ctx.plain_gradient
    if not torch_internals.is_graph_retained():
        ctx.plain_gradient = None
    # Gradients are enabled here under `create_graph`, and the fused loss has no second derivative.
    is_plain = ctx.is_asked() or torch.is_grad_enabled()
    if gradient is None or plain_gradient is None or not is_plain:
        return gradient, None, None, None, None
    return None, plain_gradient(gradient), None, None, None


def _step_forward(ctx: Any, x: Tensor, call: Callable[[Tensor], Tensor], derivative: Any) -> Tensor:
    y, ctx.derivative = call(x), derivative
    ctx.save_for_backward(y)
    ctx.set_materialize_grads(False)
    return y


def _step_backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    return None if gradient is None else ctx.derivative(gradient, *ctx.saved_tensors), None, None


def _function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    return autograd.entry_of(autograd.function(name, forward, backward))


head = _function("head", _head_forward, _head_backward)
"""`head(x, weight, bias, make)` is `make()`, with the gradients of a linear layer."""

step = _function("head_step", _step_forward, _step_backward)
"""`step(x, call, derivative)` is `call(x)`, whose gradient is `derivative(gradient, result)`.

PyTorch's own node would read the result even when it gets no gradient.
"""

loss = _function("head_loss", _loss_forward, _loss_backward)
"""`loss(fused, logits, dtype, is_asked, plain_gradient)` is the fused loss in `dtype`.

If the program has since asked for the gradient of the logits, or for a second derivative, the
loss's gradient goes through the logits after all.
"""

with_values = _function(
    "saved_weight", lambda _, parameter, values: values.detach(), lambda _, given: (given, None)
)
"""`with_values(parameter, values)` has the values of the one and the gradient of the other."""
