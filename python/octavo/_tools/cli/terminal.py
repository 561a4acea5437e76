"""What the commands share. Results go to stdout, and notes and errors to stderr."""

import json
import os
import sys
import time
from collections.abc import Collection
from typing import Annotated, NamedTuple, NoReturn

import typer
from rich.console import Console

from octavo._bridge.checks import one_of
from octavo._bridge.printable import printable
from octavo._layers.recipe import RECIPES

RecipeOption = Annotated[
    str, typer.Option(metavar="NAME", help=f"The FP8 recipe: {', '.join(RECIPES)}.")
]

_SECONDS_FOR_FIRST_RANK = 10


class Launch(NamedTuple):
    rank: int
    ranks: int
    local_rank: int
    """Among the processes on this machine."""
    local_ranks: int


def launch() -> Launch | None:
    """What torchrun has set, or None. RANK alone doesn't count, since schedulers set it too."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    return Launch(*(int(os.environ[name]) for name in names))


def _rank() -> int:
    """This process's rank under torchrun, where only rank 0 prints."""
    place = launch()
    return 0 if place is None else place.rank


def console(*, stderr: bool = False) -> Console:
    """A console that prints strings as they are, so that a path with brackets stays a path."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=_rank() > 0)


def note(message: str) -> None:
    """Prints one line on stderr."""
    errors = console(stderr=True)
    errors.print(printable(message, errors.encoding), soft_wrap=True)


def fail(command: str, message: str) -> NoReturn:
    """Ends the program with one line on stderr and a failing exit code."""
    if rank := _rank():
        # If the first rank fails too, it says why, and torchrun ends this one in the meantime.
        time.sleep(_SECONDS_FOR_FIRST_RANK)
        print(f"octavo {command}: on rank {rank}, {printable(message, 'ascii')}", file=sys.stderr)
    note(f"octavo {command}: {message}")
    raise typer.Exit(1)


def check_option(command: str, name: str, given: str, allowed: Collection[str]) -> None:
    if given not in allowed:
        fail(command, f"{name} is '{given}', but must be {one_of(tuple(allowed))}")


def check_range(command: str, name: str, value: int, most: int) -> None:
    if not 1 <= value <= most:
        fail(command, f"{name} is {value}, but must be 1 to {most}")


def json_text(document: object) -> str:
    return json.dumps(document, indent=2, allow_nan=False)


def print_json(document: object) -> None:
    if _rank() == 0:
        print(json_text(document))
