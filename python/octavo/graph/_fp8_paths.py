"""The nodes between FP8 codes and the next product, whether or not the IR can hold them."""

import torch
from torch import Tensor, fx

from octavo._checks import FLOAT_DTYPES, FP8_DTYPES
from octavo.graph._emitter import fake_mode_of, find_value, inherit_meta
from octavo.graph._products import consumes_fp8
from octavo.graph._types import IN_CORE, SIZE_READERS

aten, prims = torch.ops.aten, torch.ops.prims
# A product of these is left alone, but not in silence. The format e8m0 holds only scales.
_FORMATS = (*FP8_DTYPES, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def find_fp8_paths(graph: fx.Graph) -> dict[fx.Node, set[torch.dtype]]:
    """For each such node, the formats that reach it."""
    formats: dict[fx.Node, set[torch.dtype]] = {}
    for node in graph.nodes:
        reaching = [formats[each] for each in node.all_input_nodes if each in formats]
        if (dtype := getattr(node.meta.get("val"), "dtype", None)) in _FORMATS:
            formats[node] = {dtype}
        elif reaching and not consumes_fp8(node) and node.target not in SIZE_READERS:
            formats[node] = set().union(*reaching)
    return formats


def cast_scales(graph: fx.Graph, paths: dict[fx.Node, set[torch.dtype]]) -> None:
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
