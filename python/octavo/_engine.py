"""Asks autograd's engine which gradients the running backward pass will use."""

from typing import Any

import torch

_task_that_wants_all = -1


def may_need_gradient(tensor: torch.Tensor) -> bool:
    """An exported graph may be trained later, whatever the mode in which it was traced."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_exporting()


def unused_gradients(ctx: Any) -> list[int]:
    """The positions of tensor inputs whose gradients `grad` or `backward(inputs=...)` would drop.

    It may miss some, which costs time and changes no result.
    """
    global _task_that_wants_all
    if torch.compiler.is_compiling():
        return []
    task = torch._C._current_graph_task_id()
    if task == _task_that_wants_all:
        return []
    unused, raised = [], False
    for position, (node, _) in enumerate(ctx.next_functions):
        try:
            if node is not None and not torch._C._will_engine_execute_node(node):
                unused.append(position)
        except RuntimeError:
            # The engine's answer for a leaf that torch.autograd.grad was asked for.
            raised = True
    # Raising is slow, and a pass that wants all of one layer seldom wants less of the next.
    if raised and not unused:
        _task_that_wants_all = task
    return unused
