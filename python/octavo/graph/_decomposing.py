"""Applies those of Inductor's decompositions that had to wait for the rewriter."""

from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from octavo.graph._emitter import fake_mode_of, inherit_meta

aten = torch.ops.aten
# Inductor would take these apart into pieces that the rewriter doesn't read.
HELD_BACK = frozenset(
    getattr(packet, overload)
    for packet in (
        *(aten.mm, aten.bmm, aten.addmm, aten.mv, aten.addmv, aten.dot),
        *(aten.clamp, aten.hardtanh, aten.masked_fill, aten.gelu, aten.silu),
    )
    for overload in packet.overloads()
)


class EarlyDecompositions(dict[Any, Any]):
    """All the others. Newer PyTorch pickles the table for its cache, which its keys don't allow."""

    def __init__(self) -> None:
        super().__init__(item for item in select_decomp_table().items() if item[0] not in HELD_BACK)

    def __reduce__(self) -> tuple[Any, ...]:
        return EarlyDecompositions, ()


def _pieces(node: fx.Node, table: dict[Any, Any], fake_mode: Any) -> fx.Graph:
    """A graph whose inputs are those of `node`."""
    inputs = node.all_input_nodes
    target: Any = node.target

    def run(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        arguments, keywords = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return target(*arguments, **keywords)

    with fake_mode, enable_python_dispatcher(), torch.no_grad():
        graph: fx.Graph = make_fx(run, table)(*(each.meta["val"] for each in inputs)).graph
    graph.eliminate_dead_code()
    return graph


def decompose_held_back(graph: fx.Graph) -> None:
    table, fake_mode = select_decomp_table(), fake_mode_of(graph)
    for node in [node for node in graph.nodes if node.target in HELD_BACK and node.target in table]:
        pieces = _pieces(node, table, fake_mode)
        if any(piece.target is node.target for piece in pieces.nodes):  # the rule declined
            continue
        copies = dict(zip(pieces.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
        inputs = set(copies)
        with graph.inserting_before(node):
            result: Any = graph.graph_copy(pieces, copies)
        for piece in copies.keys() - inputs:
            inherit_meta(copies[piece], node)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
