"""`torch.compile` for contenders, with one specialisation for each shape."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from octavo._tools.bench.timers import Outputs

# Inductor's own pool of processes would stay, and compete with the timing loops.
_OPTIONS: dict[str, Any] = {"compile_threads": 1}
_MAX_WORKERS = 16


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """One back end for workers and contenders, because its settings are part of the cache's key."""
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return torch._inductor.compile(graph, inputs, _OPTIONS)


def _compile(
    function: Callable[..., Outputs], backend: Any = _inductor, **settings: Any
) -> Callable[..., Outputs]:
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend, **settings)


def _with_own_code(function: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Copies the function's code object, since Dynamo limits recompilations for each one."""
    return FunctionType(function.__code__.replace(), function.__globals__)


def compile_static(function: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Compiles after resetting Dynamo, so that earlier shapes don't use up its recompilations."""
    torch.compiler.reset()
    return _compile(function)


def compile_beside_others(function: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Compiles without resetting Dynamo, so that a case's other contenders stay compiled."""
    return _compile(_with_own_code(function))


def compile_with_rewriter(function: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Compiles with Octavo's backend, without a reset. A product that misses FP8 is an error."""
    return _compile(_with_own_code(function), "octavo", options={**_OPTIONS, "strict": True})


def fill_cache(function: Callable[..., Outputs], *arguments: object) -> None:
    """Leaves on disk what compiling that call and its backward pass needs, and runs none of it.

    Inductor tunes a kernel at its first launch and stores the choice. Made while other workers use
    the card, that choice would handicap the peer.
    """

    def compile_only(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., object]:
        _inductor(graph, inputs)
        outputs = [None] * len(graph.graph.output_node().all_input_nodes)
        return lambda *_: outputs

    torch.compiler.reset()
    with torch.cuda.device_of(next(each for each in arguments if isinstance(each, Tensor))):
        _compile(function, compile_only)(*arguments)


class ModelCompiler:
    """Compiles the parts of a model, whose graphs may break as a user's do."""

    def __init__(self, fills_cache: bool = False) -> None:
        """With `fills_cache` its graphs run eagerly, for the reason that `fill_cache` gives."""
        self._fills_cache = fills_cache
        self.graphs = 0
        self.arguments: dict[str, Any] = {"dynamic": False, "backend": self._backend}
        """For `torch.compile`."""

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self.graphs += 1
        compiled = _inductor(graph, inputs)
        return graph.forward if self._fills_cache else compiled


def without_eager_fallbacks() -> Any:
    """A context in which Dynamo doesn't quietly leave a layer uncompiled.

    It would after too many recompilations, and in a checkpoint, where transformers sets a variable.
    """
    return torch._dynamo.config.patch(
        fail_on_recompile_limit_hit=True, skip_fwd_side_effects_in_bwd_under_checkpoint=True
    )


def run_in_workers(jobs: Sequence[Callable[[], None]], jobs_per_worker: int) -> None:
    """Runs jobs that only fill a cache, if there are enough of them to gain by it.

    A job's failure is dropped: its contender then compiles for itself, and reports what goes wrong.
    """
    workers = min(len(jobs) // jobs_per_worker, len(os.sched_getaffinity(0)), _MAX_WORKERS)
    if workers < 2:
        return
    # A forked process can't use CUDA.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in jobs[1:]:
            pool.submit(job)
        # The first job runs here, since this process has to import the compiler anyway.
        with suppress(Exception):
            jobs[0]()
