"""The yardstick for work that is bound by memory: a compiled cast from bf16 to FP8."""

import torch
from torch import Tensor

from octavo._bench.compiling import compile_static
from octavo._bench.harness import measure
from octavo._bench.results import Result
from octavo._bench.suite import GIGABYTES, Case, Contender, Decibels, Trial, WrongResultError
from octavo._bench.timers import GraphReplay, Outputs

CAST = "compiled cast"
_CHECKED_ELEMENTS = 2**20


def _cast(x: Tensor) -> Outputs:
    return (x.to(torch.float8_e4m3fn),)


def measure_ceiling(device: torch.device, elements: int = 2**30) -> Result:
    """Its one contender is a peer, so a compiler that fails is reported and ends nothing."""

    def prepare() -> Trial:
        x = torch.randn(elements, dtype=torch.bfloat16, device=device)
        cast = compile_static(_cast)

        def check(outputs: Outputs) -> Decibels:
            result, expected = (t[-_CHECKED_ELEMENTS:].float() for t in (outputs[0], x))
            if not torch.allclose(result, expected, rtol=2**-4, atol=2**-10):
                raise WrongResultError("the cast is off by more than e4m3's rounding")
            return {}

        return Trial([lambda: cast(x)], check)

    moved_bytes = elements * (torch.bfloat16.itemsize + torch.float8_e4m3fn.itemsize)
    case = Case((elements,), moved_bytes, [Contender(CAST, prepare, peer=True)])
    return measure(case, device, GraphReplay)


def ceiling_rate(ceiling: Result | None) -> float | None:
    """In GB/s, if it was measured."""
    return ceiling.rate(CAST, GIGABYTES) if ceiling and ceiling.timings else None
