"""Decoder layers of transformers' Llama with their inputs, and their passes in float32."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from octavo._bench.suite import Shape, ShapeError

LAYERS = 2
HEADS = 32
KEY_VALUE_HEADS = 8
# Rotary positions turn pairs of a head's features.
_WIDTH_MULTIPLE = 2 * HEADS


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    gradient: Tensor
    """Of the last layer's output."""
    cos: Tensor
    sin: Tensor


def check_width(width: int) -> None:
    if width % _WIDTH_MULTIPLE:
        raise ShapeError(f"the width is {width}, but must be a multiple of {_WIDTH_MULTIPLE}")


def attention_weights(width: int) -> int:
    return 2 * width * (width + width * KEY_VALUE_HEADS // HEADS)


def operations(shape: Shape) -> int:
    """Of the linear layers' three products. Attention isn't counted."""
    batch, length, width, hidden = shape
    weights = attention_weights(width) + 3 * width * hidden
    return LAYERS * 3 * 2 * batch * length * weights


def randomized(module: Module) -> Module:
    """In bf16, with weights so large that the residual stream hides no layer's errors."""
    for weight in module.bfloat16().parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
        else:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return module


def build(shape: Shape, device: torch.device, layers: int = LAYERS) -> tuple[Module, Inputs]:
    batch, length, width, hidden = shape
    llama = import_module("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_VALUE_HEADS,
        max_position_embeddings=length,
        attn_implementation="sdpa",
    )
    with torch.device(device):
        stack = ModuleList(llama.LlamaDecoderLayer(config, index) for index in range(layers))
        x, gradient = (torch.randn(batch, length, width, dtype=torch.bfloat16) for _ in range(2))
        cos, sin = llama.LlamaRotaryEmbedding(config).to(device)(x, torch.arange(length)[None])
    return randomized(stack), Inputs(x.requires_grad_(), gradient, cos, sin)


def run_layer(layer: Module, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Without a mask, attention is causal."""
    return (layer(x, position_embeddings=(cos, sin)),)


def forward(
    stack: Module, inputs: Inputs, run: Callable[..., tuple[Tensor, ...]] = run_layer
) -> Tensor:
    x = inputs.x
    for layer in stack.children():
        (x,) = run(layer, x, inputs.cos, inputs.sin)
    return x


def float32_passes(stack: Module, inputs: Inputs) -> tuple[Tensor, ...]:
    """The output, then the gradients of the input and of each parameter that has one."""
    stack = copy.deepcopy(stack).float()
    outputs, x_gradients = [], []
    # A sequence at a time, because attention in float32 stores its matrix of scores.
    for x, gradient in zip(inputs.x.detach().split(1), inputs.gradient.split(1), strict=True):
        x = x.float().requires_grad_()
        y = forward(stack, Inputs(x, gradient, inputs.cos.float(), inputs.sin.float()))
        y.backward(gradient.float())
        outputs.append(y.detach())
        x_gradients.append(_gradient(x))
    trained = (each for each in stack.parameters() if each.requires_grad)
    return torch.cat(outputs), torch.cat(x_gradients), *map(_gradient, trained)


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
