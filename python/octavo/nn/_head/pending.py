"""Tells the logits that a program holds uncomputed of the events that would spoil them.

A head's weight changes after a backward pass, in an optimizer's step or by `load_state_dict`, and
FSDP frees its memory. A CUDA graph replays only the work that was enqueued during its capture.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


class Pending(Protocol):
    is_captured: bool

    def compute(self) -> None: ...

    def save_weight(self, storage: torch.UntypedStorage | None) -> None: ...


_PENDING: weakref.WeakSet[Pending] = weakref.WeakSet()
_LOCK = threading.RLock()


def add(logits: Pending) -> None:
    _watch()
    with _LOCK:
        _PENDING.add(logits)


def _all() -> list[Pending]:
    with _LOCK:
        return list(_PENDING)


def save_weights(storage: torch.UntypedStorage | None = None) -> None:
    """All of them, or those in `storage`."""
    for logits in _all():
        logits.save_weight(storage)


def _compute_captured(*_: object) -> None:
    for logits in _all():
        if logits.is_captured:
            logits.compute()


def _before_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        save_weights()


def _call_before(kind: type, name: str, watcher: Callable[[Any], None]) -> None:
    """For the events that PyTorch has no hook for."""
    method = getattr(kind, name)

    @functools.wraps(method)
    def watched(self: object, *arguments: Any, **options: Any) -> Any:
        watcher(self)
        return method(self, *arguments, **options)

    setattr(kind, name, torch.compiler.disable(watched))


@functools.cache
def _watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    # A hook on the head would come too late for a weight that an embedding shares.
    _call_before(torch.nn.Module, "load_state_dict", lambda _: save_weights())
    _call_before(torch.UntypedStorage, "resize_", save_weights)
    _call_before(torch.cuda.CUDAGraph, "capture_begin", lambda _: save_weights())
    _call_before(torch.cuda.CUDAGraph, "capture_end", _compute_captured)
