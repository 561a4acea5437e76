"""`octavo doctor`."""

from collections.abc import Iterable
from typing import Annotated

import typer

from octavo._bridge.printable import printable
from octavo._tools.cli.terminal import console, print_json
from octavo._tools.doctor.examination import examine

_LABEL_WIDTH = 9


def _print_rows(rows: Iterable[tuple[str, str]]) -> None:
    """A row stays one line, so that a command or a path in it can be copied."""
    output = console()
    for label, text in rows:
        output.print(printable(label.ljust(_LABEL_WIDTH) + text, output.encoding), soft_wrap=True)
    output.print()


def doctor(
    json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check that Octavo can use a GPU here, and say what to do if not.

    The exit status is 0 if it can, and 1 if there is a problem.
    """
    found = examine()
    count = len(found.problems)
    if json:
        print_json(found.as_json())
    else:
        _print_rows(found.facts())
        for problem in found.problems:
            _print_rows([("problem", problem.what), ("remedy", problem.remedy)])
        print(f"{count} problem{'s' * (count > 1)}." if count else "Octavo is ready.")
    raise typer.Exit(1 if count else 0)
