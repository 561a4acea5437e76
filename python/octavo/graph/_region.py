"""Imports the nodes around an FX graph's products into the IR. The rest stand for themselves."""

import functools

import torch
from torch import fx

from octavo._bridge.checks import FP8_DTYPES
from octavo._core import graph as ir
from octavo.graph._compiler_internals import OpOverload
from octavo.graph._expressions import PRODUCTS, Operand, express, is_view, leaves
from octavo.graph._products import KERNEL_DEVICES, consumes_fp8, is_product
from octavo.graph._types import IN_CORE, SIZE_READERS, Types


def device_of(node: fx.Node) -> torch.device | None:
    return getattr(node.meta.get("val"), "device", None)


def _name_in_reports(node: fx.Node) -> str:
    # The name of a node tells an item or an input better than its target does.
    name = str(node.target) if isinstance(node.target, OpOverload) else node.name
    dtype = getattr(node.meta.get("val"), "dtype", None)
    return name if dtype is None or dtype in IN_CORE else f"{name} in {dtype}"


def _find_expressions(
    nodes: list[fx.Node], device: torch.device, types: Types
) -> dict[fx.Node, Operand]:
    """The products, what is made of their results or of FP8, and what those are made of."""

    @functools.cache
    def expression_of(node: fx.Node) -> Operand | None:
        is_there = device_of(node) == device and device.type in KERNEL_DEVICES
        return express(node, types) if is_there else None

    found: dict[fx.Node, Operand] = {}
    for node in nodes:
        if (expression := expression_of(node)) and (
            node.target in PRODUCTS
            or any(
                leaf in found or leaf.meta["val"].dtype in FP8_DTYPES for leaf in leaves(expression)
            )
        ):
            found[node] = expression
    for node in reversed(nodes):
        for leaf in leaves(found[node]) if node in found else ():
            if expression := expression_of(leaf):
                found[leaf] = expression
    return found


class Region:
    """The origin of a node of the IR is its FX node's place in `nodes`.

    An `Outside` never reads a view, but the view's base. The views between them stay in the FX
    graph as they are, so what shared memory before still does, at the same offsets.
    """

    def __init__(self, graph: fx.Graph, device: torch.device) -> None:
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.device = device
        self.types = Types(graph)
        self.expressions = _find_expressions(self.nodes, device, self.types)
        self.graph = ir.Graph()
        self.bases_read: dict[fx.Node, list[fx.Node]] = {}  # the operands of each `Outside`
        self._values: dict[fx.Node, int] = {}
        for origin, node in enumerate(self.nodes):
            if node in self.expressions:
                self._values[node] = self._add(self.expressions[node], origin)
            elif not self._is_absorbed(node):
                self._values[node] = self._add_outside(node, origin)

    def is_view(self, node: fx.Node) -> bool:
        return node in self.expressions and is_view(node, self.expressions[node])

    def _base_of(self, node: fx.Node) -> fx.Node:
        while self.is_view(node):
            node = next(leaves(self.expressions[node]))
        return node

    def _is_absorbed(self, node: fx.Node) -> bool:
        """As an `Outside`, it would keep alive a tensor whose values it doesn't need."""
        if node.target in SIZE_READERS:
            return True
        return (
            bool(node.users)
            and not is_product(node)
            and all(
                user in self.expressions and node not in leaves(self.expressions[user])
                for user in node.users
            )
        )

    def _add(self, operand: Operand, origin: int) -> int:
        if isinstance(operand, fx.Node):
            return self._values[operand]
        operands = [self._add(inner, origin) for inner in operand.operands]
        return self.graph.add(operand.operation, operands, operand.type, origin)

    def _add_outside(self, node: fx.Node, origin: int) -> int:
        bases = [self._base_of(each) for each in node.all_input_nodes if each in self._values]
        self.bases_read[node] = bases
        return self.graph.add(
            ir.Outside(_name_in_reports(node), consumes_fp8(node)),
            [self._values[base] for base in bases],
            self.types.of(node.meta.get("val")),
            origin,
        )
