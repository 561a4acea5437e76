"""Decoder layers of transformers, Llama's by default, their inputs and their passes in float32."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from octavo._tools.bench.architectures import Architecture
from octavo._tools.bench.suite import Shape, ShapeError

LAYERS = 2
HEADS = 32
KEY_VALUE_HEADS = 8
LLAMA = Architecture("Llama", HEADS, KEY_VALUE_HEADS)
# Rotary positions turn pairs of a head's features.
_WIDTH_MULTIPLE = 2 * HEADS


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    gradient: Tensor
    """Of the last layer's output."""
    cos: Tensor
    sin: Tensor
    mask: Tensor | None = None
    """Without one, attention is causal."""


def check_width(width: int) -> None:
    if width % _WIDTH_MULTIPLE:
        raise ShapeError(f"the width is {width}, but must be a multiple of {_WIDTH_MULTIPLE}")


def attention_weights(width: int) -> int:
    return LLAMA.attention_weights(width)


def operations(shape: Shape, layers: int = LAYERS, architecture: Architecture = LLAMA) -> int:
    """Of the linear layers' three products. Attention isn't counted."""
    batch, length, width, hidden = shape
    weights = architecture.attention_weights(width) + 3 * width * hidden
    return layers * 3 * 2 * batch * length * weights


def randomized(module: Module, norm_weight_offset: float = 0.0) -> Module:
    """In bf16, with weights so large that the residual stream hides no layer's errors."""
    for weight in module.bfloat16().parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        else:
            torch.nn.init.uniform_(weight, 0.5 - norm_weight_offset, 1.5 - norm_weight_offset)
    return module


def _causal_mask(x: Tensor, window: int | None = None) -> Tensor:
    """As transformers makes it for the input `x`: true where a token attends."""
    batch, length, _ = x.shape
    mask = torch.ones(length, length, dtype=torch.bool, device=x.device).tril()
    return (mask if window is None else mask.triu(1 - window)).expand(batch, 1, -1, -1)


def build(
    shape: Shape, device: torch.device, layers: int = LAYERS, architecture: Architecture = LLAMA
) -> tuple[Module, Inputs]:
    batch, length, width, hidden = shape
    config, window = architecture.config(length, width, hidden), architecture.window
    layer_type = () if window is None else ("sliding_attention",)
    with torch.device(device):
        stack = ModuleList(architecture.member("DecoderLayer")(config, i) for i in range(layers))
        x, gradient = (torch.randn(batch, length, width, dtype=torch.bfloat16) for _ in range(2))
        rotary = architecture.member("RotaryEmbedding")(config).to(device)
        cos, sin = rotary(x, torch.arange(length)[None], *layer_type)
    mask = None if window is None or length < window else _causal_mask(x, window)
    inputs = Inputs(x.requires_grad_(), gradient, cos, sin, mask)
    return randomized(stack, architecture.norm_weight_offset), inputs


def run_layer(
    layer: Module, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None
) -> tuple[Tensor, ...]:
    return (layer(x, position_embeddings=(cos, sin), attention_mask=mask),)


def forward(
    stack: Module, inputs: Inputs, run: Callable[..., tuple[Tensor, ...]] = run_layer
) -> Tensor:
    x = inputs.x
    for layer in stack.children():
        (x,) = run(layer, x, inputs.cos, inputs.sin, inputs.mask)
    return x


def float32_passes(stack: Module, inputs: Inputs) -> tuple[Tensor, ...]:
    """The output, then the gradients of the input and of each parameter that has one."""
    stack = copy.deepcopy(stack).float()
    outputs, x_gradients = [], []
    # Without a mask, attention with grouped heads stores all its scores if they are in float32.
    mask = (_causal_mask(inputs.x) if inputs.mask is None else inputs.mask)[:1]
    # A sequence at a time, to save memory.
    for x, gradient in zip(inputs.x.detach().split(1), inputs.gradient.split(1), strict=True):
        x = x.float().requires_grad_()
        y = forward(stack, Inputs(x, gradient, inputs.cos.float(), inputs.sin.float(), mask))
        y.backward(gradient.float())
        outputs.append(y.detach())
        x_gradients.append(_gradient(x))
    trained = (each for each in stack.parameters() if each.requires_grad)
    return torch.cat(outputs), torch.cat(x_gradients), *map(_gradient, trained)


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
