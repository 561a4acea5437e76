"""`torch.compile(backend="octavo")`: Inductor, with the rewriter as its first joint pass."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from octavo import _core
from octavo.graph._decomposing import EarlyDecompositions, decompose_held_back
from octavo.graph._report import Report, complaint
from octavo.graph._rewriter import rewrite_products
from octavo.graph._steering import steer_casts

_NAME = 'torch.compile(backend="octavo")'
# All that decides what a graph becomes.
_SOURCES = (_core.__file__, *sorted(map(str, Path(__file__).parents[1].rglob("*.py"))))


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
        decompose_held_back(graph)
        steer_casts(graph)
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
        # It checks the mode and the options as the default backend does.
        settings = torch._TorchCompileInductorWrapper(mode, options, None).config
        with config.patch(settings):
            if not config.use_joint_graph_passes:
                raise ValueError(
                    f"{_NAME}: Inductor's option use_joint_graph_passes is off, but the rewriter "
                    "is such a pass; turn it on"
                )
            rewriter = _RewriterPass(strict, config.joint_custom_pre_pass)
            table = EarlyDecompositions()
        return compile_fx(
            module,
            example_inputs,
            config_patches={**settings, "joint_custom_pre_pass": rewriter},
            decompositions=table,
        )

    def reset(self) -> None:
        """For `torch.compiler.reset`."""
        if torch.cuda.is_initialized():
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


backend = _Backend()
