"""The 2:4 choice and the squared-ReLU MLP in plain PyTorch: stand-ins, baselines and references."""

import math

import torch
from torch import Tensor

from octavo._core import SPARSE_GROUP, SPARSE_KEPT


def prune(x: Tensor) -> Tensor:
    """`x` with zeros where `sparsify` keeps nothing. What stays has its gradient."""
    columns = x.shape[-1]
    keys = x.detach().abs().nan_to_num(math.inf, math.inf)
    keys = torch.nn.functional.pad(keys, (0, -columns % SPARSE_GROUP))
    places = [keys[..., place::SPARSE_GROUP] for place in range(SPARSE_GROUP)]

    def stays(own: int) -> Tensor:
        # The lower index wins a tie.
        losses = [other >= places[own] for other in places[:own]]
        losses += [other > places[own] for other in places[own + 1 :]]
        return torch.stack(losses).sum(0, dtype=torch.uint8) < SPARSE_KEPT

    kept = torch.stack([stays(place) for place in range(SPARSE_GROUP)], -1).flatten(-2)
    return x.where(kept[..., :columns], 0)


class SquaredReluMLP(torch.nn.Module):
    """What a dense `nn.SparseMLP` computes, with its `state_dict`, and at no cost for counting."""

    def __init__(self, features: int, hidden_features: int) -> None:
        super().__init__()
        self.up_proj = torch.nn.Linear(features, hidden_features, bias=False)
        self.down_proj = torch.nn.Linear(hidden_features, features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        rectified = self.up_proj(x).relu()
        # Autocast would widen the square, and a product's backward pass takes longer.
        with torch.autocast(x.device.type, enabled=False):
            squared = rectified.square()
        y: Tensor = self.down_proj(squared)
        return y
