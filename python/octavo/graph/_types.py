"""PyTorch's dtypes and symbolic sizes as the IR's, and back. Nothing here adds a guard."""

import math
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from octavo._core import graph as ir
from octavo.graph._compiler_internals import CeilToInt, FloorDiv, IntTrueDiv, Max

aten = torch.ops.aten
IN_CORE = {
    torch.float32: ir.DType.float32,
    torch.float16: ir.DType.float16,
    torch.bfloat16: ir.DType.bfloat16,
    torch.float8_e4m3fn: ir.DType.e4m3,
    torch.float8_e5m2: ir.DType.e5m2,
}
IN_TORCH = {ours: theirs for theirs, ours in IN_CORE.items()}
SIZE_READERS = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)

Size = int | torch.SymInt
# How to read a size off an input: the operator, if any, and its arguments.
Source = tuple[Any, ...]


def size_expression(size: Size) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _sources(graph: fx.Graph) -> dict[sympy.Expr, Source]:
    """The first input wins, so that no size of the forward pass is read off a gradient."""
    sources: dict[sympy.Expr, Source] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            sources.setdefault(size_expression(value), (None, node))
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            readers = {aten.sym_size.int: value.shape, aten.sym_stride.int: value.stride()}
            for reader, sizes in readers.items():
                for axis, size in enumerate(sizes):
                    sources.setdefault(size_expression(size), (reader, node, axis))
    return {
        expression: source
        for expression, source in sources.items()
        if expression.is_Symbol and not free_unbacked_symbols(expression)
    }


def _as_ceiling(expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """The dividend and the divisor, for each way in which people round a quotient up."""
    if isinstance(expression, FloorDiv):
        dividend, divisor = expression.args
        return dividend - divisor + 1, divisor
    if isinstance(-expression, FloorDiv):
        dividend, divisor = (-expression).args
        return -dividend, divisor
    if isinstance(expression, CeilToInt) and isinstance(expression.args[0], IntTrueDiv):
        dividend, divisor = expression.args[0].args
        return dividend, divisor
    return None


class Types:
    """The symbols of one graph. A size that is no product of others gets a symbol of its own."""

    def __init__(self, graph: fx.Graph) -> None:
        self.sources = _sources(graph)
        self._symbols: list[sympy.Expr] = []
        self._lengths: dict[sympy.Expr, ir.Length] = {}

    def of(self, value: object) -> ir.Type | None:
        """None for what the IR can't describe, such as a size that depends on data."""
        if not isinstance(value, Tensor) or value.dtype not in IN_CORE:
            return None
        if value.layout != torch.strided or value.is_nested:
            return None
        shape = [size_expression(size) for size in value.shape]
        # PyTorch keeps the strides of an empty tensor positive, where they mean nothing.
        strides = [
            size_expression(stride).replace(
                lambda part: isinstance(part, Max) and part.args[0] == 1,
                lambda part: Max(*part.args[1:]),
            )
            if isinstance(stride, torch.SymInt)
            else size_expression(stride)
            for stride in value.stride()
        ]
        if not all(map(self.is_known, shape + strides)):
            return None
        lengths = [list(map(self.length, expressions)) for expressions in (shape, strides)]
        return ir.Type(IN_CORE[value.dtype], *lengths)

    def is_known(self, expression: sympy.Expr) -> bool:
        """Whether the sizes of the inputs determine it."""
        return bool(expression.free_symbols <= self.sources.keys())

    def length(self, expression: sympy.Expr) -> ir.Length:
        if expression not in self._lengths:
            self._lengths[expression] = self._as_product(expression) or self._new_symbol(expression)
        return self._lengths[expression]

    def expression(self, length: ir.Length) -> sympy.Expr:
        expression = sympy.Integer(length.factor)
        for term in length.terms:
            product = term.factor * math.prod(self._symbols[index] for index in term.symbols)
            expression *= FloorDiv(product + term.divisor - 1, term.divisor)
        return expression

    def _new_symbol(self, expression: sympy.Expr) -> ir.Length:
        self._symbols.append(expression)
        return ir.Length.symbol(len(self._symbols) - 1)

    def _as_product(self, expression: sympy.Expr) -> ir.Length | None:
        if expression.is_Integer:
            return ir.Length(int(expression))
        if ceiling := _as_ceiling(expression):
            dividend, divisor = ceiling
            if divisor.is_Integer and divisor > 0 and not dividend.is_Add:
                return self.length(dividend).ceil_divided_by(int(divisor))
            return None
        # PyTorch multiplies sums out: batch * (tokens - 1) comes as a difference.
        factored = sympy.factor(expression) if expression.is_Add else expression
        if factored.is_Pow and factored.exp.is_Integer and factored.exp > 0:
            factors = [factored.base] * int(factored.exp)
        elif factored.is_Mul and factored.as_coeff_Mul()[0].is_Integer:
            factors = factored.args
        else:
            return None
        if any(factor.is_negative for factor in factors):
            return None
        return math.prod(map(self.length, factors), start=ir.Length(1))
