"""`octavo bench`."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated

import torch
import typer

from octavo._bench.ceiling import ceiling_rate, measure_ceiling
from octavo._bench.compiling import run_in_workers
from octavo._bench.document import Json, suite_json, versions
from octavo._bench.harness import OctavoFailedError, measure
from octavo._bench.results import Result
from octavo._bench.suite import Case, Series, Shape, Suite, words
from octavo._bench.suites import SUITES
from octavo._bench.tables import ceiling_line, series_tables
from octavo._checks import one_of
from octavo._cli.devices import choose_device, device_name
from octavo._cli.terminal import console, fail, note, print_json

_AXES = "; ".join(f"{suite.forms} for {name}" for name, suite in SUITES.items())


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]{0,9}(, ?[1-9][0-9]{0,9})+", text):
        fail("bench", f"--shape is '{text}', but must be positive sizes joined by commas: {_AXES}")
    return tuple(map(int, text.split(",")))


def _choose_suites(names: Sequence[str], shapes: Sequence[Shape]) -> list[Suite]:
    for name in names:
        if name not in SUITES:
            fail("bench", f"the suite is '{name}', but must be {one_of(tuple(SUITES))}")
    suites = [SUITES[name] for name in dict.fromkeys(names or SUITES)]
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
    return results


def _run_suite(
    suite: Suite, shapes: Sequence[Shape], device: torch.device, ceiling: float | None
) -> Json:
    plans = [(series, cases) for series in suite.series if (cases := series.plan(shapes, device))]
    contenders = [each for _, cases in plans for case in cases for each in case.contenders]
    if jobs := [each.precompile for each in contenders if each.precompile]:
        note(f"{suite.name}: compiling PyTorch's code for {len(jobs)} shapes")
        run_in_workers(jobs)

    out = console()
    measured = []
    for series, cases in plans:
        results = _run_series(words(suite.name, series.name), series, cases, device)
        measured.append((series, results))
        for table in series_tables(suite, series, results, ceiling):
            out.print()
            out.print(table)
    return suite_json(suite, measured, ceiling)


def _run(suites: Sequence[Suite], shapes: Sequence[Shape], device: torch.device) -> Json:
    out = console()
    on_gpu = device.type == "cuda"
    out.print(f"{device_name(device)}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    ceiling = measure_ceiling(device) if on_gpu else None
    emulation = "FP8 is emulated on the CPU: these times say nothing about a GPU."
    out.print(ceiling_line(ceiling) if ceiling else emulation, soft_wrap=True)

    rate = ceiling_rate(ceiling)
    documents = {suite.name: _run_suite(suite, shapes, device, rate) for suite in suites}
    return {
        "device": device_name(device),
        "emulated": not on_gpu,
        "versions": versions(),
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
        typer.Option(metavar="A,B[,C]", help=f"Replaces the usual shapes; repeatable. {_AXES}."),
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
    chosen = _choose_suites(suites or (), shapes)
    # This also keeps what a peer prints out of the document.
    with redirect_stdout(sys.stderr if json else sys.stdout):
        document = _run(chosen, shapes, choose_device("bench", device))
    if json:
        print_json(document)
