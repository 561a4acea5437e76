"""Rewrites the products of an ATen graph: a joint one of both passes, or one for inference."""

from torch import fx

from octavo._core import graph as ir
from octavo.graph._lowering import lower
from octavo.graph._products import is_product, row_of
from octavo.graph._region import Region, device_of
from octavo.graph._report import Row
from octavo.graph._saving import guide_partitioner


def rewrite_products(graph: fx.Graph) -> list[Row]:
    """Works in place. A graph in which nothing can be rewritten stays exactly as it is."""
    products = list(filter(is_product, graph.nodes))
    rows: dict[fx.Node, Row] = {}
    for device in dict.fromkeys(filter(None, map(device_of, products))):
        region = Region(graph, device)
        result = ir.rewrite(region.graph)
        for outcome in result.products:
            product = region.nodes[outcome.origin]
            rows[product] = row_of(product, outcome, product in region.expressions)
        if any(outcome.rewritten for outcome in result.products):
            lower(graph, region, result.graph)
            guide_partitioner(graph)
            graph.lint()
    return [rows[product] for product in products]
