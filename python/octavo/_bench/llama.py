"""Decoder layers of transformers' Llama with their inputs, and their passes in float32."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from octavo._bench.suite import Shape

LAYERS = 2
HEADS = 32
KEY_VALUE_HEADS = 8


@dataclass(frozen=True)
class Inputs:
    x: Tensor
    gradient: Tensor
    """Of the last layer's output."""
    cos: Tensor
    sin: Tensor


def operations(shape: Shape) -> int:
    """Of the linear layers' three products. Attention isn't counted."""
    batch, length, width, hidden = shape
    weights = 2 * width * (width + width * KEY_VALUE_HEADS // HEADS) + 3 * width * hidden
    return LAYERS * 3 * 2 * batch * length * weights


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
    # Large enough that the residual stream does not hide the errors of the layers.
    for weight in stack.parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        else:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return stack.bfloat16(), Inputs(x.requires_grad_(), gradient, cos, sin)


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
    """The output, then the gradients of the input and of each parameter."""
    stack = copy.deepcopy(stack).float()
    outputs, x_gradients = [], []
    # A sequence at a time, because attention in float32 stores its matrix of scores.
    for x, gradient in zip(inputs.x.detach().split(1), inputs.gradient.split(1), strict=True):
        x = x.float().requires_grad_()
        y = forward(stack, Inputs(x, gradient, inputs.cos.float(), inputs.sin.float()))
        y.backward(gradient.float())
        outputs.append(y.detach())
        x_gradients.append(_gradient(x))
    return torch.cat(outputs), torch.cat(x_gradients), *map(_gradient, stack.parameters())


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
