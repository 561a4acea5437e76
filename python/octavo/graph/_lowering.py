"""Puts the rewritten IR back into the FX graph that it came from.

No original node changes its meaning: it stays, or its readers get an equal value and it is dropped.
"""

from typing import Any

from torch import fx

from octavo._core import graph as ir
from octavo.graph._emitter import Emitter, find_value
from octavo.graph._expressions import PARTS, Expression, Operand
from octavo.graph._region import Region
from octavo.graph._types import SIZE_READERS, size_expression

# The rewritten value that stands for each leaf of an expression.
Bindings = dict[fx.Node, int]


class Lowering:
    def __init__(self, graph: fx.Graph, region: Region, rewritten: ir.Graph) -> None:
        self._graph = graph
        self._region = region
        self._nodes = rewritten.nodes()
        self._emitter = Emitter(graph, region.types, region.device)
        self._lowered: dict[int, fx.Node] = {}

    def run(self) -> None:
        self._detach_sizes()
        results = self._results()
        plan = self._plan(set(results.values()))
        with_amax = {
            self._nodes[value].operands[0]
            for value in plan
            if isinstance(self._nodes[value].operation, ir.ProductAmax)
        }
        for value, bindings in sorted(plan.items()):
            self._lowered[value] = self._lower(self._nodes[value], bindings, value in with_amax)
        self._replace(results)
        movable = {*self._region.expressions, *self._emitter.made}
        movable.update(node for node in self._region.nodes if node not in self._region.bases_read)
        _restore_order(self._graph, movable)
        self._drop_unread(movable)

    def _origin(self, node: ir.Node) -> fx.Node | None:
        return None if node.origin == ir.NO_ORIGIN else self._region.nodes[node.origin]

    def _detach_sizes(self) -> None:
        """A tensor mustn't be computed only to be asked for its shape."""
        for node in self._region.nodes:
            if node.target in SIZE_READERS and node.args[0] in self._region.expressions:
                size: Any = self._emitter.size(size_expression(node.meta["val"]))
                for user in list(node.users):
                    user.args, user.kwargs = fx.map_arg(
                        (user.args, user.kwargs),
                        lambda each: size if each is node else each,  # noqa: B023
                    )

    def _results(self) -> dict[fx.Node, int]:
        """The value of each node of the region that is read outside."""
        results: dict[fx.Node, int] = {}
        for node in self._nodes:
            if isinstance(node.operation, ir.Outside) and node.origin != ir.NO_ORIGIN:
                bases = self._region.bases_read[self._region.nodes[node.origin]]
                for base, value in zip(bases, node.operands, strict=True):
                    if base in self._region.expressions:
                        results.setdefault(base, value)
        return results

    def _plan(self, needed: set[int]) -> dict[int, Bindings | None]:
        """The values to lower, with bindings for those that are still what their origin was."""
        plan: dict[int, Bindings | None] = {}
        for value in reversed(range(len(self._nodes))):
            if value not in needed:
                continue
            node = self._nodes[value]
            expression = self._region.expressions.get(self._origin(node))  # type: ignore[arg-type]
            bindings: Bindings = {}
            if isinstance(node.operation, ir.Outside):
                plan[value] = None
            elif isinstance(expression, Expression) and self._matches(expression, value, bindings):
                plan[value] = bindings
                needed.update(bindings.values())
            else:
                plan[value] = None
                needed.update(node.operands)
        return plan

    def _matches(self, operand: Operand, value: int, bindings: Bindings) -> bool:
        node = self._nodes[value]
        types = self._region.types
        wanted = types.of(operand.meta["val"]) if isinstance(operand, fx.Node) else operand.type
        if not (node.type and wanted and node.type.lies_like(wanted)):
            return False
        if isinstance(operand, fx.Node):
            return bindings.setdefault(operand, value) == value
        return node.computes(operand.operation) and all(
            self._matches(inner, each, bindings)
            for inner, each in zip(operand.operands, node.operands, strict=True)
        )

    def _lower(self, node: ir.Node, bindings: Bindings | None, finds_amax: bool) -> fx.Node:
        origin = self._emitter.origin = self._origin(node)
        if origin is not None and isinstance(node.operation, ir.Outside):
            return origin
        if origin is not None and bindings is not None:
            return self._with_leaves(origin, bindings)
        operands = [self._lowered[value] for value in node.operands]
        return self._emitter.emit(node, operands, finds_amax)

    def _with_leaves(self, node: fx.Node, bindings: Bindings) -> fx.Node:
        """`node` itself if its operands are unchanged, or else a copy with the new ones."""

        def renewed(operand: fx.Node) -> fx.Node:
            if operand not in bindings:
                return self._with_leaves(operand, bindings) if operand.target in PARTS else operand
            lowered = self._lowered[bindings[operand]]
            same = operand
            while isinstance(self._region.expressions.get(same), fx.Node):
                same = self._region.expressions[same]  # type: ignore[assignment]
            return operand if same is lowered else lowered

        renewals = {operand: renewed(operand) for operand in node.all_input_nodes}
        if all(old is new for old, new in renewals.items()):
            return node
        arguments, keywords = fx.map_arg((node.args, node.kwargs), renewals.__getitem__)
        return self._emitter.call(node.target, *arguments, **keywords)

    def _replace(self, results: dict[fx.Node, int]) -> None:
        """Each result keeps memory of its own, since whoever gets it may write to it."""
        kept = set(self._lowered.values())
        owned = {*self._region.bases_read, *(kept & results.keys())}
        for base, value in results.items():
            if base in kept:
                continue
            replacement, memory = self._lowered[value], self._memory_of(value)
            if memory is None or memory in owned:
                layout = self._nodes[value].type
                assert layout is not None
                self._emitter.origin = base
                replacement = memory = self._emitter.copy(replacement, layout)
            owned.add(memory)
            self._refresh_views(base.replace_all_uses_with(replacement))

    def _memory_of(self, value: int) -> fx.Node | None:
        """The node whose memory it views. None if that is only a part."""
        node = self._nodes[value]
        while node.is_view:
            if isinstance(node.operation, ir.Slice):
                return None
            value = node.operands[0]
            node = self._nodes[value]
        return self._lowered.get(value)

    def _refresh_views(self, users: list[fx.Node]) -> None:
        """The compiler tells from the fake values what shares memory."""
        while users:
            node = users.pop()
            if self._region.is_view(node) or node.target in PARTS:
                find_value(node, self._emitter.fake_mode)
                users.extend(node.users)

    def _drop_unread(self, movable: set[fx.Node]) -> None:
        for node in reversed(self._graph.nodes):
            if node in movable and not node.users and not node.is_impure():
                self._graph.erase_node(node)


def _restore_order(graph: fx.Graph, movable: set[fx.Node]) -> None:
    """A movable node that stands before an operand waits until a reader needs it."""
    placed: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node in placed or (node in movable and not placed.issuperset(node.all_input_nodes)):
            continue
        pending = [node]
        while pending:
            missing = [each for each in pending[-1].all_input_nodes if each not in placed]
            pending.extend(missing)
            if not missing and (ready := pending.pop()) not in placed:
                placed.add(ready)
                if ready is not node:
                    node.prepend(ready)
