"""Runs both passes of a fused block, and of the separate operations that it stands for."""

import functools
from typing import NamedTuple

import torch
from torch.nn import functional

import emulation
import octavo
from octavo import _fused

EPSILON = 1e-5
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def _widened(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


class Block(NamedTuple):
    """Projections, or with an activation a gated MLP. Its tensors are passed by name."""

    widths: tuple[int, ...]
    activation: str | None = None
    normalized: bool = True
    biased: bool = True
    weight_offset: float = 0.0

    def tensors(self, tokens, features, dtype=torch.bfloat16, device="cpu"):
        leading = tokens if isinstance(tokens, tuple) else (tokens,)
        tensors = {"x": torch.randn(*leading, features) * torch.randn(*leading, 1).div(2).exp2()}
        if self.normalized:
            tensors["norm"] = 1 - self.weight_offset + torch.randn(features) / 4
        for layer, width in enumerate(self.widths):
            reads = self.widths[0] if self.activation and layer == 2 else features
            tensors[f"w{layer}"] = torch.randn(width, reads) / max(reads, 1) ** 0.5
            if self.biased:
                tensors[f"b{layer}"] = torch.randn(width) / 4
        return {name: t.to(device, dtype).requires_grad_() for name, t in tensors.items()}

    def _parameters(self, tensors):
        layers = range(len(self.widths))
        return [tensors[f"w{i}"] for i in layers], [tensors.get(f"b{i}") for i in layers]

    def fused(self, tensors, recipe="rowwise"):
        arguments = tensors["x"], *self._parameters(tensors)
        norm = None
        if self.normalized:
            norm = _fused.Norm(tensors["norm"], EPSILON, self.weight_offset)
        if self.activation is None:
            return _fused.project(*arguments, norm=norm, recipe=recipe)
        return (_fused.gated_mlp(*arguments, norm=norm, activation=self.activation, recipe=recipe),)

    def unfused(self, tensors, recipe=None):
        """Rounds where the fused block does. Without a recipe, the layers are PyTorch's."""
        linear = functools.partial(octavo.linear, recipe=recipe) if recipe else functional.linear
        x = tensors["x"]
        if self.normalized:
            weight = _widened(tensors["norm"]) + self.weight_offset
            x = functional.rms_norm(_widened(x), weight.shape, weight, EPSILON).to(x.dtype)
        layers = list(zip(*self._parameters(tensors), strict=True))
        if self.activation is None:
            return tuple(linear(x, *layer) for layer in layers)
        gate, up = (linear(x, *layer) for layer in layers[:2])
        product = ACTIVATIONS[self.activation](_widened(gate)) * _widened(up)
        return (linear(product.to(gate.dtype), *layers[2]),)

    def exact(self, tensors):
        wide = {name: t.detach().cpu().double().requires_grad_() for name, t in tensors.items()}
        return both_passes(self.unfused, wide)


QKV = Block((136, 40, 24))
MLP = Block((264, 264, 72), "silu")
BLOCKS = [QKV, MLP]


def gradient_for(y, position):
    """The same in every dtype."""
    generator = torch.Generator().manual_seed(position)
    return (torch.randint(-64, 65, y.shape, generator=generator) / 32).to(y)


def both_passes(function, tensors, *arguments):
    """The outputs, and the gradient of each tensor that wants one, by name."""
    ys = function(tensors, *arguments)
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    used = [(y, gradient_for(y, i)) for i, y in enumerate(ys) if y.requires_grad]
    outputs, incoming = zip(*used, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), incoming)
    results = {f"y{i}": y.detach() for i, y in enumerate(ys)}
    return results | dict(zip(leaves, gradients, strict=True))


def assert_close(actual, expected, decibels):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, f"{name} is {actual[name].shape}"
        if not torch.equal(actual[name].cpu().double(), wanted.cpu().double()):
            found = emulation.signal_to_noise(actual[name].cpu(), wanted.cpu())
            assert found >= decibels, f"{name} has {found:.1f} dB, but should have {decibels}"
