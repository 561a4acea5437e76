"""Layers that compute in FP8."""

import torch

from octavo import _bypass, _fused
from octavo._checks import one_of as _one_of
from octavo._linear import linear as _linear
from octavo._recipe import check_recipe as _check_recipe

__all__ = ["GatedMLP", "Linear"]


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose products run in FP8. Its parameters and `state_dict` are the same.

    `recipe` is "rowwise", "tensorwise" or "blockwise".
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
        if isinstance(input, _bypass.Projected):
            return input.output_of(self)
        return _linear(input, self.weight, self.bias, recipe=self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"


_bypass.KNOWN_FORWARDS[Linear] = Linear.forward


class GatedMLP(torch.nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` as one fused FP8 operation.

    `activation` is "silu", "gelu" or "gelu_tanh". While a child is hooked, wrapped, reverted or of
    another recipe than the others, the three are called one by one.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "silu",
        recipe: str = "rowwise",
    ) -> None:
        _check_recipe("nn.GatedMLP", recipe)
        if not isinstance(activation, str) or activation not in _fused.ACTIVATIONS:
            raise ValueError(
                f"octavo.nn.GatedMLP: activation is {activation!r}, but must be "
                f"{_one_of(tuple(_fused.ACTIVATIONS))}"
            )
        super().__init__()
        self.activation = activation
        self.gate_proj = Linear(features, hidden_features, bias, device, dtype, recipe=recipe)
        self.up_proj = Linear(features, hidden_features, bias, device, dtype, recipe=recipe)
        self.down_proj = Linear(hidden_features, features, bias, device, dtype, recipe=recipe)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parameters = _bypass.parameters_of((self.gate_proj, self.up_proj, self.down_proj))
        if not _bypass.runs_fused(self, parameters is not None) or parameters is None:
            activated = _fused.ACTIVATIONS[self.activation](self.gate_proj(x))
            y: torch.Tensor = self.down_proj(activated * self.up_proj(x))
            return y
        weights, biases, recipe = parameters
        return _fused.gated_mlp(
            x, weights, biases, norm=None, activation=self.activation, recipe=recipe
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
