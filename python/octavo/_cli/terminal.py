"""What every command prints: results on stdout, notes and errors on stderr."""

import json
from typing import NoReturn

import typer
from rich.console import Console

from octavo._printable import printable


def console(*, stderr: bool = False) -> Console:
    """A console that prints strings as they are, so that a path with brackets stays a path."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def note(message: str) -> None:
    """Prints one line on stderr."""
    errors = console(stderr=True)
    errors.print(printable(message, errors.encoding), soft_wrap=True)


def fail(command: str, message: str) -> NoReturn:
    """Ends the program with one line on stderr and a failing exit code."""
    note(f"octavo {command}: {message}")
    raise typer.Exit(1)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))
