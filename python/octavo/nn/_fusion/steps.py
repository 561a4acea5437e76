"""Works out the step that an event takes from a trace, the first time that any tape meets it.

Each function takes the trace, the event's key, and what else it needs to know of the event.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES
from octavo._layers.fused import can_fuse_norm
from octavo.nn._fusion import norms, recording
from octavo.nn._fusion.expressions import substituted
from octavo.nn._fusion.nodes import Given, Node, Normalization, Product
from octavo.nn._fusion.operations import kind_of
from octavo.nn._fusion.planning import Planner
from octavo.nn._fusion.traces import Step, Trace

# Of a chain of deferred values, which is planned by recursion.
_MAX_DEPTH = 48


def _adding(trace: Trace, nodes: Sequence[Node], result: Any) -> Step:
    after = trace.adding(*nodes)
    if result in nodes and len(after.nodes) - len(after.computed) > _MAX_DEPTH:
        result.is_deep = after.depth_of(result) > _MAX_DEPTH
    return Step(after, result)


def _has_rows(node: Node) -> bool:
    return bool(node.shape) and node.dtype in FLOAT_DTYPES


def given(trace: Trace, key: Any, _: None) -> Step:
    layout, shape, dtype, requires_grad, device = key
    if layout is not torch.strided or device != trace.device:
        return Step(trace, None)
    node = Given(len(trace.nodes), (), shape, dtype)
    node.requires_grad = requires_grad
    return _adding(trace, [node], node)


def operation(trace: Trace, key: Any, event: Any) -> Step:
    """The key has the function, and then the nodes of its tensors in order, among constants."""
    function, (arguments, options) = key[0], event
    nodes = (each for each in key if isinstance(each, Node))
    arguments, values = substituted((arguments, [*options.values()]), Tensor, lambda _: next(nodes))
    call = recording.Operation(function, arguments, dict(zip(options, values, strict=True)))
    is_deferred = not all(each.is_given for each in call.operands())
    found = is_deferred and recording.record(
        kind_of(function), call, len(trace.nodes), trace.device
    )
    return _adding(trace, *found) if found else Step(trace, None)


def linear(trace: Trace, key: Any, _: object) -> Step:
    source, (recipe, input_rule), _, shape, *_ = key
    if not _has_rows(source) or len(shape) != 2 or shape[1] != source.shape[-1]:
        return Step(trace, None)
    dtype = trace.autocast or source.dtype
    node = Product(len(trace.nodes), (source,), source.shape[:-1] + shape[:1], dtype)
    node.recipe, node.input_rule = recipe, input_rule
    return _adding(trace, [node], node)


def normalization(trace: Trace, key: Any, candidate: norms.Candidate) -> Step:
    source = key[0]
    if not _has_rows(source):
        return Step(trace, None)
    shape = (0,) * (len(source.shape) - 1) + source.shape[-1:]
    empty = torch.empty(shape, dtype=source.dtype, device=trace.device)
    form, parameters, dtype = candidate.examine(empty)
    if dtype is None or not can_fuse_norm(empty, form.of(parameters)):
        return Step(trace, None)
    node = Normalization(len(trace.nodes), (source,), source.shape, dtype)
    node.form = form
    return _adding(trace, [node], node)


def plan(trace: Trace, key: Any, _: None) -> Step:
    node, indices, is_last = key
    held = [trace.nodes[i] for i in indices]
    # The last first, so that a pattern isn't cut short by a value within it. But a value that
    # outlives the scope may be asked for its gradient, so its readers must read it.
    return Planner(trace, held).step([node] if node else held if is_last else held[::-1])
