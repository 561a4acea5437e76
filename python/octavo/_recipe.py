"""The recipes' names."""

from octavo import _core
from octavo._checks import one_of

RECIPES = dict(_core.Recipe.__members__)


def check_recipe(operation: str, recipe: object) -> None:
    if not isinstance(recipe, str) or recipe not in RECIPES:
        raise ValueError(
            f"octavo.{operation}: recipe is {recipe!r}, but must be {one_of(tuple(RECIPES))}"
        )
