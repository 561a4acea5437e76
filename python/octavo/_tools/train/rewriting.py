"""The runs of `--graph`: compiling the decoder layers, and what became of their products."""

from dataclasses import dataclass

import torch

import octavo
from octavo._tools.delayed_linear import PRODUCTS_IN_A_STEP, DelayedLinear
from octavo._tools.train.model import LanguageModel
from octavo._tools.train.settings import Settings


@dataclass(frozen=True)
class Products:
    """Counts of the matrix products in one step, over all decoder layers."""

    of_linear_layers: int
    rewritten: int


def count_products(model: LanguageModel, settings: Settings) -> Products:
    """Counts by tracing the first layer, since all are alike. Nothing is run."""
    device = model.rotations.device
    x = torch.empty(settings.batch, settings.context, settings.width, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        traced = octavo.graph.rewrite(model.layers[0], (x.requires_grad_(), model.rotations, None))
    linear_layers = sum(isinstance(module, DelayedLinear) for module in model.modules())
    rewritten = sum(row.rewritten for row in traced.report)
    return Products(PRODUCTS_IN_A_STEP * linear_layers, settings.layers * rewritten)


def compile_layers(model: LanguageModel) -> None:
    """Compiles the layers, which share the code. Without FP8, the backend is plain Inductor."""
    torch.compiler.reset()
    for layer in model.layers:
        layer.compile(backend="octavo", fullgraph=True, dynamic=False, options={"strict": True})
