"""`torch.compile` for peers, with one specialisation for each shape."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from octavo._bench.timers import Outputs

# Inductor's own pool of processes would stay, and compete with the timing loops.
_OPTIONS: dict[str, Any] = {"compile_threads": 1}
# Starting a worker takes about as long as this many compilations.
_JOBS_PER_WORKER = 3
_MAX_WORKERS = 16


def compile_static(function: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Forgets earlier shapes, which would count towards Dynamo's limit of recompilations."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False, options=_OPTIONS)


def fill_cache(function: Callable[..., Outputs], x: Tensor, *options: object) -> None:
    """Leaves on disk what `compile_static(function)(x, *options)` needs, and runs none of it.

    Inductor tunes a kernel at its first launch and stores the choice. Made while other workers use
    the card, that choice would handicap the peer.
    """

    def compile_only(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., object]:
        torch._inductor.compile(graph, inputs, _OPTIONS)
        outputs = [None] * len(graph.graph.output_node().all_input_nodes)
        return lambda *_: outputs

    torch.compiler.reset()
    with torch.cuda.device_of(x):
        torch.compile(function, fullgraph=True, dynamic=False, backend=compile_only)(x, *options)


def run_in_workers(jobs: Sequence[Callable[[], None]]) -> None:
    """Runs jobs that only fill a cache, if there are enough of them to gain by it.

    A job's failure is dropped: its peer then compiles for itself, and reports what goes wrong.
    """
    workers = min(len(jobs) // _JOBS_PER_WORKER, len(os.sched_getaffinity(0)), _MAX_WORKERS)
    if workers < 2:
        return
    # A forked process can't use CUDA.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in jobs:
            pool.submit(job)
