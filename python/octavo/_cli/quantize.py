"""`octavo quantize`."""

import math
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from octavo._checkpoint.errors import CheckpointError, has_dependencies
from octavo._checkpoint.formats import FORMATS
from octavo._checkpoint.quantize_files import Conversion
from octavo._checkpoint.shards import weight_files
from octavo._checkpoint.source import Source
from octavo._checkpoint.staging import check_destination
from octavo._checks import one_of
from octavo._cli.devices import choose_device
from octavo._cli.terminal import console, fail, note
from octavo._granularity import Granularity
from octavo._weight import BLOCK

_GRANULARITIES: dict[str, Granularity] = {"tensor": "tensor", "row": "row", "block": BLOCK}


def _granularity(format: str, name: str | None) -> Granularity:
    if format not in FORMATS:
        fail("quantize", f"--format is '{format}', but must be {one_of(tuple(FORMATS))}")
    if name is not None and name not in _GRANULARITIES:
        fail("quantize", f"--granularity is '{name}', but must be {one_of(tuple(_GRANULARITIES))}")
    if format == "fp8" and name not in (None, "block"):
        fail("quantize", f"--format fp8 holds only blocks, but --granularity is {name}")
    return FORMATS[format] if name is None else _GRANULARITIES[name]


def _convert(conversion: Conversion, out: Path, overwrite: bool, device: str | None) -> None:
    place = choose_device("quantize", device)
    elements = {name: math.prod(each.shape) for name, each in conversion.shards.entries.items()}
    columns = (
        "Quantizing",
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=console(stderr=True)) as progress:
        task = progress.add_task("", total=sum(elements.values()))
        conversion.write(out, overwrite, place, lambda name: progress.advance(task, elements[name]))


def quantize(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A folder with safetensors, or a name on the hub."),
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")],
    format: Annotated[
        str, typer.Option(metavar="NAME", help="compressed-tensors, or fp8 for blocks.")
    ] = "compressed-tensors",
    granularity: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="What shares a scale: tensor, row or block. Row by default, block for fp8.",
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Leaves layers as they are, such as '*.visual.*'. May be repeated.",
        ),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="cpu, cuda or cuda:N. A Hopper GPU, if there is one."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint in OUT.")
    ] = False,
) -> None:
    """Convert a transformers checkpoint to FP8, one shard at a time."""
    chosen = _granularity(format, granularity)
    if not has_dependencies():
        fail("quantize", "it needs transformers 5 or later; install octavo[transformers]")
    try:
        if out.is_dir() and Path(model).is_dir() and out.samefile(model):
            fail(
                "quantize",
                "OUT is MODEL's own folder, and the original would be lost; name another",
            )
        check_destination(out, overwrite, "--overwrite replaces its checkpoint")
        is_current = Path.cwd().is_relative_to(out.resolve())
        conversion = Conversion(Source(model), format, chosen, skip or ())
        before = sum(path.stat().st_size for path in conversion.shards.files)
        _convert(conversion, out, overwrite, device)
    except CheckpointError as error:
        fail("quantize", str(error))
    except OSError as error:
        fail("quantize", f"{error.filename or out}: {error.strerror or error}")
    for caveat in conversion.encoder.caveats:
        note(f"Note: {caveat}.")
    if is_current:
        note("Note: the folder is a new one, so a shell that is in it needs `cd .` to see it.")
    after = sum((out / name).stat().st_size for name in weight_files(out))
    note(f"Wrote {out}: {after / 1e6:,.0f} MB of weights, from {before / 1e6:,.0f} MB.")
