"""Rewrites the products of an ATen graph: a joint one of both passes, or one for inference."""

from torch import fx

from octavo._core import graph as ir
from octavo.graph._fp8_paths import cast_scales, find_fp8_paths
from octavo.graph._lowering import lower
from octavo.graph._products import is_product, operands_of, row_of
from octavo.graph._region import Region, device_of
from octavo.graph._report import Row
from octavo.graph._saving import guide_partitioner


def rewrite_products(graph: fx.Graph) -> list[Row]:
    """Works in place. A graph without FP8 stays exactly as it is."""
    products = list(filter(is_product, graph.nodes))
    paths = find_fp8_paths(graph)
    cast_scales(graph, paths)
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
            lower(graph, region, result.graph)
            guide_partitioner(graph)
            graph.lint()
    return [rows[product] for product in products]
