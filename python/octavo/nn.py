"""Layers that compute in FP8."""

import torch

from octavo._linear import linear as _linear
from octavo._recipe import check_recipe as _check_recipe

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose products run in FP8. Its parameters and `state_dict` are the same.

    `recipe` is "rowwise" or "tensorwise".
    """

    recipe: str

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
    ) -> None:
        _check_recipe("nn.Linear", recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = recipe

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _linear(input, self.weight, self.bias, recipe=self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"
