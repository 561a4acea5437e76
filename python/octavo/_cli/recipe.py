"""The `--recipe` option of the commands that take one recipe."""

from typing import Annotated

import typer

from octavo._checks import one_of
from octavo._cli.terminal import fail
from octavo._recipe import RECIPES

RecipeOption = Annotated[
    str, typer.Option(metavar="NAME", help=f"The FP8 recipe: {', '.join(RECIPES)}.")
]


def check_recipe_option(command: str, recipe: str) -> None:
    if recipe not in RECIPES:
        fail(command, f"--recipe is '{recipe}', but must be {one_of(tuple(RECIPES))}")
