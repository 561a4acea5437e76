"""Refuses the gradient of a value that a fused block has run past, which would lack its part."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from octavo._bridge import torch_internals

# For each such tensor, the name of its scope and its autograd node. A write in place replaces that
# node, and the new value has had no reader that is missing.
_SKIPPED: Any = WeakIdKeyDictionary()


def note(tensor: Tensor, scope: object) -> None:
    if tensor.grad_fn is not None:
        _SKIPPED[tensor] = type(scope).__name__, tensor.grad_fn
        torch_internals.watch_backward_passes(_before_backward)


def refuse_gradient(tensor: Tensor) -> None:
    scope, node = _SKIPPED.get(tensor, (None, None))
    if scope is not None and tensor.grad_fn is node:
        raise RuntimeError(
            f"octavo: in {scope}, a fused block has already run past this tensor, so its gradient "
            "would lack that block's part; call register_hook or retain_grad before the tensor is "
            "used, or convert(model, fuse=False)"
        )


def _before_backward(inputs: Iterable[object]) -> None:
    wanted = set(map(id, inputs))
    # Another thread may add to it meanwhile, and `keyrefs` lists it in one step.
    for reference in _SKIPPED.keyrefs():
        if (tensor := reference()) is None:
            continue
        if id(tensor) in wanted:
            refuse_gradient(tensor)
        hooks = torch_internals.gradient_hooks(tensor)
        if tensor.retains_grad or not all(map(torch_internals.is_fsdp_hook, hooks)):
            try:
                refuse_gradient(tensor)
            finally:
                # Its hooks stay, and would stop the backward passes of other graphs too.
                _SKIPPED.pop(tensor, None)
