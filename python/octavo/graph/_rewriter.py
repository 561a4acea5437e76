"""Rewrites the products of an ATen graph: a joint one of both passes, or one for inference."""

import torch
from torch import Tensor, fx

from octavo._bridge.checks import FLOAT_DTYPES, FP8_DTYPES
from octavo._core import graph as ir
from octavo.graph._emitter import fake_mode_of, find_value, inherit_meta
from octavo.graph._lowering import Lowering
from octavo.graph._products import consumes_fp8, is_product, operands_of, row_of
from octavo.graph._region import Region, device_of
from octavo.graph._report import Row
from octavo.graph._saving import guide_partitioner
from octavo.graph._types import IN_CORE, SIZE_READERS

aten, prims = torch.ops.aten, torch.ops.prims
# A product of these is left alone, and reported. The format e8m0 holds only scales.
_FORMATS = (*FP8_DTYPES, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def _find_fp8_paths(graph: fx.Graph) -> dict[fx.Node, set[torch.dtype]]:
    """The formats that reach each node between FP8 codes and the next product, in the IR or not."""
    formats: dict[fx.Node, set[torch.dtype]] = {}
    for node in graph.nodes:
        reaching = [formats[each] for each in node.all_input_nodes if each in formats]
        if (dtype := getattr(node.meta.get("val"), "dtype", None)) in _FORMATS:
            formats[node] = {dtype}
        elif reaching and not consumes_fp8(node) and node.target not in SIZE_READERS:
            formats[node] = set().union(*reaching)
    return formats


def _cast_scales(graph: fx.Graph, paths: dict[fx.Node, set[torch.dtype]]) -> None:
    """Spells out PyTorch's promotion of a scale that has no type in the IR.

    That is a number known only at run time, or a tensor of integers or in float64.
    """
    fake_mode = fake_mode_of(graph)
    for node in paths:
        if node.target not in (aten.mul.Tensor, aten.div.Tensor):
            continue
        result = node.meta["val"]
        if result.dim() == 0 or result.dtype not in FLOAT_DTYPES:
            continue
        for scale in node.all_input_nodes:
            value = scale.meta["val"]
            if isinstance(value, Tensor) and value.dtype in IN_CORE:
                continue
            with graph.inserting_before(node):
                if isinstance(value, Tensor):
                    dtype = result.dtype if value.dim() else torch.float32
                    cast = graph.call_function(prims.convert_element_type.default, (scale, dtype))
                else:
                    options = {"dtype": torch.float32, "device": result.device}
                    cast = graph.call_function(aten.scalar_tensor.default, (scale,), options)
            inherit_meta(cast, node)
            find_value(cast, fake_mode)
            node.replace_input_with(scale, cast)


def rewrite_products(graph: fx.Graph) -> list[Row]:
    """Works in place. A graph without FP8 stays exactly as it is."""
    products = list(filter(is_product, graph.nodes))
    paths = _find_fp8_paths(graph)
    _cast_scales(graph, paths)
    rows: dict[fx.Node, Row] = {}
    for device in dict.fromkeys(filter(None, map(device_of, products))):
        region = Region(graph, device)
        result = ir.rewrite(region.graph)
        outcomes = {region.nodes[outcome.origin]: outcome for outcome in result.products}
        for product in (each for each in products if each not in rows):
            if device_of(product) == device:
                formats = set().union(*(paths.get(each, ()) for each in operands_of(product)))
                rows[product] = row_of(product, outcomes.get(product), formats)
        if any(outcome.rewritten for outcome in result.products):
            Lowering(graph, region, result.graph).run()
            guide_partitioner(graph)
            graph.lint()
    return [rows[product] for product in products]
