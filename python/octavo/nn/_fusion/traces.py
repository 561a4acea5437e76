"""A tree of all that tapes have recorded and computed, from their first event on."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from octavo.nn._fusion.expressions import unobserved
from octavo.nn._fusion.nodes import Node

# A model has about a hundred for each count of tokens.
_MAX_TRACES = 20_000

_ROOTS: dict[object, "Trace"] = {}
_serials = itertools.count(1)


class Step(NamedTuple):
    """What follows from an event."""

    trace: "Trace"
    result: Any
    """The node or nodes of an operation, None if it can't be deferred, or a plan."""


@dataclass(slots=True, eq=False)
class Trace:
    """The nodes so far, and what has become of them."""

    device: torch.device
    autocast: torch.dtype | None
    nodes: tuple[Node, ...] = ()
    computed: frozenset[Node] = frozenset()
    #: Those of the computed ones whose values a tape still has.
    kept: frozenset[Node] = frozenset()
    #: Those that a fused block has run past, so that no gradient flows through them from there.
    skipped: frozenset[Node] = frozenset()
    steps: dict[object, Step] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if next(_serials) % _MAX_TRACES == 0:
            _ROOTS.clear()

    def learn(self, find: Callable[["Trace", Any, Any], Step], key: object, event: object) -> Step:
        with unobserved():
            step = self.steps[key] = find(self, key, event)
        return step

    def adding(self, *nodes: Node) -> "Trace":
        given = {node for node in nodes if node.is_given}
        return replace(
            self,
            nodes=(*self.nodes, *nodes),
            computed=self.computed | given,
            kept=self.kept | given,
        )

    def depth_of(self, node: Node) -> int:
        """The longest chain of values that computing it would take."""
        depths: dict[Node, int] = {}
        for each in filter(self.is_open, self.nodes):
            depths[each] = 1 + max(depths.get(operand, 0) for operand in each.operands)
        return depths.get(node, 0)

    def is_open(self, node: Node) -> bool:
        return node not in self.computed


def root(device: torch.device, autocast: torch.dtype | None) -> Trace:
    key = device, autocast
    return _ROOTS.get(key) or _ROOTS.setdefault(key, Trace(*key))
