"""The `octavo` command."""

from typing import Annotated

import typer

import octavo
from octavo._cli.advise import advise
from octavo._cli.bench import bench
from octavo._cli.doctor import doctor
from octavo._cli.quantize import quantize
from octavo._cli.train import train

app = typer.Typer(
    help=octavo.__doc__,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


app.command()(train)
app.command()(advise)
app.command()(quantize)
app.command()(bench)
app.command()(doctor)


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
