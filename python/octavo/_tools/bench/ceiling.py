"""The yardstick for work that is bound by memory: a compiled cast from bf16 to FP8."""

import torch
from torch import Tensor

from octavo._tools.bench.cast_reference import check_rounded
from octavo._tools.bench.compiling import compile_static
from octavo._tools.bench.harness import measure
from octavo._tools.bench.results import Result
from octavo._tools.bench.suite import GIGABYTES, Case, Contender, Decibels, Trial
from octavo._tools.bench.timers import GraphReplay, Outputs

CAST = "compiled cast"
_CHECKED_ELEMENTS = 2**20


def _cast(x: Tensor) -> Outputs:
    return (x.to(torch.float8_e4m3fn),)


def measure_ceiling(device: torch.device, elements: int = 2**30) -> Result:
    """Times the compiled cast. It counts as a peer, so a compiler's failure isn't fatal."""

    def prepare() -> Trial:
        x = torch.randn(elements, dtype=torch.bfloat16, device=device)
        cast = compile_static(_cast)

        def check(outputs: Outputs) -> Decibels:
            check_rounded(x[None, -_CHECKED_ELEMENTS:], outputs[0][None, -_CHECKED_ELEMENTS:])
            return {}

        return Trial([lambda: cast(x)], check)

    moved_bytes = elements * (torch.bfloat16.itemsize + torch.float8_e4m3fn.itemsize)
    case = Case((elements,), moved_bytes, [Contender(CAST, prepare, peer=True)])
    return measure(case, device, GraphReplay)


def ceiling_rate(ceiling: Result | None) -> float | None:
    """The compiled cast's bandwidth in GB/s, if it was measured."""
    return ceiling.rate(CAST, GIGABYTES) if ceiling and ceiling.timings else None
