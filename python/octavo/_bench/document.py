"""Results for programs: the parts of the JSON document."""

import platform
import sys
from collections.abc import Sequence

import torch

import octavo
from octavo._bench.ceiling import CAST
from octavo._bench.results import Result, summarize
from octavo._bench.suite import GIGABYTES, Suite, Unit

Json = dict[str, object]


def versions() -> dict[str, str | None]:
    """torchao has one only if a suite imported it."""
    return {
        "octavo": octavo.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "torchao": getattr(sys.modules.get("torchao"), "__version__", None),
    }


def _timing(result: Result, name: str, unit: Unit) -> Json:
    timing = result.timings[name]
    return {
        "median_seconds": timing.median,
        "spread": timing.spread,
        "rate": result.rate(name, unit),
        "signal_to_noise_db": timing.signal_to_noise,
    }


def _case(result: Result, unit: Unit) -> Json:
    return {
        "shape": result.case.shape,
        "timings": {name: _timing(result, name, unit) for name in result.timings},
        "left_out": result.left_out,
    }


def _comparison(results: Sequence[Result], ours: str, peer: str) -> Json:
    geometric_mean, worst = summarize(results, ours, peer) or (None, None)
    return {
        "octavo": ours,
        "peer": peer,
        "ratios": [result.ratio(ours, peer) for result in results],
        "geometric_mean": geometric_mean,
        "worst": worst,
    }


def suite_json(suite: Suite, results: Sequence[Result]) -> Json:
    return {
        "axes": suite.axes,
        "unit": suite.unit.name,
        "cases": [_case(result, suite.unit) for result in results],
        "comparisons": [_comparison(results, *pair) for pair in suite.comparisons],
    }


def ceiling_json(ceiling: Result | None) -> float | None:
    return ceiling.rate(CAST, GIGABYTES) if ceiling and ceiling.timings else None
