"""`octavo bench`."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from typing import Annotated

import torch
import typer

from octavo._tools.bench.ceiling import ceiling_rate, measure_ceiling
from octavo._tools.bench.compiling import run_in_workers
from octavo._tools.bench.document import Json, suite_json
from octavo._tools.bench.harness import OctavoFailedError, measure
from octavo._tools.bench.results import Result
from octavo._tools.bench.suite import Case, Contender, Series, Shape, ShapeError, Suite, words
from octavo._tools.bench.suites import SUITES
from octavo._tools.bench.tables import ceiling_line, result_line, series_tables
from octavo._tools.cli.devices import choose_device, device_name
from octavo._tools.cli.terminal import check_option, console, fail, note, print_json
from octavo._tools.doctor.examination import versions

Plan = list[tuple[Series, list[Case]]]

_AXES = "; ".join(f"{suite.forms} for {name}" for name, suite in SUITES.items())


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]{0,9}(, ?[1-9][0-9]{0,9})+", text):
        fail("bench", f"--shape is '{text}', but must be positive sizes joined by commas: {_AXES}")
    return tuple(map(int, text.split(",")))


def _choose_suites(
    names: Sequence[str], series: Sequence[str], shapes: Sequence[Shape]
) -> list[Suite]:
    for name in names:
        check_option("bench", "the suite", name, SUITES)
    suites = _choose_series([SUITES[name] for name in dict.fromkeys(names or SUITES)], series)
    if shapes and not names:
        suites = [suite for suite in suites if any(map(suite.takes, shapes))]
    for shape in shapes:
        if not suites:
            fail("bench", f"--shape has {len(shape)} sizes, but must be {_AXES}")
        for suite in suites:
            if not suite.takes(shape):
                fail(
                    "bench", f"--shape has {len(shape)} sizes, but {suite.name} takes {suite.forms}"
                )
    return suites


def _choose_series(suites: Sequence[Suite], names: Sequence[str]) -> list[Suite]:
    known = tuple(dict.fromkeys(one.name for suite in suites for one in suite.series if one.name))
    for name in names:
        if not known:
            fail("bench", f"--series is '{name}', but those suites have only one each")
        check_option("bench", "--series", name, known)
    return [
        replace(suite, series=kept)
        for suite in suites
        if (kept := [series for series in suite.series if not names or series.name in names])
    ]


def _runnable(name: str, plan: Plan, asked_for: bool) -> Plan:
    """Drops the series whose package is missing, and fails if none remains."""
    lacking = [series for series, _ in plan if series.needs and not find_spec(series.needs)]
    for series in lacking:
        lack = f"{words(name, series.name)} needs {series.needs}; pip install {series.needs}"
        if asked_for and len(lacking) == len(plan):
            fail("bench", lack)
        note(f"Left out: {lack}")
    return [(series, cases) for series, cases in plan if series not in lacking]


def _plan(suite: Suite, shapes: Sequence[Shape], device: torch.device) -> Plan:
    try:
        return [
            (series, cases) for series in suite.series if (cases := series.plan(shapes, device))
        ]
    except ShapeError as error:
        fail("bench", f"--shape doesn't suit {suite.name}: {error}")


def _contenders(plan: Plan) -> list[Contender]:
    return [contender for _, cases in plan for case in cases for contender in case.contenders]


def _leave_out(plans: dict[str, Plan], unwanted: Sequence[str]) -> dict[str, Plan]:
    """Drops the contenders with such a word in their names, and what has none of Octavo's left.

    A series that is named after a peer goes with it.
    """
    names = [contender.name for plan in plans.values() for contender in _contenders(plan)]
    known = tuple(dict.fromkeys(word for name in names for word in name.split()))
    for word in unwanted:
        check_option("bench", "--without", word, known)

    def remaining(cases: Sequence[Case]) -> list[Case]:
        thinned = (case.without(unwanted) for case in cases)
        return [case for case in thinned if not all(each.peer for each in case.contenders)]

    plans = {
        name: [
            (series, kept)
            for series, cases in plan
            if series.name not in unwanted and (kept := remaining(cases))
        ]
        for name, plan in plans.items()
    }
    if not any(plans.values()):
        fail("bench", "--without leaves none of Octavo's contenders")
    return plans


def _run_series(
    title: str, series: Series, cases: Sequence[Case], device: torch.device
) -> list[Result]:
    results = []
    for number, case in enumerate(cases, 1):
        # Plain lines: the thread that animates a progress bar would disturb the wall clock.
        note(f"[{number}/{len(cases)}] {title} {case.label}")
        try:
            results.append(measure(case, device, series.gpu_timer, series.gpu_turn_seconds))
        except OctavoFailedError as error:
            fail("bench", str(error))
        except torch.OutOfMemoryError:
            fail("bench", f"{title} at {case.label} needs more memory than the GPU has free")
        note(f"  {result_line(results[-1])}")
    return results


def _run_suite(suite: Suite, plan: Plan, device: torch.device, ceiling: float | None) -> Json:
    if jobs := [job for each in _contenders(plan) for job in each.precompilations]:
        note(f"{suite.name}: compiling, in {len(jobs)} parts")
        run_in_workers(jobs, suite.compilations_per_worker)

    out = console()
    measured = []
    for series, cases in plan:
        results = _run_series(words(suite.name, series.name), series, cases, device)
        measured.append((series, results))
        for table in series_tables(suite, series, results, ceiling):
            out.print()
            out.print(table)
    return suite_json(suite, measured, ceiling)


def _run(plans: dict[str, Plan], device: torch.device) -> Json:
    out = console()
    on_gpu = device.type == "cuda"
    out.print(f"{device_name(device)}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    ceiling = None
    if not on_gpu:
        out.print(
            "FP8 is emulated on the CPU: these times say nothing about a GPU.", soft_wrap=True
        )
    elif any(series.memory_bound for plan in plans.values() for series, _ in plan):
        ceiling = measure_ceiling(device)
        out.print(ceiling_line(ceiling), soft_wrap=True)

    rate = ceiling_rate(ceiling)
    documents = {name: _run_suite(SUITES[name], plan, device, rate) for name, plan in plans.items()}
    # It has a version here only if a suite imported it.
    torchao = getattr(sys.modules.get("torchao"), "__version__", None)
    return {
        "device": device_name(device),
        "emulated": not on_gpu,
        "versions": versions() | {"torchao": torchao},
        "ceiling_gb_per_second": rate,
        "suites": documents,
    }


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SUITE]...", help=f"Any of {', '.join(SUITES)}. Default: all."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,...", help=f"Replaces the usual shapes; repeatable. {_AXES}."),
    ] = None,
    series: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Runs only that series of a suite; repeatable."),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORD",
            help="Leaves out contenders by a word of their names, such as torchao; repeatable.",
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a Hopper GPU, else the CPU.")
    ] = None,
    json: Annotated[
        bool, typer.Option("--json", help="Print JSON on stdout, and the tables on stderr.")
    ] = False,
) -> None:
    """Check, then time, Octavo beside its peers."""
    shapes = [_parse_shape(text) for text in shape or ()]
    chosen = _choose_suites(suites or (), series or (), shapes)
    # This also keeps what a peer prints out of the document.
    with redirect_stdout(sys.stderr if json else sys.stdout):
        target = choose_device("bench", device)
        asked_for = bool(suites or series or shapes)
        plans = {
            suite.name: plan
            for suite in chosen
            if (plan := _runnable(suite.name, _plan(suite, shapes, target), asked_for))
        }
        document = _run(_leave_out(plans, without or ()), target)
    if json:
        print_json(document)
