"""What the host knows of the calls of one `DelayedScaling`.

Gradient checkpointing repeats a call after the history has moved on, and tells it nothing. But
autograd numbers its nodes as it makes them, and says which one is running. So each call that may be
repeated is kept with the number of the last node before it.

Reading and recording the history are operators, so that a compiled graph decides as it runs whether
it is being recomputed. Neither touches the tensor that is scaled.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import torch_internals
from octavo._bridge.operator import operator
from octavo._bridge.torch_internals import is_in_backward, mark_effectful

# Nothing says when a reentrant checkpoint is dropped without a backward pass.
_MAX_REENTRANT_CALLS = 1024

_BY_STORAGE: "weakref.WeakValueDictionary[int, Calls]" = weakref.WeakValueDictionary()


@dataclass
class _Call:
    last_node: int
    peak: Tensor
    repeated: bool = False


def _enclosing_checkpoint() -> object | None:
    """An object that lives for as long as the non-reentrant checkpoint can be recomputed."""
    hooks = torch_internals.saved_tensors_hooks()
    is_checkpoint = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks[0] if is_checkpoint else None


class Calls:
    """Operators take only tensors, so they find this by its `token`, whose value means nothing.

    `steady` says that the history holds an amax. Compiled code is guarded on it, so it waits for
    any non-reentrant checkpoint, which must recompute with the graph of its first run.

    Only the device knows whether a call had an amax to record. Eager calls don't need the answer,
    so the host asks only for the sake of compiled code, and only until the answer is yes.
    """

    def __init__(self, token: Tensor, steady: bool = False) -> None:
        self.token = token
        self.steady = self._has_recorded = steady
        with torch.inference_mode(False):  # later calls write it in place
            self._largest_amax = torch.zeros_like(token)
        self._is_unread = False
        self._by_checkpoint: dict[int, list[_Call]] = {}
        self._reentrant: list[_Call] = []
        self._latest: _Call | None = None
        self._recomputation = (-1, -1)
        self._repeats = 0
        _BY_STORAGE[torch_internals.storage_id(token)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        self.read_records()
        return Calls, (self.token, self._has_recorded)

    @staticmethod
    def of(token: Tensor) -> "Calls":
        """A copy of a token, such as an exported program holds, has no past."""
        return _BY_STORAGE.get(torch_internals.storage_id(token)) or Calls(token)

    def note_record(self, amax: Tensor) -> None:
        if self.steady:
            return
        if call := self._latest:
            # A reentrant checkpoint may repeat it with the graph that never takes its own amax.
            call.peak = torch.where(call.peak > 0, call.peak, amax)
        torch.maximum(self._largest_amax, amax, out=self._largest_amax)
        self._is_unread = True

    def read_records(self) -> None:
        """Waits for the device, if a call may have made the first record since the last time."""
        if not self._is_unread or (self.token.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        with torch_internals.without_dispatch_modes():  # a tracer's would refuse a real tensor
            amax = self._largest_amax
            self._has_recorded = self._has_recorded or (not amax.is_meta and bool(amax))
        self._is_unread = False
        self._settle()

    def keep(self, peak: Tensor, is_grad_enabled: bool) -> None:
        """Keeps the history's peak at a first run, if that run may be repeated."""
        waiting = [call for call in self._reentrant if not call.repeated]
        self._reentrant = waiting[-_MAX_REENTRANT_CALLS:]
        self._latest = None
        if checkpoint := _enclosing_checkpoint():
            if id(checkpoint) not in self._by_checkpoint:
                weakref.finalize(checkpoint, self._forget, id(checkpoint))
            calls = self._by_checkpoint.setdefault(id(checkpoint), [])
        elif not is_grad_enabled and torch_internals.is_in_autograd_function():
            calls = self._reentrant
        else:
            return
        # A copy, because a compiler reuses the memory of an operator's result.
        self._latest = _Call(torch_internals.newest_node_number(), peak.clone())
        calls.append(self._latest)

    def recall(self) -> Tensor | None:
        """The peak that the first run of this call saw."""
        node = torch_internals.running_node_number()
        recomputation = (torch_internals.backward_pass_id(), node)
        self._repeats = self._repeats + 1 if recomputation == self._recomputation else 0
        self._recomputation = recomputation
        # A checkpoint within another has nodes that are newer than any call.
        if calls := self._calls_repeated_by(node):
            self._latest = calls[min(self._repeats, len(calls) - 1)]
            self._latest.repeated = True
        return self._latest.peak.clone() if self._latest else None

    def _calls_repeated_by(self, node: int) -> list[_Call]:
        """A reentrant checkpoint's node comes before its calls, and any other's after the first."""
        begun = [calls for calls in [*self._by_checkpoint.values()] if calls[0].last_node <= node]
        return begun[-1] if begun else [call for call in self._reentrant if call.last_node >= node]

    def _forget(self, checkpoint: int) -> None:
        del self._by_checkpoint[checkpoint]
        self._settle()

    def _settle(self) -> None:
        if self._has_recorded and not self._by_checkpoint:
            self.steady = True


def read_all_records() -> None:
    """Runs before a trace. Modules may share compiled code, and each would cause a recompile."""
    for calls in list(_BY_STORAGE.values()):
        calls.read_records()


torch_internals.run_while_tracing(read_all_records)


@operator(
    "amax_history_peak(Tensor history, Tensor token, bool is_grad_enabled) -> Tensor",
    lambda history, *_: history.new_empty(()),
    one_device=False,
)
def read_peak(history: Tensor, token: Tensor, is_grad_enabled: bool) -> Tensor:
    """The largest entry, or in a recomputation what that was at the first run."""
    calls = Calls.of(token)
    if is_in_backward():
        recalled = calls.recall()
        return history.max() if recalled is None else recalled
    peak = history.max()
    calls.keep(peak, is_grad_enabled)
    return peak


# DelayedScaling has a compiler save the peak by a nested checkpoint, which PyTorch 2.16 merges into
# the outer one. An operator with an effect is never recomputed either.
if not torch.__version__.startswith("2.11."):
    mark_effectful("octavo::amax_history_peak")


@operator(
    "amax_history_record(Tensor(a!) history, Tensor token, Tensor amax, bool of_gradient, "
    "bool is_compiled=False) -> ()",
    lambda *_: None,
    one_device=False,
)
def record(
    history: Tensor, token: Tensor, amax: Tensor, of_gradient: bool, is_compiled: bool = False
) -> None:
    """Puts `amax` first and drops the last entry, unless it is 0 or the call is a recomputation."""
    if is_in_backward() and not of_gradient:
        return
    history.copy_(torch.where(amax > 0, torch.cat([amax.view(1), history[:-1]]), history))
    calls = Calls.of(token)
    calls.note_record(amax)
    if is_compiled:
        calls.read_records()
