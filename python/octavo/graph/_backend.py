"""`torch.compile(backend="octavo")`: Inductor, with the rewriter as its first joint pass."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from octavo import _core
from octavo.graph import _compiler_internals as compiler
from octavo.graph._compiler_internals import (
    CustomGraphPass,
    config,
    decomposition_table,
    enable_python_dispatcher,
    get_hash_for_files,
)
from octavo.graph._emitter import fake_mode_of, inherit_meta
from octavo.graph._inductor_hints import add_inductor_hints
from octavo.graph._report import Report, complaint
from octavo.graph._rewriter import rewrite_products

aten = torch.ops.aten
# Inductor would decompose these into pieces that the rewriter doesn't read.
HELD_BACK = frozenset(
    getattr(packet, overload)
    for packet in (
        *(aten.mm, aten.bmm, aten.addmm, aten.mv, aten.addmv, aten.dot),
        *(aten.clamp, aten.hardtanh, aten.masked_fill, aten.gelu, aten.silu),
    )
    for overload in packet.overloads()
)

_NAME = 'torch.compile(backend="octavo")'
# All that decides what a graph becomes.
_SOURCES = (_core.__file__, *sorted(map(str, Path(__file__).parents[1].rglob("*.py"))))


class EarlyDecompositions(dict[Any, Any]):
    """Inductor's table without `HELD_BACK`. A cache pickles it, which its keys don't allow."""

    def __init__(self) -> None:
        super().__init__(item for item in decomposition_table().items() if item[0] not in HELD_BACK)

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


def _decompose_held_back(graph: fx.Graph) -> None:
    """Applies those of Inductor's decompositions that had to wait for the rewriter."""
    table, fake_mode = decomposition_table(), fake_mode_of(graph)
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


class _RewriterPass(CustomGraphPass):
    def __init__(self, strict: bool, users_pass: Callable[[fx.Graph], None] | None) -> None:
        self._strict = strict
        self._users_pass = users_pass
        self._has_warned = False

    def __call__(self, graph: fx.Graph) -> None:
        report = Report(rewrite_products(graph))
        if message := complaint(_NAME, report):
            if self._strict:
                raise ValueError(message)
            self._has_warned = True
            warnings.warn(message, stacklevel=1)
        _decompose_held_back(graph)
        add_inductor_hints(graph)
        if self._users_pass is not None:
            self._users_pass(graph)

    def uuid(self) -> object:
        """Part of the key of AOTAutograd's cache and of Inductor's. With None, neither is used.

        A graph from a cache skips this pass, so one that needs a warning must stay out of them.
        """
        if self._has_warned:
            return None
        key: list[object] = [get_hash_for_files(_SOURCES), self._strict]
        if self._users_pass is not None:
            is_named = isinstance(self._users_pass, CustomGraphPass)
            key.append(self._users_pass.uuid() if is_named else None)  # type: ignore[attr-defined]
        return None if None in key else tuple(key)


class _Backend:
    __name__ = "octavo"

    def __call__(
        self,
        module: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        options = dict(options or {})
        strict = options.pop("strict", False)
        if not isinstance(strict, bool):
            raise TypeError(f"{_NAME}: the option strict is {strict!r}, but must be True or False")
        settings = compiler.inductor_settings(mode, options)
        with config.patch(settings):
            if not config.use_joint_graph_passes:
                raise ValueError(
                    f"{_NAME}: Inductor's option use_joint_graph_passes is off, but the rewriter "
                    "is such a pass; turn it on"
                )
            rewriter = _RewriterPass(strict, config.joint_custom_pre_pass)
            table = EarlyDecompositions()
        return compiler.compile_fx(
            module,
            example_inputs,
            config_patches={**settings, "joint_custom_pre_pass": rewriter},
            decompositions=table,
        )

    def reset(self) -> None:
        """For `torch.compiler.reset`."""
        if torch.cuda.is_initialized():
            compiler.reset_cuda_graphs()


backend = _Backend()
