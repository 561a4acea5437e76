"""The `octavo` command."""

from typing import Annotated

import typer

import octavo
from octavo._tools.cli.advise import advise
from octavo._tools.cli.bench import bench
from octavo._tools.cli.doctor import doctor
from octavo._tools.cli.quantize import quantize
from octavo._tools.cli.train import train

app = typer.Typer(
    help=octavo.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


for command in train, advise, quantize, bench, doctor:
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"octavo {octavo.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="octavo")
