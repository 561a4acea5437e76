"""Tells PyTorch's FLOP counter, partitioner and checkpointing which operators hold products.

A count is of the products that a call computes. A 2:4 sparse one counts at its dense size, and a
grouped one counts all its rows.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from octavo._bridge import torch_internals

_FLOP_COUNTER = "torch.utils.flop_counter"
_FLOP_COUNTS: dict[Any, Callable[..., Any]] = {}


def declare(operator: Any, multiply_adds: Callable[..., Any]) -> None:
    """`multiply_adds` takes the operator's arguments, whose sizes may be symbolic."""
    _FLOP_COUNTS[operator] = lambda *arguments, out_val: 2 * multiply_adds(*arguments)
    announce()


def announce() -> None:
    """Registers the counts with those tools that are imported. Importing them takes seconds."""
    if torch_internals.mark_compute_intensive(_FLOP_COUNTS.keys()) or _FLOP_COUNTER in sys.modules:
        registry = importlib.import_module(_FLOP_COUNTER).flop_registry
        for each in (registry, *torch_internals.live_flop_registries()):
            each.update(_FLOP_COUNTS)


def forward_operators() -> frozenset[Any]:
    return frozenset(each.default for each in _FLOP_COUNTS if not str(each).endswith("_backward"))
