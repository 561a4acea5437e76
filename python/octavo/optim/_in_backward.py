"""The hooks that update each weight as soon as its gradient is complete."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from octavo._bridge.checks import FLOAT_DTYPES
from octavo.optim._layout import OPERATION

_REMEDY = "leave out step_in_backward"
# A parameter belongs to its newest optimizer, though a scheduler may keep an earlier one alive.
_HOOKS: Any = WeakIdKeyDictionary()


def _refusal(reason: str, remedy: str = _REMEDY) -> RuntimeError:
    return RuntimeError(f"octavo.{OPERATION}: step_in_backward is set, but {reason}; {remedy}")


def check_one_process() -> None:
    """DDP and its kind average gradients after the hooks, and leave no mark on a parameter."""
    distributed = torch.distributed
    is_in_group = distributed.is_available() and distributed.is_initialized()
    if is_in_group and (ranks := distributed.get_world_size()) > 1:
        raise _refusal(
            f"this is one of {ranks} processes, and it would update weights before "
            "DistributedDataParallel or FSDP has averaged their gradients"
        )


def release(parameters: Iterable[Tensor]) -> None:
    """Takes them from any earlier optimizer."""
    for parameter in parameters:
        if (hook := _HOOKS.pop(parameter, None)) is not None:
            hook.remove()


class BackwardSteps:
    """Calls the method `update` for as long as its object lives.

    That returns the parameter's number, or None if it has left the parameter alone.
    """

    def __init__(self, update: Callable[[Tensor], int | None]) -> None:
        self._update = weakref.WeakMethod(update)
        self._updates: Counter[int] = Counter()

    def watch(self, parameter: Tensor) -> None:
        def hook(parameter: Tensor) -> None:
            update = self._update()
            if update is not None and parameter.grad is not None:
                check_one_process()
                if (number := update(parameter)) is not None:
                    parameter.grad = None
                    self._updates[number] += 1

        # A frozen weight may be unfrozen later, but only one that needs a gradient takes a hook.
        if parameter.dtype in FLOAT_DTYPES and not parameter.is_inference():
            needs_gradient = parameter.requires_grad
            parameter.requires_grad = True
            handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
            parameter.requires_grad = needs_gradient
            _HOOKS[parameter] = handle

    def finish_step(self, with_gradients: Iterable[int], is_scaled: bool) -> None:
        """Raises if the backward passes since the last call did anything but one step."""
        updates, self._updates = self._updates, Counter()
        if is_scaled:
            raise _refusal("a GradScaler checks gradients only after the backward pass")
        for number, count in updates.most_common(1):
            if count > 1:
                raise _refusal(
                    f"parameter {number} was updated {count} times since the last step(), by "
                    "gradient accumulation or by reentrant checkpoints that share it",
                    f"take a step for each backward pass with use_reentrant=False, or {_REMEDY}",
                )
        for number in with_gradients:
            if number in updates:
                raise _refusal(
                    f"parameter {number} got another gradient after its update, as under "
                    "DistributedDataParallel"
                )
