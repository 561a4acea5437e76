"""What an FP8 layer asks of autograd and autocast, and what it can't do for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import torch_internals

# A layer whose products each have more multiply-adds keeps a GPU busy for longer than the host.
_MAX_HOST_BOUND_WORK = 2**37

_task_that_wants_leaves = -1


def output_dtype(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    if kind is not None and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"Octavo{name.title().replace('_', '')}", (torch.autograd.Function,), passes)


def entry_of(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, less the Python in it that only serves torch.func's transforms.

    Only for tensors that lie in memory: one that has outlived a transform would lose its gradient.
    """
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def refuse_function_transforms(operation: str) -> None:
    if torch_internals.is_under_function_transform():
        raise RuntimeError(
            f"octavo.{operation}: it was called under a torch.func transform such as grad or vmap, "
            "but an FP8 layer supports none; use torch.autograd, or leave this layer unconverted"
        )


def refuse_second_derivative(operation: str) -> None:
    """once_differentiable would let a gradient penalty lose the layer's share in silence."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"octavo.{operation}: backward was called with create_graph=True, but an FP8 layer has "
            "no second derivative; leave this layer unconverted"
        )


@torch_internals.run_while_tracing
def _is_exporting() -> bool:
    """Where Dynamo traces the question itself, it answers yes under torch.compile too."""
    return torch.compiler.is_exporting()


def may_need_gradient(tensor: Tensor) -> bool:
    """An exported or traced graph may be trained later, whatever the mode in which it was made."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return _is_exporting() or bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def can_pass(x: Tensor) -> bool:
    """Whether to pass an input through a block. A compiled graph adds that gradient by itself."""
    return x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def unused_gradients(ctx: Any, gradient: Tensor, in_features: int) -> list[int]:
    """The positions of tensor inputs whose gradients `grad` or `backward(inputs=...)` would drop.

    The engine answers for a leaf that `torch.autograd.grad` wants by raising, which takes as long
    as a few launches. So once a layer has had all its gradients wanted in that way, the pass's
    host-bound layers on a GPU take their leaves to be wanted too. That changes no result.
    """
    global _task_that_wants_leaves
    if torch_internals.wants_all_gradients() or torch.compiler.is_compiling():
        return []
    task = torch_internals.backward_pass_id()
    skips_leaves = (
        task == _task_that_wants_leaves
        and gradient.is_cuda
        and gradient.numel() * in_features <= _MAX_HOST_BOUND_WORK
    )
    unused, raised = [], False
    for position, (node, _) in enumerate(ctx.next_functions):
        if node is None or (skips_leaves and torch_internals.is_leaf_node(node)):
            continue
        try:
            if not torch_internals.will_execute(node):
                unused.append(position)
        except RuntimeError:
            raised = True
    if raised and not unused:
        _task_that_wants_leaves = task
    return unused
