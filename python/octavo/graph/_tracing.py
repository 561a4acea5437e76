"""Traces a function with Dynamo, whose guards notice any call that a trace doesn't cover."""

import itertools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from octavo.graph import _compiler_internals as compiler
from octavo.graph._report import Report, Row, complaint
from octavo.graph._rewriter import rewrite_products

_NAME = "octavo.graph.rewrite"
_SERIAL_NUMBERS = itertools.count()


class _TracedError(Exception):
    """Stops the call on the examples before it has any effect."""


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo counts traces by code object, and remembers which sizes changed by its name."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    code = call.__code__.replace(co_name=f"rewritten_{next(_SERIAL_NUMBERS)}")
    return types.FunctionType(code, globals(), closure=call.__closure__)


def _rewrite_module(module: fx.GraphModule) -> list[Row]:
    """With the branches and bodies of its control flow."""
    rows = rewrite_products(module.graph)
    module.recompile()
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            rows += _rewrite_module(child)
    return rows


class Rewritten:
    """Call it as the function. `report` is of the trace on the examples."""

    def __init__(
        self, function: Callable[..., Any], example_inputs: Sequence[Any], strict: bool
    ) -> None:
        self._function: Callable[..., Any] = (
            function._function if isinstance(function, Rewritten) else function
        )
        self._strict = strict
        self._compiled = torch.compile(
            _with_own_code(self._function), backend=self._compile, fullgraph=True
        )
        self.report = Report()
        self._is_on_examples = True
        try:
            self._compiled(*example_inputs)
        except _TracedError:
            pass
        except compiler.Unsupported as error:
            raise ValueError(
                f"{_NAME}: function can't be traced as one graph, for the reason above; "
                'torch.compile(backend="octavo") allows graph breaks'
            ) from error
        self._is_on_examples = False

    # Another compiler would trace the function as it was written, and lose the FP8 products.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._compiled(*arguments, **keywords)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        rows: list[Row] = []

        def partition(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
            rows.extend(_rewrite_module(joint))
            return compiler.min_cut_rematerialization_partition(joint, *arguments, **keywords)

        def for_inference(forward: fx.GraphModule, inputs: list[Any]) -> Any:
            rows.extend(_rewrite_module(forward))
            return compiler.boxed_nop(forward, inputs)

        compiled = compiler.aot_autograd(
            fw_compiler=compiler.boxed_nop,
            inference_compiler=for_inference,
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )(module, inputs)
        message = complaint(_NAME, Report(rows))
        if self._is_on_examples:
            self.report = Report(rows)
        elif message and not self._strict:  # no report tells of this trace
            warnings.warn(message, stacklevel=1)

        # Dynamo would wrap an error of the backend itself in one of its own.
        def run(*values: Any) -> Any:
            if message and self._strict:
                raise ValueError(message)
            if self._is_on_examples:
                raise _TracedError
            return compiled(*values)

        return run
