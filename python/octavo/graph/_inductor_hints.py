"""Hints that make Inductor read each tensor once when it casts it to FP8."""

from collections.abc import Iterator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from octavo._bridge.checks import FP8_DTYPES
from octavo.graph._emitter import fake_mode_of, find_value, inherit_meta

aten = torch.ops.aten
# Shorter rows would leave most of a reducing block idle.
_MIN_ROW_LENGTH = 256


def _computed_codes(graph: fx.Graph) -> Iterator[fx.Node]:
    """The nodes that compute FP8 operands of Octavo's kernels, seen through any views."""
    kernels = torch.ops.octavo.matmul.default, torch.ops.octavo.align_rows.default
    for kernel in (node for node in graph.nodes if node.target in kernels):
        for operand in kernel.all_input_nodes:
            while getattr(operand.target, "is_view", False):
                operand = operand.all_input_nodes[0]
            if getattr(operand.meta.get("val"), "dtype", None) in FP8_DTYPES and operand.args:
                yield operand


def _has_long_rows(x: torch.Tensor) -> bool:
    """Without a guard: a dynamic length counts as long."""
    return (
        x.dim() >= 2
        and statically_known_true(x.stride(-1) == 1)
        and not statically_known_true(x.shape[-1] < _MIN_ROW_LENGTH)
    )


def _take_amax_by_rows_first(graph: fx.Graph) -> None:
    """Inductor cuts a whole tensor's reduction in a way that it then can't fuse with the cast."""
    for whole in graph.find_nodes(op="call_function", target=aten.max.default):
        (magnitudes,) = whole.all_input_nodes
        if magnitudes.target is aten.abs.default and _has_long_rows(magnitudes.meta["val"]):
            with graph.inserting_before(whole):
                by_rows = graph.call_function(aten.amax.default, (magnitudes, [-1]))
            inherit_meta(by_rows, whole)
            find_value(by_rows, fake_mode_of(graph))
            whole.replace_input_with(magnitudes, by_rows)


def add_inductor_hints(graph: fx.Graph) -> None:
    """A graph without Octavo's kernels stays as it is."""
    codes = list(_computed_codes(graph))
    for node in codes:
        # Inductor would compute and store them anew for each view of them.
        node.meta["inductor_realize_to_strides"] = True
    if codes:
        _take_amax_by_rows_first(graph)
