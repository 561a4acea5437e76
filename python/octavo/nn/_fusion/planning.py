"""Plans how to compute a node: by the largest fused block that gives it, or else the plain way."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo._layers import fused
from octavo.nn._fusion import patterns, rotations
from octavo.nn._fusion.execution import Action, Execution, Layers, Plan, Sum
from octavo.nn._fusion.nodes import Call, Node, Normalization, Product, reached, within
from octavo.nn._fusion.traces import Step, Trace


def _share_casts(first: Any, second: Any) -> bool:
    rules = {(each.recipe, each.dtype, each.input_rule) for each in (first, second)}
    return len(rules) == 1


def _sliced(node: Any) -> Product | None:
    """The layer, if the node is `output[..., start:stop]`."""
    if type(node) is not Call or node.function is not Tensor.__getitem__:
        return None
    whole, index = node.arguments
    is_last = type(index) is tuple and len(index) == 2 and index[0] is ...
    return whole if is_last and type(index[1]) is slice and type(whole) is Product else None


class Planner:
    def __init__(self, trace: Trace, held: Collection[Node]) -> None:
        """`held` are the nodes that the program can still ask for."""
        self._nodes, self._computed = trace.nodes, set(trace.computed)
        self._kept, self._skipped = set(trace.kept), set(trace.skipped)
        self._trace, self.held = trace, held
        self._plan = Plan([], [])

    def step(self, wanted: Sequence[Node]) -> Step:
        for node in wanted:
            self.compute(node)
        computed, kept, skipped = map(frozenset, (self._computed, self._kept, self._skipped))
        return Step(replace(self._trace, computed=computed, kept=kept, skipped=skipped), self._plan)

    def is_open(self, node: Any, kind: type = Node) -> bool:
        return isinstance(node, kind) and node not in self._computed

    def is_whole(self, node: Node) -> bool:
        """Whether nothing between the node and its leaves is computed, and so open to changes."""
        return all(self.is_open(each) for each in within(node) if not each.is_leaf)

    def emit(self, results: Sequence[Node], method: Callable[..., Any], *arguments: Any) -> None:
        self._computed.update(results)
        within_block = reached((x for each in results for x in each.operands), self.is_open)
        self._skipped.update(filter(self.is_open, within_block))
        self._kept.update(results)
        unread = self._kept.difference(*(each.operands for each in self._needed()))
        self._kept -= unread
        held = [(each.index, each in self._skipped) for each in results if each in self.held]
        indices, released = ([each.index for each in nodes] for nodes in (results, unread))
        self._plan.actions.append(Action(method, arguments, indices, held, released))

    def note(self, layers: Sequence[Node], *fusions: Any) -> None:
        self._plan.fusions.extend((layer, [each for each in fusions if each]) for layer in layers)

    def compute(self, node: Any) -> Any:
        if not self.is_open(node):
            return node
        if type(node) is Product:
            self._product(node)
        elif type(node) is Normalization:
            if not rotations.normalize_heads(self, node):
                self._normalization(node)
        elif not any(each(node) for each in (self._sum, self._rotation, self._gate, self._split)):
            for operand in node.operands:
                self.compute(operand)
            self.emit([node], Execution.call, node)
        return node

    def _needed(self) -> list[Any]:
        """The open nodes that the held ones are computed from."""
        found = {node for node in self.held if self.is_open(node)}
        for node in reversed(self._nodes):
            if node in found:
                found.update(filter(self.is_open, node.operands))
        return [node for node in self._nodes if node in found]

    def _is_open_fp8(self, node: Any) -> bool:
        return self.is_open(node, Product) and node.recipe is not None

    def _normalization(self, node: Node, residual: Sum | None = None) -> None:
        self.compute(node.source)
        self.emit([residual.result if residual else node], Execution.normalize, node, residual)

    # Linear layers.

    def _input_of(self, source: Any) -> tuple[Node, Node | None]:
        """A block's input, and its norm."""
        # A fused block rounds only to FP8, so a cast of the norm's result has no part in it.
        is_cast = self.is_open(source, Call) and source.function is Tensor.to
        inner = source.source if is_cast else source
        if self.is_open(inner, Normalization):
            return self.compute(inner.source), inner
        return self.compute(source), None

    def _mlp_before(self, down: Any) -> tuple[patterns.Gate, list[Any]] | None:
        hidden = down.source
        gate = hidden.expression and patterns.gate(hidden.expression)
        if not (gate and self.is_whole(hidden) and fused.can_fuse_gate(hidden.shape[-1])):
            return None
        layers = [hidden.leaves[leaf] for leaf in gate.leaves]
        if not all(map(self._is_open_fp8, (*layers, down))):
            return None
        fits = all(each.source is layers[0].source and _share_casts(each, down) for each in layers)
        return (gate, layers) if fits else None

    def _siblings(self, node: Any) -> list[Any]:
        products = [each for each in self._needed() if self._is_open_fp8(each)]
        in_mlps = {layer for each in products for layer in (self._mlp_before(each) or (0, ()))[1]}
        others = [
            each
            for each in products
            if each is not node and each not in in_mlps
            if each.source is node.source and _share_casts(each, node)
        ]
        # In the program's order, so that the gradients add up alike whichever is asked for first.
        return sorted([node, *others[: fused.MAX_LAYERS - 1]], key=lambda each: each.index)

    def _product(self, node: Any, residual: Sum | None = None) -> None:
        if node.recipe is None:
            self.compute(node.source)
            self.emit([node], Execution.linear, node)
            return
        gate, first = self._mlp_before(node) or (None, [])
        layers = [*first, node] if gate or residual else self._siblings(node)
        x, norm = self._input_of(layers[0].source)
        results = [residual.result] if residual else [node] if gate else layers
        self.emit(results, Execution.layers, Layers(layers, x, norm, gate, residual))
        fusion = gate.activation if gate else len(layers) > 1 and "shared input"
        self.note(layers, norm and "norm", fusion, residual and "residual")

    # Recorded arithmetic.

    def _rotation(self, node: Node) -> bool:
        return rotations.rotate(self, node)

    def _sum(self, node: Node) -> bool:
        found = patterns.sums(node.expression) if node.expression else ()
        if not found or not self.is_whole(node):
            return False
        terms = [(node.leaves[x], node.leaves[y], factor) for x, y, factor in found]
        # The later branch first, since it may read the other.
        terms.sort(key=lambda each: -each[1].index)
        for other, branch, multiplier in terms:
            dtype = torch.promote_types(other.dtype, branch.dtype)
            if other.shape != node.shape or node.dtype != dtype:
                return False
            is_norm = self.is_open(branch, Normalization)
            # The other term first, since it may be computed from the branch.
            if (
                (is_norm or self._is_open_fp8(branch))
                and self.compute(other)
                and self.is_open(branch)
            ):
                residual = Sum(other, multiplier, node)
                (self._normalization if is_norm else self._product)(branch, residual)
                return True
        other, branch, multiplier = terms[0]
        if multiplier == 1:
            self.emit(
                [node], Execution.add, self.compute(branch), Sum(self.compute(other), 1, node)
            )
        return multiplier == 1

    def _gate(self, node: Node) -> bool:
        """Between products that don't all run in FP8."""
        gate = node.expression and patterns.gate(node.expression)
        if not gate or not self.is_whole(node) or not fused.can_fuse_gate(node.shape[-1]):
            return False
        sources = [node.leaves[leaf] for leaf in gate.leaves]
        is_one_pass = gate.form == "plain" and node.source is sources[0] and len(node.operands) == 1
        if is_one_pass or any(source.dtype != node.dtype for source in sources):
            return False
        self.emit([node], Execution.activate, [*map(self.compute, sources)], gate)
        self.note([each for each in sources if type(each) is Product], gate.activation)
        return True

    def _split(self, node: Node) -> bool:
        """Slices that tile a joined layer's output. Alone, each would have a gradient of it all."""
        whole = _sliced(node)
        if whole is None:
            return False
        width = whole.shape[-1]
        spans = {x: x.arguments[1][1].indices(width) for x in self._needed() if _sliced(x) is whole}
        parts = sorted(spans, key=spans.__getitem__)
        ends = [0, *itertools.accumulate(part.shape[-1] for part in parts)]
        tiles = [(start, stop, 1) for start, stop in itertools.pairwise(ends)]
        if (
            len(parts) < 2
            or node not in spans
            or ends[-1] != width
            or sorted(spans.values()) != tiles
        ):
            return False
        self.emit(parts, Execution.split, self.compute(whole), parts)
        return True
