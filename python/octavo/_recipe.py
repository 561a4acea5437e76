"""The recipes' names, and what each saves for the backward pass."""

import torch
from torch import Tensor

from octavo import _core
from octavo._checks import check_choice
from octavo._granularity import scale_shape
from octavo._layout import aligned_length

RECIPES = dict(_core.Recipe.__members__)
_BLOCK = 128


def check_recipe(operation: str, recipe: object) -> None:
    check_choice(operation, "recipe", recipe, RECIPES)


def empty_scale(like: Tensor, rows: int, columns: int, recipe: str, groups: int = 0) -> Tensor:
    """For a weight, a stack of `groups` weights, or an input as it is saved."""
    shape: tuple[int, ...]
    if recipe == "blockwise":
        down, across = scale_shape((rows, columns), (_BLOCK, _BLOCK))
        # The core ignores a spare row. torch.compile would make one row a case of its own.
        shape = torch.sym_max(down, 2), across
    else:
        shape = rows if recipe == "rowwise" else 1, 1
    return like.new_empty(size=(groups, *shape) if groups else shape, dtype=torch.float32)


def empty_saved_input(
    like: Tensor, rows: int, columns: int, recipe: str, groups: int = 0
) -> tuple[Tensor, Tensor]:
    """Codes and scales."""
    if recipe == "blockwise":
        # The core's `Groups::most_tiles`, which can't take a symbolic size. The core checks it.
        padded_rows = (rows // _BLOCK + groups + 1) * _BLOCK
        # These serve dW alone, so they lie as it reads them. Without groups there is always a gap
        # between columns, or torch.compile would make token counts without one a case of their own.
        strides = 1, padded_rows
        rows = padded_rows if groups else rows
    else:
        strides = aligned_length(columns), 1
    codes = like.new_empty_strided((rows, columns), strides, dtype=torch.float8_e4m3fn)
    return codes, empty_scale(like, rows, columns, recipe)
