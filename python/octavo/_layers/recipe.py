"""The recipes' names, and the tensors in which the core saves what a recipe needs later."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge.checks import check_choice

RECIPES = dict(_core.Recipe.__members__)


def check_recipe(operation: str, recipe: object) -> None:
    check_choice(operation, "recipe", recipe, RECIPES)


class BlockShape(NamedTuple):
    """As in the core's layers/saved.h."""

    recipe: _core.Recipe
    rows: int
    features: int
    groups: int | None
    widths: tuple[int, ...]
    is_mlp: bool
    has_norm: bool
    is_frozen: bool
    saves_input: bool
    recasts_input: bool = False
    is_centered: bool = False
    is_joined: bool = False
    ranks: tuple[int, ...] = ()
    """Of each layer's adapter, or 0. Empty if none has one."""

    def empty_saved(self, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The codes and the scales."""
        codes, scales = _core.saved_sizes(self, type(like) is not Tensor)
        has_codes = self.saves_input and not self.recasts_input
        has_scales = self.has_norm or len(self.ranks) > 0 or not self.is_frozen
        return (
            like.new_empty(codes, dtype=torch.float8_e4m3fn) if has_codes else None,
            like.new_empty(scales, dtype=torch.float32) if has_scales else None,
        )

    def with_saved(self, out: Any) -> tuple["BlockShape", Tensor | None, Tensor | None]:
        """For the core. A hook on saved tensors may have laid them out anew."""
        codes, scales = out.codes, out.scales
        return (
            self,
            None if codes is None else codes.contiguous(),
            None if scales is None else scales.contiguous(),
        )
