"""The inputs of a scope's norms, which their blocks save and pass on to later residual sums.

A plain norm may save a float32 copy of its input, so a program may change the input in place. The
blocks of a scope that has seen this happen get a copy too.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import torch_internals

COPIES_INPUTS = "_octavo_copies_inputs"
"""An attribute of a scope, once it is known whether the program changes a norm's input."""


def _verdict_on(x: Tensor, scope: torch.nn.Module) -> Callable[[object], None]:
    """A hook for the backward pass, when any write has been made."""
    is_written, reference = torch_internals.write_detector(x), weakref.ref(scope)

    def note(_: object) -> None:
        if (module := reference()) is not None:
            vars(module)[COPIES_INPUTS] = vars(module).get(COPIES_INPUTS) or is_written()

    return note


def _refusal_of_write(x: Tensor, scope: torch.nn.Module) -> Callable[[object], None]:
    """Autograd doesn't notice a write to what hooks on saved tensors have packed."""
    is_written, name = torch_internals.write_detector(x), type(scope).__name__

    def check(_: object) -> None:
        if is_written():
            raise RuntimeError(
                f"octavo: a fused block in {name} saved its input, which was then changed in "
                "place, unlike in earlier steps; change a copy, or convert(model, fuse=False)"
            )

    return check


class NormInputs:
    def __init__(self, scope: torch.nn.Module, has_saving_hooks: bool) -> None:
        self._scope, self._has_saving_hooks = scope, has_saving_hooks
        # By the id of an input: that, it as passed on, and the autograd nodes that save it.
        self._saved: dict[int, tuple[Tensor, Tensor, list[Any]]] = {}
        # By the same ids: the input, and the copy that its blocks share.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def should_pass(self, x: Tensor) -> bool:
        return x.requires_grad and id(x) not in self._saved

    def own(self, x: Tensor) -> Tensor:
        """What hooks on saved tensors have packed can't be replaced later, so they get a copy."""
        copies = vars(self._scope).get(COPIES_INPUTS, self._has_saving_hooks)
        if not (copies and torch.is_grad_enabled()):
            return x
        if id(x) not in self._copies:
            # A selective checkpoint must see the same operators in both runs.
            with torch_internals.without_dispatch_modes():
                self._copies[id(x)] = x, x.clone()
        return self._copies[id(x)][1]

    def note(self, x: Tensor, results: Sequence[Tensor], passes: bool) -> None:
        if (node := results[0].grad_fn) is not None:
            self._saved.setdefault(id(x), (x, results[-1] if passes else x, []))[2].append(node)

    def as_passed(self, x: Tensor) -> Tensor:
        return self._saved[id(x)][1] if id(x) in self._saved else x

    def before_write(self, tensor: Tensor) -> None:
        self._copies.clear()
        for key, (x, _, nodes) in list(self._saved.items()):
            if torch_internals.shares_memory(x, tensor):
                del self._saved[key]
                # Under a checkpoint nothing is saved yet, and the second run will save a copy.
                vars(self._scope)[COPIES_INPUTS] = True
                if not self._has_saving_hooks:
                    torch_internals.save_copy_instead(nodes, x)

    def close(self) -> None:
        """No mode sees a later write, so copies are saved until a backward pass has told."""
        verdict = vars(self._scope).get(COPIES_INPUTS)
        if verdict is None or (self._has_saving_hooks and not verdict):
            hook_for = _verdict_on if verdict is None else _refusal_of_write
            for x, _, nodes in self._saved.values():
                # A backward pass inside the scope may have freed what a node saved.
                with torch_internals.without_modes(), contextlib.suppress(RuntimeError):
                    if type(x) is Tensor:
                        nodes[0].register_prehook(hook_for(x, self._scope))
                        if not self._has_saving_hooks:
                            torch_internals.save_copy_instead(nodes, x)
        self._saved.clear()
        self._copies.clear()
