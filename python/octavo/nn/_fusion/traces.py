"""A tree of all that tapes have recorded and computed, from their first event on."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from octavo.nn._fusion.nodes import Given, Node, reached

# A model has about a hundred for each count of tokens.
_MAX_TRACES = 20_000

_ROOTS: dict[object, "Trace"] = {}
_serials = itertools.count(1)


class Step(NamedTuple):
    """What follows from an event."""

    trace: "Trace"
    result: Any
    """The node or nodes of an operation, None if it can't be deferred, or a plan."""


class Trace:
    """The nodes so far, and which of them have values."""

    __slots__ = ("computed", "nodes", "open", "skipped", "steps")

    def __init__(
        self, nodes: tuple[Node, ...], computed: frozenset[Node], skipped: frozenset[Node]
    ) -> None:
        if next(_serials) % _MAX_TRACES == 0:
            _ROOTS.clear()
        self.nodes, self.computed = nodes, computed
        #: Those that a fused block has run past, so that no gradient flows through them from there.
        self.skipped = skipped
        self.open = [node.index for node in nodes if node not in computed]
        self.steps: dict[object, Step] = {}

    def adding(self, *nodes: Node) -> "Trace":
        given = (node for node in nodes if type(node) is Given)
        return Trace((*self.nodes, *nodes), self.computed.union(given), self.skipped)

    def depth_of(self, node: Node) -> int:
        """The longest chain of values that computing it would take."""
        depths: dict[Node, int] = {}
        for each in (self.nodes[i] for i in self.open):
            depths[each] = 1 + max(depths.get(operand, 0) for operand in each.operands)
        return depths.get(node, 0)

    def computing(self, nodes: Iterable[Node]) -> "Trace":
        trace = Trace(self.nodes, self.computed.union(nodes), self.skipped)
        operands = (each for result in trace.computed for each in result.operands)
        trace.skipped |= frozenset(filter(trace.is_open, reached(operands, trace.is_open)))
        return trace

    def is_open(self, node: Node) -> bool:
        return node not in self.computed


def root(key: object) -> Trace:
    return _ROOTS.get(key) or _ROOTS.setdefault(key, Trace((), frozenset(), frozenset()))
