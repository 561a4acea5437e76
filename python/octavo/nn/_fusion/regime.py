"""The state of a thread that decides what an operation gives, and what autograd keeps of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from octavo._bridge import torch_internals


class Regime(NamedTuple):
    """A deferred tensor is computed under the regime in which the program asked for it."""

    is_grad_enabled: bool
    is_inference: bool
    autocast: Any
    """Its dtype, or False."""
    saved_tensors_hooks: Any
    stream: int | None
    compiler: Any
    """Dynamo's callback, if it would be handed a deferred tensor, as would a transform."""
    is_transformed: bool

    @contextlib.contextmanager
    def restored(self, device: torch.device) -> Iterator[None]:
        now = Regime(*reader(device)())
        with contextlib.ExitStack() as stack:
            if now.is_inference != self.is_inference:
                stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            if now.autocast != self.autocast:
                autocast = torch.autocast(device.type, self.autocast or None, bool(self.autocast))
                stack.enter_context(autocast)
            stack.enter_context(torch_internals.outer_saved_tensors_hooks(self.saved_tensors_hooks))
            if now.stream != self.stream and self.stream is not None:
                own = torch.cuda.get_stream_from_external(self.stream, device)
                # The program ordered its streams before this work was enqueued.
                stack.callback(torch.cuda.current_stream(device).wait_stream, own)
                stack.enter_context(torch.cuda.stream(own))
            yield


@functools.cache
def reader(device: torch.device) -> Callable[[], tuple[Any, ...]]:
    """Gives the fields of the current `Regime`. It runs at every operation, so it calls only C."""
    kind, index = "cpu" if device.type == "meta" else device.type, device.index
    is_cuda, is_grad_enabled, is_inference = (
        kind == "cuda",
        torch.is_grad_enabled,
        torch.is_inference_mode_enabled,
    )
    is_autocast, autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    hooks, stream, compiler, is_transformed = torch_internals.regime_getters()
    return lambda: (
        is_grad_enabled(),
        is_inference(),
        is_autocast(kind) and autocast_dtype(kind),
        hooks(False),
        stream(index) if is_cuda else None,
        compiler(),
        is_transformed(),
    )
