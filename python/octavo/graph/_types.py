"""PyTorch's dtypes and symbolic sizes as the IR's, and back. Nothing here adds a guard."""

import math
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import CeilToInt, FloorDiv, IntTrueDiv, Max

from octavo._core import graph as ir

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


def formula_of(size: Size) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _sources(graph: fx.Graph) -> dict[sympy.Expr, Source]:
    """The first input wins, so that no size of the forward pass is read off a gradient."""
    sources: dict[sympy.Expr, Source] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            sources.setdefault(formula_of(value), (None, node))
        elif isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            readers = {aten.sym_size.int: value.shape, aten.sym_stride.int: value.stride()}
            for reader, sizes in readers.items():
                for axis, size in enumerate(sizes):
                    sources.setdefault(formula_of(size), (reader, node, axis))
    return {
        formula: source
        for formula, source in sources.items()
        if formula.is_Symbol and not free_unbacked_symbols(formula)
    }


def _as_ceiling(formula: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """The dividend and the divisor, for each way in which people round a quotient up."""
    if isinstance(formula, FloorDiv):
        dividend, divisor = formula.args
        return dividend - divisor + 1, divisor
    if isinstance(-formula, FloorDiv):
        dividend, divisor = (-formula).args
        return -dividend, divisor
    if isinstance(formula, CeilToInt) and isinstance(formula.args[0], IntTrueDiv):
        dividend, divisor = formula.args[0].args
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
        shape = [formula_of(size) for size in value.shape]
        # PyTorch keeps the strides of an empty tensor positive, where they mean nothing.
        strides = [
            formula_of(stride).replace(
                lambda part: isinstance(part, Max) and part.args[0] == 1,
                lambda part: Max(*part.args[1:]),
            )
            if isinstance(stride, torch.SymInt)
            else formula_of(stride)
            for stride in value.stride()
        ]
        if not all(map(self.is_known, shape + strides)):
            return None
        lengths = [list(map(self.length, formulas)) for formulas in (shape, strides)]
        return ir.Type(IN_CORE[value.dtype], *lengths)

    def is_known(self, formula: sympy.Expr) -> bool:
        """Whether the sizes of the inputs determine it."""
        return bool(formula.free_symbols <= self.sources.keys())

    def length(self, formula: sympy.Expr) -> ir.Length:
        if formula not in self._lengths:
            self._lengths[formula] = self._as_product(formula) or self._new_symbol(formula)
        return self._lengths[formula]

    def formula(self, length: ir.Length) -> sympy.Expr:
        formula = sympy.Integer(length.factor)
        for term in length.terms:
            product = term.factor * math.prod(self._symbols[index] for index in term.symbols)
            formula *= FloorDiv(product + term.divisor - 1, term.divisor)
        return formula

    def _new_symbol(self, formula: sympy.Expr) -> ir.Length:
        self._symbols.append(formula)
        return ir.Length.symbol(len(self._symbols) - 1)

    def _as_product(self, formula: sympy.Expr) -> ir.Length | None:
        if formula.is_Integer:
            return ir.Length(int(formula))
        if ceiling := _as_ceiling(formula):
            dividend, divisor = ceiling
            if divisor.is_Integer and divisor > 0 and not dividend.is_Add:
                return self.length(dividend).ceil_divided_by(int(divisor))
            return None
        # PyTorch multiplies sums out: batch * (tokens - 1) comes as a difference.
        factored = sympy.factor(formula) if formula.is_Add else formula
        if factored.is_Pow and factored.exp.is_Integer and factored.exp > 0:
            factors = [factored.base] * int(factored.exp)
        elif factored.is_Mul and factored.as_coeff_Mul()[0].is_Integer:
            factors = factored.args
        else:
            return None
        if any(factor.is_negative for factor in factors):
            return None
        return math.prod(map(self.length, factors), start=ir.Length(1))
