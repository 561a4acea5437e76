"""The squared-ReLU MLPs of an FP8 run: putting them in, switching them, and what they drop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from octavo._layers.plain_sparsity import SquaredReluMLP
from octavo.nn import SparseMLP


@dataclass(frozen=True)
class DroppedShare:
    """Of the non-zero activations, those that 2:4 drops, or would drop."""

    overall: float
    layers: list[float]


def _mlps(model: Module) -> list[SparseMLP]:
    return [module for module in model.modules() if isinstance(module, SparseMLP)]


def use_sparse_mlps(layers: torch.nn.ModuleList) -> None:
    """Replaces the MLPs with `SparseMLP`s, which start dense and keep the parameters."""
    for layer in layers:
        if isinstance(plain := layer.mlp, SquaredReluMLP):
            mlp = SparseMLP(plain.up_proj.in_features, plain.up_proj.out_features, device="meta")
            mlp.load_state_dict(plain.state_dict(), assign=True)
            layer.mlp = mlp


def start_pruning(model: Module) -> None:
    for mlp in _mlps(model):
        mlp.sparse = True


@contextmanager
def counting(model: Module) -> Iterator[list[Tensor]]:
    """Yields each layer's non-zero and dropped activations, to which every call is added."""
    totals = {mlp: torch.zeros(2, dtype=torch.float64) for mlp in _mlps(model)}

    def add(mlp: SparseMLP, *_: object) -> None:
        totals[mlp] += torch.tensor(mlp._totals(), dtype=torch.float64)

    with ExitStack() as hooks:
        for mlp in totals:
            hooks.enter_context(mlp.register_forward_hook(add))
        yield list(totals.values())


def dropped_share(totals: list[Tensor]) -> DroppedShare | None:
    def share(counts: Tensor) -> float:
        return float(counts[1] / counts[0].clamp(min=1))

    if not totals:
        return None
    return DroppedShare(share(torch.stack(totals).sum(0)), list(map(share, totals)))
