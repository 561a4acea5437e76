"""Results for programs: the parts of the JSON document."""

from collections.abc import Sequence
from dataclasses import asdict

from octavo._tools.bench.results import Result, octavo_names, summarize, worst_share
from octavo._tools.bench.suite import Series, Suite, Unit

Json = dict[str, object]


def _timing(result: Result, name: str, unit: Unit, ceiling: float | None) -> Json:
    timing = result.timings[name]
    return {
        "median_seconds": timing.median,
        "spread": timing.spread,
        "rate": result.rate(name, unit),
        "share_of_ceiling": result.share(name, ceiling) if ceiling else None,
        "signal_to_noise_db": timing.signal_to_noise,
        "saved_bytes": timing.saved_bytes,
        "peak_bytes": timing.peak_bytes,
    }


def _case(series: Series, result: Result, unit: Unit, ceiling: float | None) -> Json:
    ceiling = ceiling if series.memory_bound else None
    return {
        "series": series.name,
        "shape": result.case.shape,
        "dtype": result.case.dtype_name,
        "variant": result.case.variant,
        "unit": unit.name,
        "predicted_ratio": result.case.predicted_ratio,
        "predicted": {name: asdict(each) for name, each in result.predicted.items()},
        "timings": {name: _timing(result, name, unit, ceiling) for name in result.timings},
        "left_out": result.left_out,
    }


def _comparison(series: Series, results: Sequence[Result], ours: str, peer: str) -> Json:
    geometric_mean, worst = summarize(results, ours, peer) or (None, None)
    return {
        "series": series.name,
        "octavo": ours,
        "peer": peer,
        "ratios": [result.ratio(ours, peer) for result in results],
        "geometric_mean": geometric_mean,
        "worst": worst,
    }


def suite_json(
    suite: Suite, measured: Sequence[tuple[Series, Sequence[Result]]], ceiling: float | None
) -> Json:
    cases: list[Json] = []
    comparisons: list[Json] = []
    shares: list[Json] = []
    for series, results in measured:
        cases += (_case(series, result, suite.unit_of(series), ceiling) for result in results)
        comparisons += (_comparison(series, results, *pair) for pair in series.comparisons)
        if series.memory_bound and ceiling:
            shares += (
                {
                    "series": series.name,
                    "octavo": ours,
                    "worst": worst_share(results, ours, ceiling),
                }
                for ours in octavo_names(results)
            )
    return {
        "axes": suite.series[0].axes,
        "unit": suite.unit_of(suite.series[0]).name,
        "cases": cases,
        "comparisons": comparisons,
        "shares": shares,
    }
