"""Serves the zero-bubble pipeline schedules, which find dW in a later backward pass than dX.

They call the node next to each weight again, but give it the sum of all its outputs' gradients as
that of the first, and don't keep a node of Python's alive until then. So the node that reads the
weights gets one empty output, and a second node hands out the results and keeps what they need.
"""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.torch_internals import is_graph_retained


def is_pipelining() -> bool:
    """The second node costs host time, which other programs are spared. It changes no result."""
    return "torch.distributed.pipelining" in sys.modules


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        ctx.shared = shared = inputs[-1]
        shared.results = shared.function.forward(ctx, *inputs[:-1])
        shared.constants = ctx.non_differentiable or ()
        shared.trains_weights = any(ctx.needs_input_grad[1:])
        ctx.mark_non_differentiable()
        link: Tensor = inputs[0].new_empty(0)
        return link

    @staticmethod
    def backward(ctx: Any, _link: Tensor) -> tuple[Tensor | None, ...]:
        shared = ctx.shared
        gradients = shared.gradients
        if not is_graph_retained():
            del shared.gradients, shared.owner
        return *shared.function.backward(ctx, *gradients), None


class _HandOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, shared: SimpleNamespace) -> Any:
        ctx.shared, ctx.link = shared, link
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*vars(shared).pop("constants"))
        return vars(shared).pop("results")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        # The link owns the first node. The last pass breaks this cycle, or else the collector does.
        ctx.shared.owner = ctx.link if ctx.shared.trains_weights else None
        ctx.shared.gradients = gradients
        return ctx.link.new_empty(0), None


def apply(function: type[torch.autograd.Function], *inputs: Any) -> Any:
    """`function.apply(*inputs)`, where the first input is a float tensor."""
    shared = SimpleNamespace(function=function)
    link = _Compute.apply(*inputs, shared)  # type: ignore[no-untyped-call]
    return _HandOut.apply(link, shared)  # type: ignore[no-untyped-call]
