"""Tells PyTorch's partitioner what it can't know about saving a rewritten graph's values."""

import operator
from collections.abc import Iterator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from octavo._bridge.operator import operator as define_operator
from octavo.graph._compiler_internals import must_recompute
from octavo.graph._emitter import fake_mode_of, find_value
from octavo.graph._products import consumes_fp8, is_backward


@define_operator("snapshot(Tensor x) -> Tensor", torch.empty_like)
def _snapshot(x: torch.Tensor) -> torch.Tensor:
    """A copy that no compiler drops or puts off."""
    return x.detach().clone()


# It runs in the forward pass even if only the backward pass reads it.
_SNAPSHOT = fx.node.has_side_effect(torch.ops.octavo.snapshot.default)


def _results_of(node: fx.Node) -> Iterator[fx.Node]:
    """The node, its `getitem`s and their views."""
    yield node
    for user in node.users:
        if user.target is operator.getitem or getattr(user.target, "is_view", False):
            yield from _results_of(user)


def _feeds_later_checkpoint(product: fx.Node) -> bool:
    own = product.meta.get("ac_graph_id")
    return own is not None and any(
        must_recompute(user) and user.meta.get("ac_graph_id", own) > own
        for result in _results_of(product)
        for user in result.users
    )


def _recomputable_sources(products: list[fx.Node]) -> set[fx.Node]:
    """Those products, and all that the backward pass might compute again for them."""
    found, pending = set(products), list(products)
    while pending:
        for node in pending.pop().all_input_nodes:
            is_plain = getattr(node.target, "namespace", None) in ("aten", "prims")
            is_ours = node.target in (operator.getitem, torch.ops.octavo.align_rows.default)
            if node not in found and (is_plain or is_ours) and not consumes_fp8(node):
                found.add(node)
                pending.append(node)
    return found


def _snapshot_changed_inputs(graph: fx.Graph, products: list[fx.Node]) -> None:
    """The backward products now read scales, which the forward pass may go on to overwrite.

    The partitioner takes any input for free to save, and would hand them the new value.
    """
    sources = _recomputable_sources([p for p in products if is_backward(p) or must_recompute(p)])
    start = graph.find_nodes(op="placeholder")[-1:]
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        changed = write.all_input_nodes[0]
        readers = [user for user in changed.users if user in sources and user is not write]
        if changed.op != "placeholder" or is_backward(write) or not readers:
            continue
        with graph.inserting_after(*start):
            snapshot = graph.call_function(_SNAPSHOT, (changed,))
        find_value(snapshot, fake_mode_of(graph))
        snapshot.meta["partitioner_tag"] = "must_be_in_forward"
        snapshot.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        for reader in readers:
            reader.replace_input_with(changed, snapshot)


def _keep_copies_in_backward(graph: fx.Graph) -> None:
    """The codes are saved as they are. A transposed copy has rows as long as the token count, and
    saving those makes Inductor guard on whether they are padded."""
    for copy in graph.find_nodes(op="call_function", target=torch.ops.octavo.align_rows.default):
        if all(is_backward(user) for result in _results_of(copy) for user in result.users):
            copy.meta["partitioner_tag"] = "must_be_in_backward"


def guide_partitioner(graph: fx.Graph) -> None:
    products = graph.find_nodes(op="call_function", target=torch.ops.octavo.matmul.default)
    _snapshot_changed_inputs(graph, products)
    _keep_copies_in_backward(graph)
    for product in products:
        # Outside a checkpoint it is never repeated, so the scales that it reads need no snapshot.
        product.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        # The partitioner saves what one checkpointed block hands to the next, but not a `getitem`
        # or a view. A block that ends in a fused residual would be recomputed for every later one.
        if must_recompute(product) and _feeds_later_checkpoint(product):
            for result in _results_of(product):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
