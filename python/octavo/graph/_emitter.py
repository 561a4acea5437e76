"""Writes the IR's operations as FX nodes, with the values that PyTorch's compiler expects."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from octavo._bridge.checks import FP8_DTYPES
from octavo._core import Activation
from octavo._core import graph as ir
from octavo._ops.dense_product import Arguments
from octavo.graph import _compiler_internals as compiler
from octavo.graph._types import IN_TORCH, Types

aten, prims = torch.ops.aten, torch.ops.prims
_ARITHMETIC = {"add": aten.add.Tensor, "multiply": aten.mul.Tensor, "divide": aten.div.Tensor}
# What describes a node's own result. The rest of `meta` says where it belongs, and is inherited.
_OWN_META = ("val", "tensor_meta", "eager_input_vals", "unbacked_bindings", "original_aten")


def inherit_meta(node: fx.Node, origin: fx.Node) -> None:
    """The source line, the pass that it belongs to, and the tags of gradient checkpointing."""
    node.meta.update({key: value for key, value in origin.meta.items() if key not in _OWN_META})


def find_value(node: fx.Node, fake_mode: Any) -> None:
    """Sets `meta["val"]` by running the node on its operands' fake values."""
    arguments, keywords = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    target: Any = node.target
    with fake_mode, compiler.enable_python_dispatcher(), torch.no_grad():
        value = node.meta["val"] = target(*arguments, **keywords)
    if isinstance(value, torch.Tensor):
        node.meta["tensor_meta"] = compiler.tensor_metadata(value)
    if getattr(target, "namespace", None) == "octavo":
        # Without this entry, Inductor is free to lay the operands out in its own way.
        node.meta["eager_input_vals"] = arguments, keywords


def fake_mode_of(graph: fx.Graph) -> Any:
    return compiler.detect_fake_mode([node.meta.get("val") for node in graph.nodes])


class _SizeTracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, graph: fx.Graph, call: Callable[..., fx.Node]) -> None:
        super().__init__(graph)
        self._call = call

    def create_node(self, kind: str, target: Any, args: Any, *_: Any, **__: Any) -> fx.Node:
        return self._call(target, *args)


