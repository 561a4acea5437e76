"""Checks that the layers of experts share."""

from torch import Tensor

from octavo import _core
from octavo._bridge.checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, one_of

MAX_EXPERTS: int = _core.MAX_GROUPS
_RECIPES = ("rowwise", "blockwise", "backward")


def check_recipe(operation: str, recipe: object) -> None:
    if not isinstance(recipe, str) or recipe not in _RECIPES:
        raise ValueError(
            f"octavo.{operation}: recipe is {recipe!r}, but for experts it must be "
            f"{one_of(_RECIPES)}"
        )


def check_expert_count(operation: str, count: int) -> None:
    if not 1 <= count <= MAX_EXPERTS:
        advice = "; divide them among several layers" if count > MAX_EXPERTS else ""
        raise ValueError(
            f"octavo.{operation}: there are {count} experts, but there must be 1 to "
            f"{MAX_EXPERTS}{advice}"
        )


def check_choices(operation: str, x: Tensor, indices: Tensor, weights: Tensor) -> None:
    check_tensor(operation, "x", x, FLOAT_DTYPES)
    check_tensor(operation, "indices", indices, INDEX_DTYPES)
    check_tensor(operation, "weights", weights, FLOAT_DTYPES)
    shape = indices.shape
    if x.ndim != 2 or len(shape) != 2 or shape[0] != x.shape[0] or weights.shape != shape:
        raise ValueError(
            f"octavo.{operation}: x is {list(x.shape)}, indices is {list(shape)} and weights is "
            f"{list(weights.shape)}, but x must be [tokens, features], and the others "
            "[tokens, experts_per_token]"
        )
