"""What every command prints: results on stdout, notes and errors on stderr."""

import json
import sys
import time
from typing import NoReturn

import typer
from rich.console import Console

from octavo._launch import launch
from octavo._printable import printable

_SECONDS_FOR_FIRST_RANK = 10


def _rank() -> int:
    """Under torchrun, only the first prints."""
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


def print_json(document: object) -> None:
    if _rank() == 0:
        print(json.dumps(document, indent=2, allow_nan=False))
