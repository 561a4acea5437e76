"""`octavo bench`."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Annotated

import torch
import typer

from octavo._bench.ceiling import measure_ceiling
from octavo._bench.document import Json, ceiling_json, suite_json, versions
from octavo._bench.harness import OctavoFailedError, measure
from octavo._bench.results import Result
from octavo._bench.suite import Shape, Suite
from octavo._bench.suites import SUITES
from octavo._bench.tables import ceiling_line, suite_tables
from octavo._checks import one_of
from octavo._cli.devices import choose_device, device_name
from octavo._cli.terminal import console, fail, note, print_json

_AXES = "; ".join(f"{','.join(suite.axes)} for {name}" for name, suite in SUITES.items())


def _parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9][0-9]{0,9}(, ?[1-9][0-9]{0,9})+", text):
        fail("bench", f"--shape is '{text}', but must be positive sizes joined by commas: {_AXES}")
    return tuple(map(int, text.split(",")))


def _choose_suites(names: Sequence[str], shapes: Sequence[Shape]) -> list[Suite]:
    for name in names:
        if name not in SUITES:
            fail("bench", f"the suite is '{name}', but must be {one_of(tuple(SUITES))}")
    suites = [SUITES[name] for name in dict.fromkeys(names or SUITES)]
    for suite in suites:
        for shape in shapes:
            if len(shape) != len(suite.axes):
                axes = ",".join(suite.axes)
                fail("bench", f"--shape has {len(shape)} sizes, but {suite.name} takes {axes}")
    return suites


def _run_suite(suite: Suite, shapes: Sequence[Shape], device: torch.device) -> list[Result]:
    shapes = shapes or (suite.gpu_shapes if device.type == "cuda" else suite.cpu_shapes)
    cases = [case for shape in shapes for case in suite.cases(shape, device)]
    results = []
    for number, case in enumerate(cases, 1):
        # Plain lines: the thread that animates a progress bar would disturb the wall clock.
        note(f"[{number}/{len(cases)}] {suite.name} {case.label}")
        try:
            results.append(measure(case, device, suite.gpu_timer))
        except OctavoFailedError as error:
            fail("bench", str(error))
        except torch.OutOfMemoryError:
            fail("bench", f"{suite.name} at {case.label} needs more memory than the GPU has free")
    return results


def _run(suites: Sequence[Suite], shapes: Sequence[Shape], device: torch.device) -> Json:
    out = console()
    on_gpu = device.type == "cuda"
    out.print(f"{device_name(device)}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    ceiling = measure_ceiling(device) if on_gpu else None
    emulation = "FP8 is emulated on the CPU: these times say nothing about a GPU."
    out.print(ceiling_line(ceiling) if ceiling else emulation, soft_wrap=True)

    documents = {}
    for suite in suites:
        results = _run_suite(suite, shapes, device)
        documents[suite.name] = suite_json(suite, results)
        for table in suite_tables(suite, results):
            out.print()
            out.print(table)
    return {
        "device": device_name(device),
        "emulated": not on_gpu,
        "versions": versions(),
        "ceiling_gb_per_second": ceiling_json(ceiling),
        "suites": documents,
    }


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SUITE]...", help=f"Any of {', '.join(SUITES)}. Default: all."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B,C", help=f"Replaces the usual shapes; repeatable. {_AXES}."),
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