class Emitter:
    def __init__(self, graph: fx.Graph, types: Types, device: torch.device) -> None:
        self.fake_mode = fake_mode_of(graph)
        self.made: list[fx.Node] = []
        self.origin: fx.Node | None = None
        """The node that the next ones are made for. They stand before it if their operands do."""
        self._graph = graph
        self._types = types
        self._device = device
        self._start = next(node for node in graph.nodes if node.op != "placeholder").prev
        self._sizes: dict[sympy.Expr, Any] = {}
        self._outputs: dict[fx.Node, fx.Node] = {}  # of each product, by its result

    def call(self, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        earlier = [self._start if self.origin is None else self.origin.prev]
        fx.map_arg((arguments, keywords), earlier.append)
        with self._graph.inserting_after(max(self._start, *earlier)):
            node = self._graph.call_function(target, arguments, keywords)
        if self.origin is not None:
            inherit_meta(node, self.origin)
        if isinstance(target, compiler.OpOverload):
            node.meta["original_aten"] = target
        find_value(node, self.fake_mode)
        self.made.append(node)
        return node

    def size(self, expression: sympy.Expr) -> int | fx.Node:
        """Computed from the graph's inputs alone, so it belongs to neither pass."""
        if expression.is_Integer:
            return int(expression)
        if expression not in self._sizes:
            origin, self.origin = self.origin, None
            tracer = _SizeTracer(self._graph, self.call)
            symbols = {
                symbol: fx.Proxy(self._read(symbol), tracer)
                for symbol in sorted(expression.free_symbols, key=str)
            }
            self._sizes[expression] = compiler.evaluate(expression, symbols).node
            self.origin = origin
        size: fx.Node = self._sizes[expression]
        return size

    def _read(self, symbol: sympy.Expr) -> fx.Node:
        if symbol not in self._sizes:
            reader, *arguments = self._types.sources[symbol]
            self._sizes[symbol] = self.call(reader, *arguments) if reader else arguments[0]
        node: fx.Node = self._sizes[symbol]
        return node

    def _lengths(self, lengths: list[ir.Length]) -> list[int | fx.Node]:
        return [self.size(self._types.expression(length)) for length in lengths]

    def copy(self, x: fx.Node, layout: ir.Type) -> fx.Node:
        if layout.lies_like(ir.Type.contiguous(layout.dtype, layout.shape)):
            return self.call(aten.clone.default, x, memory_format=torch.contiguous_format)
        sizes = self._lengths(layout.shape), self._lengths(layout.strides)
        options = {"dtype": IN_TORCH[layout.dtype], "device": self._device}
        memory = self.call(aten.empty_strided.default, *sizes, **options)
        return self.call(aten.copy.default, memory, x)

    def _laid_out(self, x: fx.Node, layout: ir.Type) -> fx.Node:
        """The IR's strides are a promise to later views. PyTorch may have chosen others."""
        found = self._types.of(x.meta["val"])
        return x if found and found.lies_like(layout) else self.copy(x, layout)

    def _on_device(self, x: fx.Node) -> fx.Node:
        """PyTorch lets a scalar on the CPU scale a tensor on a GPU. The kernel can't read it."""
        is_there = x.meta["val"].device == self._device
        return x if is_there else self.call(prims.device_put.default, x, self._device)

    def _cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_same = x.meta["val"].dtype == dtype
        return x if is_same else self.call(prims.convert_element_type.default, x, dtype)

    def emit(self, node: ir.Node, operands: list[fx.Node], finds_amax: bool) -> fx.Node:
        """For an amax, the operand is the result of its product."""
        result = node.type
        assert result is not None
        operands = list(map(self._on_device, operands))
        if node.is_view:
            return self._view(node.operation, operands[0], result)
        if isinstance(node.operation, ir.ScaledProduct):
            outputs = self._scaled_product(node.operation, operands, result, finds_amax)
            made = self._laid_out(self.call(operator.getitem, outputs, 0), result)
            self._outputs[made] = outputs
            return made
        return self._laid_out(self._compute(node.operation, operands, result), result)

    def _view(self, operation: object, x: fx.Node, result: ir.Type) -> fx.Node:
        if isinstance(operation, ir.Transpose):
            return self.call(aten.permute.default, x, operation.axes)
        if isinstance(operation, ir.Slice):
            axis, step = operation.axis, operation.step
            start, length = map(self._types.expression, (operation.start, result.shape[axis]))
            end = self.size(start + length * step - (step - 1 if length != 0 else 0))
            return self.call(aten.slice.Tensor, x, axis, self.size(start), end, step)
        target = aten.view.default if isinstance(operation, ir.Reshape) else aten.expand.default
        return self.call(target, x, self._lengths(result.shape))

    def _compute(self, operation: object, operands: list[fx.Node], result: ir.Type) -> fx.Node:
        dtype, call = IN_TORCH[result.dtype], self.call
        match operation:
            case ir.Constant():
                return call(
                    aten.full.default, [], operation.value, dtype=dtype, device=self._device
                )
            case ir.Copy():
                if dtype in FP8_DTYPES and len(result.shape) >= 2 and result.has_aligned_rows():
                    return call(torch.ops.octavo.align_rows.default, *operands)
                return self.copy(operands[0], result)
            case ir.Cast():
                return self._cast(operands[0], dtype)
            case ir.Arithmetic():
                if any(operand.meta["val"].dtype != dtype for operand in operands):
                    operands = [self._cast(operand, torch.float32) for operand in operands]
                return self._cast(call(_ARITHMETIC[operation.kind.name], *operands), dtype)
            case ir.Clamp():
                return call(aten.clamp.default, *operands, operation.low, operation.high)
            case ir.MarkInfinities():
                mask = call(aten.isinf.default, operands[1])
                return call(aten.masked_fill.Scalar, operands[0], mask, math.nan)
            case ir.Activate(kind=Activation.gelu_tanh):
                return call(aten.gelu.default, *operands, approximate="tanh")
            case ir.Activate():
                return call(getattr(aten, operation.kind.name).default, *operands)
            case ir.Abs():
                return call(aten.abs.default, *operands)
            case ir.Max():
                return call(aten.max.default, *operands)
            case ir.Product():
                target = aten.mm.default if len(result.shape) == 2 else aten.bmm.default
                return self._cast(call(target, *operands), dtype)
            case ir.ProductAmax():
                return call(operator.getitem, self._outputs[operands[0]], 1)
        raise AssertionError(f"the pipeline left a {type(operation).__name__}")

    def _scaled_product(
        self, product: ir.ScaledProduct, operands: list[fx.Node], result: ir.Type, finds_amax: bool
    ) -> fx.Node:
        nodes: list[Any] = operands  # in the tensors' places
        a, a_scale, b, b_scale, *others = nodes
        bias, residual, out_scale = (
            others.pop(0) if is_there else None
            for is_there in (product.has_bias, product.has_residual, product.has_out_scale)
        )
        arguments = Arguments(
            a=a,
            b=b,
            out_dtype=IN_TORCH[result.dtype],
            a_scale=a_scale,
            a_granularity=product.a_granularity.name,
            b_scale=b_scale,
            b_granularity=product.b_granularity.name,
            bias=bias,
            residual=residual,
            activation=product.activation.name if product.activation else None,
            out_scale=out_scale,
            finds_amax=finds_amax,
            saturates_infinities=product.saturates_infinities,
        )
        return self.call(torch.ops.octavo.matmul.default, *arguments)
