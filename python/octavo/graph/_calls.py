"""What the host knows of the calls of one `DelayedScaling`.

Gradient checkpointing repeats a call after the history has moved on, and tells it nothing. But
autograd numbers its nodes as it makes them, and says which one is running. So each call that may be
repeated is kept with the number of the last node before it.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Nothing says when a reentrant checkpoint is dropped without a backward pass.
_MOST_REENTRANT_CALLS = 1024

_BY_STORAGE: "weakref.WeakValueDictionary[int, Calls]" = weakref.WeakValueDictionary()


@dataclass
class _Call:
    last_node: int
    peak: Tensor
    repeated: bool = False


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _enclosing_checkpoint() -> object | None:
    """An object that lives for as long as the non-reentrant checkpoint can be recomputed."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    is_checkpoint = hooks and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"
    return hooks[0] if is_checkpoint else None


def _is_in_autograd_function() -> bool:
    """As a reentrant checkpoint's first run is. `no_grad` would leave forward gradients on."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class Calls:
    """Operators take only tensors, so they find this by its `token`, whose value means nothing.

    `steady` says that a call has been recorded. Compiled code is guarded on it, so it waits for any
    non-reentrant checkpoint, which must recompute with the graph of its first run.
    """

    def __init__(self, token: Tensor, steady: bool = False) -> None:
        self.token = token
        self.steady = self._has_recorded = steady
        self._by_checkpoint: dict[int, list[_Call]] = {}
        self._reentrant: list[_Call] = []
        self._latest: _Call | None = None
        self._recomputation = (-1, -1)
        self._repeats = 0
        _BY_STORAGE[token.untyped_storage()._cdata] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, (self.token, self._has_recorded)

    @staticmethod
    def of(token: Tensor) -> "Calls":
        """A copy of a token, such as an exported program holds, has no past."""
        return _BY_STORAGE.get(token.untyped_storage()._cdata) or Calls(token)

    def note_record(self, amax: Tensor) -> None:
        if self.steady:
            return
        if call := self._latest:
            # A reentrant checkpoint may repeat it with the graph that never takes its own amax.
            call.peak = torch.where(call.peak > 0, call.peak, amax)
        self._has_recorded = True
        self._settle()

    def keep(self, peak: Tensor, is_grad_enabled: bool) -> None:
        """Keeps the history's peak at a first run, if that run may be repeated."""
        waiting = [call for call in self._reentrant if not call.repeated]
        self._reentrant = waiting[-_MOST_REENTRANT_CALLS:]
        self._latest = None
        if checkpoint := _enclosing_checkpoint():
            if id(checkpoint) not in self._by_checkpoint:
                weakref.finalize(checkpoint, self._forget, id(checkpoint))
            calls = self._by_checkpoint.setdefault(id(checkpoint), [])
        elif not is_grad_enabled and _is_in_autograd_function():
            calls = self._reentrant
        else:
            return
        # A copy, because a compiler reuses the memory of an operator's result.
        self._latest = _Call(torch._C._autograd._get_sequence_nr() - 1, peak.clone())
        calls.append(self._latest)

    def recall(self) -> Tensor | None:
        """The peak that the first run of this call saw."""
        node = torch._C._current_autograd_node()._sequence_nr()
        recomputation = (torch._C._current_graph_task_id(), node)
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
