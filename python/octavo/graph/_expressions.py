"""What each ATen operator is in the IR."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from octavo._bridge.torch_internals import TO_COPY, UNSAFE_VIEW
from octavo._core import Activation
from octavo._core import graph as ir
from octavo.graph._types import Types, size_expression

aten = torch.ops.aten
_FILLS = (aten.full.default, aten.new_full.default, aten.scalar_tensor.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
_HALF_CLAMPS = (aten.clamp_min.default, aten.clamp_max.default, aten.clamp.default)
# Operators that the IR may have as one operation with their reader.
PARTS = (*_SPLITS, *_HALF_CLAMPS, aten.isinf.default)


@dataclass(frozen=True)
class Expression:
    """A tree of the IR's operations, whose leaves are FX nodes."""

    operation: "ir._Operation"
    operands: tuple["Expression | fx.Node", ...]
    type: ir.Type


Operand = Expression | fx.Node


def leaves(operand: Operand) -> Iterator[fx.Node]:
    if isinstance(operand, fx.Node):
        yield operand
    else:
        for inner in operand.operands:
            yield from leaves(inner)


def _arithmetic(kind: str) -> ir.Arithmetic:
    """No constant: Inductor keeps this module alive, and nanobind reports what is left at exit."""
    return ir.Arithmetic(ir.ArithmeticKind[kind])


