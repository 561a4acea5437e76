"""Which FX nodes are products, and how the report names them."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from octavo._bridge.checks import FLOAT_DTYPES, FP8_DTYPES
from octavo._core import graph as ir
from octavo.graph import _compiler_internals as compiler
from octavo.graph._report import Row
from octavo.graph._types import size_expression

aten = torch.ops.aten
KERNEL_DEVICES = ("cpu", "cuda")
# Each product, and the place of its first operand.
_OPERANDS_AT = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.mv, aten.dot, aten.vdot), 0),
    **dict.fromkeys((compiler.GROUPED_MM, compiler.TRILINEAR), 0),
    **dict.fromkeys((aten.addmm, aten.baddbmm, aten.addbmm, aten.addmv), 1),
    compiler.ADDMM_ACTIVATION: 1,
}
_OTHER_KINDS = re.compile(r"^octavo::(?!align_rows|\w*quantize)|_mm$|attention|convolution")
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_LIBRARIES = Path(torch.__file__).parent, Path(__file__).parents[1]


def is_product(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _OPERANDS_AT


def is_backward(node: fx.Node) -> bool:
    """Nodes of an inference graph have no tag, nor have those of a `Function`'s backward."""
    is_joint = "partitioner_tag" in next(iter(node.graph.nodes)).meta
    return is_joint and node.meta.get("partitioner_tag") not in ("is_forward", "must_be_in_forward")


def consumes_fp8(node: fx.Node) -> bool:
    """Whether it is a product of any kind, whose result is no longer FP8 in a wider dtype."""
    target: Any = node.target
    if isinstance(target, compiler.OpOverload):
        return is_product(node) or bool(_OTHER_KINDS.search(compiler.schema_name(target)))
    return isinstance(target, compiler.HigherOrderOperator) and "attention" in target.name()


def operands_of(product: fx.Node) -> tuple[fx.Node, ...]:
    node: Any = product
    place = _OPERANDS_AT[node.target.overloadpacket]
    return tuple(node.args[place : place + 2])


def _source(node: fx.Node) -> str | None:
    """The innermost line that is the user's."""
    for file, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not any(map(Path(file).is_relative_to, _LIBRARIES)):
            return f"{file}:{line}"
    return None


def _shape(node: fx.Node) -> tuple[int | str, ...]:
    expressions = map(size_expression, node.meta["val"].shape)
    return tuple(int(size) if size.is_Integer else str(size) for size in expressions)


def _why_not_expressed(product: fx.Node) -> str:
    a, b = (operand.meta["val"] for operand in operands_of(product))
    if a.device.type not in KERNEL_DEVICES:
        return f"it runs on {a.device}, but Octavo has kernels only for CUDA and the CPU"
    if a.dtype in FP8_DTYPES:
        return "it multiplies bare codes; cast them to bfloat16, float16 or float32 first"
    if a.dtype not in FLOAT_DTYPES:
        return f"it multiplies in {a.dtype}; use bfloat16, float16 or float32"
    if product.target is compiler.GROUPED_MM.default:
        return "it is a grouped product; use octavo.grouped_linear"
    if b.dim() < 2:
        return "an operand is a vector; make it a matrix with unsqueeze"
    if free_unbacked_symbols((a, b)):
        return "a size of it depends on data; pad that to one that the inputs' shapes determine"
    return f"the rewriter can't express this call of {product.target}; write it with matmul"


def row_of(product: fx.Node, outcome: ir.ProductReport | None, formats: set[torch.dtype]) -> Row:
    """`outcome` is None if the IR can't express it. `formats` are its operands' FP8 dtypes."""
    rewritten = outcome is not None and outcome.rewritten
    has_fp8_operand = outcome.has_fp8_operand if outcome else bool(formats)
    reason = outcome.reason if outcome else _why_not_expressed(product)
    if not rewritten and (foreign := formats.difference(FP8_DTYPES)):
        has_fp8_operand = True
        reason = (
            f"an operand comes from {min(map(str, foreign))}, which the kernel lacks; "
            "quantize to float8_e4m3fn or float8_e5m2"
        )
    target: Any = product.target
    return Row(
        operator=target.overloadpacket.__name__,
        backward=is_backward(product),
        shapes=tuple(map(_shape, operands_of(product))),
        source=_source(product),
        has_fp8_operand=has_fp8_operand,
        rewritten=rewritten,
        reason=reason,
        fusions=tuple(outcome.fusions) if outcome else (),
    )
