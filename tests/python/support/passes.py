"""Runs both passes of a linear layer or a model, and checks what they give."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import emulation
import octavo
from checks import assert_column_sums, assert_product, assert_same_bits


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    gradient: Tensor

    @classmethod
    def normal(cls, tokens, in_features, out_features, dtype=torch.bfloat16, device="cpu"):
        """`tokens` is a number, or the input's leading dimensions."""
        leading = tokens if isinstance(tokens, tuple) else (tokens,)
        shapes = (
            (*leading, in_features),
            (out_features, in_features),
            (out_features,),
            (*leading, out_features),
        )
        return cls(*(torch.randn(shape, dtype=dtype, device=device) for shape in shapes))

    def to(self, target):
        return Inputs(*(None if tensor is None else tensor.to(target) for tensor in self))


class Results(NamedTuple):
    y: Tensor
    dx: Tensor
    dw: Tensor
    db: Tensor | None = None


class OperatorLog(TorchDispatchMode):
    """Keeps what each call of an operator gave, before autograd drops what nobody needs."""

    def __init__(self):
        super().__init__()
        self.outputs, self.calls = defaultdict(list), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        outputs = operator(*args, **(kwargs or {}))
        self.outputs[operator].append(outputs)
        self.calls.append((operator, args))
        return outputs


def run_function(function, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3] if tensor is not None]
    y = function(*leaves)
    return Results(y.detach(), *torch.autograd.grad(y, leaves, inputs.gradient))


def run(inputs, recipe="rowwise"):
    return run_function(lambda *leaves: octavo.linear(*leaves, recipe=recipe), inputs)


def run_model(model, x):
    """The output, and the gradients of `x` and of each parameter that wants one, by name."""
    leaves = {"x": x, **dict(model.named_parameters())}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    y = model(x)
    gradient = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    gradients = torch.autograd.grad(y, list(leaves.values()), gradient)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def _rows(tensor):
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def assert_matches_emulation(results, inputs, recipe):
    """The emulation runs where `inputs` are."""
    assert results.y.shape == inputs.gradient.shape, f"Y is {results.y.shape}"
    assert results.dx.shape == inputs.x.shape, f"dX is {results.dx.shape}"
    x, weight, gradient = _rows(inputs.x), inputs.weight, _rows(inputs.gradient)
    y, dx = _rows(results.y), _rows(results.dx)
    assert_product(y, *emulation.output_operands(x, weight, recipe), inputs.bias, name="Y")
    assert_product(dx, *emulation.input_gradient_operands(gradient, weight, recipe), name="dX")
    assert_product(results.dw, *emulation.weight_gradient_operands(gradient, x, recipe), name="dW")
    if inputs.bias is not None:
        assert_column_sums(results.db, gradient, "the bias's gradient")


def assert_same_results(actual, expected):
    """Takes what `run` gives, or what `run_model` does."""
    actual, expected = (r._asdict() if isinstance(r, Results) else r for r in (actual, expected))
    assert actual.keys() == expected.keys(), f"{list(actual)} came, not {list(expected)}"
    for name, tensor in expected.items():
        if tensor is not None:
            assert_same_bits(actual[name], tensor, name)


def signal_to_noise(inputs, recipe, device):
    """Of Y, dX and dW beside float64 on the operands as they were, in a tensor of decibels."""
    inputs = inputs._replace(bias=None)
    results = run(inputs.to(device), recipe)
    exact = run_function(torch.nn.functional.linear, inputs.to(torch.float64))
    pairs = zip(results[:3], exact[:3], strict=True)
    return torch.tensor([emulation.signal_to_noise(ours.cpu(), true) for ours, true in pairs])
