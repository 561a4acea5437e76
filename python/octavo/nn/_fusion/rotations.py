"""Plans the rotary embedding of q and k, with the norms before it, as one block."""

from typing import Any

import torch
from torch import Tensor

from octavo._layers.rotary import can_rotate
from octavo.nn._fusion import patterns
from octavo.nn._fusion.execution import Execution, Heads, Rotary
from octavo.nn._fusion.nodes import Call, Node, Normalization, Product, within

_TRANSPOSES = (torch.transpose, Tensor.transpose)
_RESHAPES = (Tensor.view, Tensor.reshape, torch.reshape, Tensor.unflatten, torch.unflatten)


def _swaps_tokens_and_heads(planner: Any, node: Any) -> bool:
    is_transpose = planner.is_open(node, Call) and node.function in _TRANSPOSES
    return is_transpose and {axis % 4 for axis in node.arguments[1:]} == {1, 2}


def _before_swap(planner: Any, node: Any, is_transposed: bool) -> tuple[Any, bool]:
    is_swapped = _swaps_tokens_and_heads(planner, node)
    return node.source if is_swapped else node, is_transposed != is_swapped


def _heads(planner: Any, result: Node, source: Any, heads_first: bool) -> tuple[Heads, bool]:
    """With any norm before the rotation, and whether that is over all heads.

    The block reads past the views that split and transpose the heads, each an autograd node.
    """
    node, is_transposed = _before_swap(planner, source, heads_first)
    norm = node if planner.is_open(node, Normalization) else None
    if norm is not None:
        node, is_transposed = _before_swap(planner, norm.source, is_transposed)
    is_split = planner.is_open(node, Call) and node.function in _RESHAPES and not is_transposed
    if not is_split or node.source.shape[:-1] != node.shape[:2]:
        return Heads(result, node, norm, is_transposed), False
    whole = node.source
    if norm is None and planner.is_open(whole, Normalization):
        return Heads(result, whole.source, whole, False), True
    return Heads(result, whole, norm, False), False


def _match(planner: Any, node: Node) -> tuple[Heads, Rotary] | None:
    rotation = node.expression and patterns.rotation(node.expression)
    if not rotation or not planner.is_open(node) or not planner.is_whole(node):
        return None
    tables = tuple(node.leaves[leaf] for leaf in rotation.tables)
    shapes = {(1,) * (4 - len(table.shape)) + tuple(table.shape) for table in tables}
    _, second, third, _ = next(iter(shapes))
    if len(shapes) > 1 or min(second, third) > 1 or any(table.requires_grad for table in tables):
        return None
    if tables[0].dtype != tables[-1].dtype:
        return None
    source = next(each for each in within(node) if each.as_operand is rotation.source)
    # The tables of one token fit either order.
    heads_first = third > 1 or (second == 1 and node.shape[2] == 1)
    heads, over_all_heads = _heads(planner, node, source, heads_first)
    batch, *middle, size = node.shape
    tokens, count = middle[::-1] if heads_first else middle
    if not can_rotate(size, rotation.size, count, over_all_heads):
        return None
    form = rotation.pairs, rotation.half_tables, over_all_heads, heads_first
    return heads, Rotary(tables, (batch, tokens, size), heads.source.dtype, node.dtype, *form)


def _partner(planner: Any, first: Node, rotary: Rotary) -> list[Heads]:
    """k for q, or q for k. The program holds it, or a view of it."""
    for node in planner.held:
        while planner.is_open(node, Call) and node.expression is None:
            node = node.source
        if node is not first and (other := _match(planner, node)) and other[1] == rotary:
            return [other[0]]
    return []


def _layers_before(node: Any) -> list[Node]:
    while type(node) is Call:
        node = node.source
    return [node] if type(node) is Product else []


def rotate(planner: Any, node: Node) -> bool:
    if (found := _match(planner, node)) is None:
        return False
    first, rotary = found
    both = sorted([first, *_partner(planner, node, rotary)], key=lambda each: each.result.index)
    for each in both:
        planner.compute(each.source)
        planner.note(_layers_before(each.source), each.norm and "head norm", "rotary")
    planner.emit([each.result for each in both], Execution.rotate, both, rotary)
    return True


def normalize_heads(planner: Any, node: Node) -> bool:
    """A norm of each head with no rotation after it, which reads a transposed view in place."""
    layers = _layers_before(node.source)
    if len(node.shape) != 4 or not layers or type(node.source) is not Call:
        return False
    if not can_rotate(node.shape[-1], 0, max(node.shape[1:3]), False):
        return False
    planner.compute(node.source)
    planner.note(layers, "head norm")
    planner.emit([node], Execution.normalize_heads, node)
    return True