class _InexpressibleError(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _InexpressibleError


def _number(argument: Any) -> float:
    """A Python number, or a tensor without dimensions that was made of one."""
    if isinstance(argument, fx.Node):
        _require(argument.target in _FILLS)
        _require(argument.meta["val"].dim() == 0)
        dtype, argument = argument.meta["val"].dtype, argument.args[-1]
        _require(dtype.is_floating_point and isinstance(argument, int | float))
        # Any other would have been rounded on its way into the tensor.
        is_exact = math.isnan(argument) or (
            (math.frexp(argument)[0] * 2 / torch.finfo(dtype).eps) % 1 == 0
            and abs(argument) <= torch.finfo(dtype).max
        )
        _require(is_exact)
    _require(isinstance(argument, int | float))
    return float(argument)


class _Reader:
    """Each public method takes an operator's arguments, and returns what `node` is."""

    def __init__(self, node: fx.Node, types: Types) -> None:
        self._node = node
        self._types = types
        self._result = self._type_of(node)

    def _type_of(self, operand: object) -> ir.Type:
        if isinstance(operand, Expression):
            return operand.type
        found = self._types.of(operand.meta.get("val")) if isinstance(operand, fx.Node) else None
        if found is None:
            raise _InexpressibleError
        return found

    def _make(
        self, operation: "ir._Operation", *operands: Operand, like: ir.Type | None = None
    ) -> Expression:
        result = like or self._result
        _require(ir.can_express(operation, list(map(self._type_of, operands)), result))
        return Expression(operation, operands, result)

    def _operand(self, argument: Any) -> Operand:
        if isinstance(argument, fx.Node):
            return argument
        scalar = ir.Type.contiguous(ir.DType.float32, [])
        return self._make(ir.Constant(_number(argument)), like=scalar)

    def _scaled(self, x: Any, factor: Any) -> Operand:
        operand = self._operand(x)
        if _number(factor) == 1:
            return operand
        given = self._type_of(operand)
        result = ir.Type.contiguous(self._result.dtype, given.shape)
        return self._make(_arithmetic("multiply"), operand, self._operand(factor), like=result)

    def _start(self, x: fx.Node, axis: int) -> ir.Length:
        """Where the result begins in `x`. Its offset tells, whatever PyTorch made of the index."""
        whole, part = x.meta["val"], self._node.meta["val"]
        offset = size_expression(part.storage_offset()) - size_expression(whole.storage_offset())
        stride = size_expression(whole.stride(axis))
        start = sympy.cancel(offset / stride) if offset != 0 else offset
        _require(start.is_integer and self._types.is_known(start))
        return self._types.length(start)

    def same(self, x: fx.Node) -> Operand:
        _require(self._type_of(x).lies_like(self._result))
        return x

    def permute(self, x: fx.Node, dims: list[int]) -> Operand:
        return self._make(ir.Transpose([axis % len(dims) for axis in dims]), x)

    def transpose(self, x: fx.Node, dim0: int = 0, dim1: int = -1) -> Operand:
        axes = list(range(len(self._result.shape)))
        if axes:
            axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
        return self.permute(x, axes)

    def reshape(self, x: fx.Node, *_: object) -> Operand:
        return self._make(ir.Reshape(), x)

    def expand(self, x: fx.Node, *_: object, implicit: bool = False) -> Operand:
        return self._make(ir.Broadcast(), x)

    def repeat(self, x: fx.Node, repeats: list[Any]) -> Operand:
        """Each axis gets a new one before it, which is stretched and then merged into it."""
        _require(all(isinstance(times, int) for times in repeats))
        given, one = self._type_of(x), ir.Length(1)
        added = [one] * (len(repeats) - len(given.shape))

        def paired(firsts: Iterable[int], seconds: list[ir.Length]) -> list[ir.Length]:
            pairs = zip(map(ir.Length, firsts), added + seconds, strict=False)
            return [length for pair in pairs for length in pair]

        strides = paired(itertools.repeat(0), given.strides)
        split = ir.Type(given.dtype, paired(itertools.repeat(1), given.shape), strides)
        stretched = ir.Type(given.dtype, paired(repeats, given.shape), strides)
        view = self._make(ir.Broadcast(), self._make(ir.Reshape(), x, like=split), like=stretched)
        copy = self._make(ir.Copy(), view, like=ir.Type.contiguous(given.dtype, stretched.shape))
        return self._make(ir.Reshape(), copy)

    def slice(
        self, x: fx.Node, dim: int = 0, start: object = None, end: object = None, step: int = 1
    ) -> Operand:
        _require(isinstance(step, int))
        axis = dim % len(self._type_of(x).shape)
        return self._make(ir.Slice(axis, self._start(x, axis), step), x)

    def select(self, x: fx.Node, dim: int, *_: object) -> Operand:
        whole = self._type_of(x)
        axis = dim % len(whole.shape)
        shape = [*whole.shape[:axis], ir.Length(1), *whole.shape[axis + 1 :]]
        narrow = ir.Type(whole.dtype, shape, whole.strides)
        part = self._make(ir.Slice(axis, self._start(x, axis), 1), x, like=narrow)
        return self._make(ir.Reshape(), part)

    def getitem(self, parts: fx.Node, _: int) -> Operand:
        _require(parts.target in _SPLITS)
        given: Any = parts.args
        if parts.target is aten.unbind.int:
            return self.select(given[0], given[1] if len(given) > 1 else 0)
        return self.slice(given[0], given[2] if len(given) > 2 else 0)

    def convert(self, x: fx.Node, *_: object, **__: object) -> Operand:
        _require(x.meta["val"].device == self._node.meta["val"].device)
        is_copy = self._type_of(x).dtype == self._result.dtype
        return self._make(ir.Copy() if is_copy else ir.Cast(), x)

    def add(self, x: fx.Node, other: Any, alpha: Any = 1) -> Operand:
        return self._make(_arithmetic("add"), self._operand(x), self._scaled(other, alpha))

    def multiply(self, x: fx.Node, other: Any) -> Operand:
        # `1 / x` is traced as its reciprocal times 1.
        is_one = not isinstance(other, fx.Node) and other == 1
        if is_one and x.target is aten.reciprocal.default and len(x.users) == 1:
            return self.same(x)
        return self._make(_arithmetic("multiply"), self._operand(x), self._operand(other))

    def negate(self, x: fx.Node) -> Operand:
        return self.multiply(x, -1)

    def divide(self, x: fx.Node, other: Any) -> Operand:
        return self._make(_arithmetic("divide"), self._operand(x), self._operand(other))

    def reciprocal(self, x: fx.Node) -> Operand:
        return self._make(_arithmetic("divide"), self._operand(1), x)

    def clamp(self, x: fx.Node, min: Any = None, max: Any = None) -> Operand:
        low = -math.inf if min is None else _number(min)
        high = math.inf if max is None else _number(max)
        _require(low <= high)
        inner = express(x, self._types) if x.target in _HALF_CLAMPS else None
        if isinstance(inner, Expression) and isinstance(first := inner.operation, ir.Clamp):
            if first.high == math.inf and low == -math.inf and first.low <= high:
                return self._make(ir.Clamp(first.low, high), *inner.operands)
            if first.low == -math.inf and high == math.inf and low <= first.high:
                return self._make(ir.Clamp(low, first.high), *inner.operands)
        return self._make(ir.Clamp(low, high), x)

    def clamp_max(self, x: fx.Node, max: Any) -> Operand:
        return self.clamp(x, None, max)

    def hardtanh(self, x: fx.Node, min_val: float = -1, max_val: float = 1) -> Operand:
        return self.clamp(x, min_val, max_val)

    def masked_fill(self, x: fx.Node, mask: fx.Node, value: Any) -> Operand:
        _require(mask.target is aten.isinf.default and math.isnan(_number(value)))
        source: Any = mask.args[0]
        return self._make(ir.MarkInfinities(), x, source)

    def where(self, mask: fx.Node, value: fx.Node, x: fx.Node) -> Operand:
        return self.masked_fill(x, mask, value)

    def relu(self, x: fx.Node) -> Operand:
        return self._make(ir.Activate(Activation.relu), x)

    def gelu(self, x: fx.Node, approximate: str = "none") -> Operand:
        kind = Activation.gelu_tanh if approximate == "tanh" else Activation.gelu
        return self._make(ir.Activate(kind), x)

    def silu(self, x: fx.Node) -> Operand:
        return self._make(ir.Activate(Activation.silu), x)

    def abs(self, x: fx.Node) -> Operand:
        return self._make(ir.Abs(), x)

    def max(self, x: fx.Node, *_: object) -> Operand:
        """Whatever the axes, one element is the largest of all."""
        if not self._result.shape:
            return self._make(ir.Max(), x)
        scalar = ir.Type.contiguous(self._result.dtype, [])
        return self._make(ir.Reshape(), self._make(ir.Max(), x, like=scalar))

    def product(self, a: fx.Node, b: fx.Node) -> Operand:
        return self._make(ir.Product(), a, b)

    def add_product(
        self, addend: fx.Node, a: fx.Node, b: fx.Node, beta: Any = 1, alpha: Any = 1
    ) -> Operand:
        # On an operand, alpha joins its scale and leaves the epilogue free for the addend.
        product = self._make(ir.Product(), self._scaled(a, alpha), b)
        if _number(beta) == 0:  # not even a NaN of the addend counts
            return product
        return self._make(_arithmetic("add"), product, self._scaled(addend, beta))


_VIEWS: dict[Any, Callable[..., Operand]] = {
    aten.alias.default: _Reader.same,
    aten.detach.default: _Reader.same,
    aten.permute.default: _Reader.permute,
    aten.t.default: _Reader.transpose,
    aten.transpose.int: _Reader.transpose,
    aten.view.default: _Reader.reshape,
    UNSAFE_VIEW.default: _Reader.reshape,
    aten.squeeze.default: _Reader.reshape,
    aten.squeeze.dim: _Reader.reshape,
    aten.squeeze.dims: _Reader.reshape,
    aten.unsqueeze.default: _Reader.reshape,
    aten.expand.default: _Reader.expand,
    aten.slice.Tensor: _Reader.slice,
    aten.select.int: _Reader.select,
    operator.getitem: _Reader.getitem,
}
PRODUCTS: dict[Any, Callable[..., Operand]] = {
    aten.mm.default: _Reader.product,
    aten.bmm.default: _Reader.product,
    aten.addmm.default: _Reader.add_product,
    aten.baddbmm.default: _Reader.add_product,
}
_READERS: dict[Any, Callable[..., Operand]] = {
    **_VIEWS,
    **PRODUCTS,
    aten.clone.default: _Reader.convert,
    TO_COPY.default: _Reader.convert,
    torch.ops.prims.convert_element_type.default: _Reader.convert,
    aten.repeat.default: _Reader.repeat,
    aten.neg.default: _Reader.negate,
    aten.add.Tensor: _Reader.add,
    aten.add.Scalar: _Reader.add,
    aten.mul.Tensor: _Reader.multiply,
    aten.mul.Scalar: _Reader.multiply,
    aten.div.Tensor: _Reader.divide,
    aten.div.Scalar: _Reader.divide,
    aten.reciprocal.default: _Reader.reciprocal,
    aten.clamp.default: _Reader.clamp,
    aten.clamp.Tensor: _Reader.clamp,
    aten.clamp_min.default: _Reader.clamp,
    aten.maximum.default: _Reader.clamp,
    aten.clamp_max.default: _Reader.clamp_max,
    aten.minimum.default: _Reader.clamp_max,
    aten.hardtanh.default: _Reader.hardtanh,
    aten.masked_fill.Scalar: _Reader.masked_fill,
    aten.where.self: _Reader.where,
    aten.relu.default: _Reader.relu,
    aten.gelu.default: _Reader.gelu,
    aten.silu.default: _Reader.silu,
    aten.abs.default: _Reader.abs,
    aten.max.default: _Reader.max,
    aten.amax.default: _Reader.max,
}


def is_view(node: fx.Node, expression: Operand) -> bool:
    """Whether `node` only passes on the memory of its expression's one leaf."""
    return node.target in _VIEWS or isinstance(expression, fx.Node)


def express(node: fx.Node, types: Types) -> Operand | None:
    if node.op != "call_function" or node.target not in _READERS:
        return None
    try:
        return _READERS[node.target](_Reader(node, types), *node.args, **node.kwargs)
    except _InexpressibleError:
        return None
