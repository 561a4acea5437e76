"""Finds the layers whose weight another module reads, and would take codes for values."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType

import torch

_SETS_UP = re.compile(r"(^|_)(init|reset|tie|resize|prune)")
_HARMLESS = ("device", "shape", "size", "requires_grad", "requires_grad_")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.cache
def _read_by(kind: type) -> frozenset[str]:
    """Each `child` in a `self.child.weight` of the class's own methods."""
    children = set()
    for name, member in vars(kind).items():
        code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
        if not isinstance(code, CodeType) or "weight" not in code.co_names or _SETS_UP.search(name):
            continue
        loads = [
            each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
            for each in _instructions(code)
        ]
        for child, attribute, then in zip(loads, loads[1:], loads[2:], strict=False):
            if child is not None and attribute == "weight" and then not in _HARMLESS:
                children.add(child)
    return frozenset(children)


def with_read_weight(model: torch.nn.Module) -> set[torch.nn.Module]:
    """As far as their parents' code shows it. T5 reads a weight's dtype, and Mamba its values."""
    return {
        child
        for parent in model.modules()
        for kind in type(parent).__mro__
        # Its encoder's shortcut is turned off, and peft reads a base layer's weight only to merge.
        if not kind.__module__.startswith(("torch.", "peft.", "octavo."))
        for name in _read_by(kind)
        if (child := parent._modules.get(name)) is not None
    }
