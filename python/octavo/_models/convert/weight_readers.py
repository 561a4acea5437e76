"""Finds the layers whose weight another module reads, and would take codes for values."""

import dis
import functools
import inspect
import itertools
import re
from collections.abc import Iterator
from types import CodeType

import torch

_SETS_UP = re.compile(r"(^|_)(init|reset|tie|resize|prune)")
_HARMLESS = frozenset(("device", "shape", "size", "requires_grad", "requires_grad_"))
_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _attribute_chains(code: CodeType) -> Iterator[list[str]]:
    """Such as ["dense", "weight", "dtype"] for `self.dense.weight.dtype`."""
    runs = itertools.groupby(_instructions(code), lambda each: each.opname in _LOADS)
    return ([each.argval for each in run] for is_load, run in runs if is_load)


@functools.cache
def _read_by(kind: type) -> frozenset[str]:
    """Each `path` in an `x.path.weight` of the class's own methods."""
    paths = set()
    for name, member in vars(kind).items():
        code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
        if not isinstance(code, CodeType) or "weight" not in code.co_names or _SETS_UP.search(name):
            continue
        for chain in _attribute_chains(code):
            end = chain.index("weight") if "weight" in chain else 0
            if end > 0 and _HARMLESS.isdisjoint(chain[end + 1 : end + 2]):
                paths.add(".".join(chain[:end]))
    return frozenset(paths)


def _at(parent: torch.nn.Module, path: str) -> list[torch.nn.Module]:
    """A path that doesn't start at `parent` starts at a module inside it, as in a loop."""
    modules = dict(parent.named_modules(remove_duplicate=False))
    if path in modules:
        return [modules[path]]
    return [module for name, module in modules.items() if name.endswith(f".{path}")]


def with_read_weight(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Layers whose weight a parent's code reads. T5 reads its dtype, and Mamba its values."""
    return {
        layer
        for parent in model.modules()
        for kind in type(parent).__mro__
        # Its encoder's fast path is off, and peft reads a base layer's weight only to merge.
        if not kind.__module__.startswith(("torch.", "peft.", "octavo."))
        for path in _read_by(kind)
        for layer in _at(parent, path)
    }
