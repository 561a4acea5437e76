"""Measures what FP8 does to GPT-2 on real text. It runs on the CPU and needs transformers.

    python examples/gpt2_accuracy.py [--data FILE]

1. The perplexity of the original, of the converted model, and of an emulation in plain PyTorch.
2. Each layer's signal to noise for dX and dW, beside an emulation of torchao's rowwise recipe.
3. Held-out perplexity after the same fine-tuning with and without FP8.

It fails if Octavo and the emulation are more than 0.5% apart in perplexity.
"""

import argparse
import copy
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import emulation
import octavo

MODEL = "openai-community/gpt2"
SEQUENCE_LENGTH = 256
# For perplexity and for signal to noise. A step of fine-tuning takes one.
SEQUENCES_PER_BATCH = 4
LEARNING_RATE = 5e-5
PERPLEXITY_TOLERANCE = 0.005
DECIBEL_TOLERANCE = 2.0


class Perplexities(NamedTuple):
    plain: float
    octavo: float
    emulated: float

    @property
    def gap(self) -> float:
        return abs(self.octavo / self.emulated - 1)


class Decibels(NamedTuple):
    dx: float
    torchao_dx: float
    dw: float
    torchao_dw: float

    @property
    def lag(self) -> float:
        return max(self.torchao_dx - self.dx, self.torchao_dw - self.dw)


class EmulatedConv1D(Module):
    def __init__(self, layer: Conv1D) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        a, b = emulation.output_operands(x, self.weight.T, "rowwise")
        return (a @ b + self.bias).to(x.dtype)


def python_reference() -> str:
    """The language reference that `help()` shows, without the paragraphs that it repeats."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def shuffled_sequences(text: str, model: str = MODEL) -> Tensor:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model).encode(text, verbose=False))
    count = len(tokens) // SEQUENCE_LENGTH
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return tokens[: count * SEQUENCE_LENGTH].view(count, SEQUENCE_LENGTH)[order]


def layers_of(model: Module) -> dict[str, Conv1D]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Conv1D)}


def loss_on(model: Module, batch: Tensor) -> Tensor:
    logits = model(batch, use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def perplexity(model: Module, sequences: Tensor) -> float:
    batches = sequences.split(SEQUENCES_PER_BATCH)
    return math.exp(sum(loss_on(model, b).item() * len(b) for b in batches) / len(sequences))


def perplexities(plain: Module, converted: Module, sequences: Tensor) -> Perplexities:
    emulated = copy.deepcopy(converted)
    for name, layer in layers_of(emulated).items():
        emulated.set_submodule(name, EmulatedConv1D(layer))
    return Perplexities(*(perplexity(model, sequences) for model in (plain, converted, emulated)))


def layer_decibels(x: Tensor, weight: Tensor, gradient: Tensor) -> Decibels:
    """For X [M, K], W [N, K] and G [M, N], against float64."""
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    dx, dw = torch.autograd.grad(octavo.linear(*leaves), leaves, gradient)
    peer_dx = torch.mm(*emulation.input_gradient_operands(gradient, weight, "torchao_rowwise"))
    peer_dw = torch.mm(*emulation.weight_gradient_operands(gradient, x, "torchao_rowwise"))
    exact_dx, exact_dw = gradient.double() @ weight.double(), gradient.double().T @ x.double()
    pairs = (dx, exact_dx), (peer_dx, exact_dx), (dw, exact_dw), (peer_dw, exact_dw)
    return Decibels(*(emulation.signal_to_noise(*pair) for pair in pairs))


def decibels_by_layer(plain: Module, batch: Tensor) -> dict[str, Decibels]:
    """Both recipes get the same operands: those that each layer has in the unconverted model."""
    layers, inputs, outputs = layers_of(plain), {}, {}

    def record(layer: Module, arguments: tuple[Tensor], output: Tensor) -> None:
        inputs[layer], outputs[layer] = arguments[0].detach().flatten(0, -2), output

    hooks = [layer.register_forward_hook(record) for layer in layers.values()]
    loss = loss_on(plain, batch)
    for hook in hooks:
        hook.remove()
    gradients = torch.autograd.grad(loss, [outputs[layer] for layer in layers.values()])
    return {
        name: layer_decibels(inputs[layer], layer.weight.detach().T, gradient.flatten(0, -2))
        for (name, layer), gradient in zip(layers.items(), gradients, strict=True)
    }


def fine_tune(model: Module, sequences: Tensor, learning_rate: float = LEARNING_RATE) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    for batch in sequences.split(1):
        loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def print_perplexities(title: str, result: Perplexities) -> None:
    print(title)
    print(f"  float32   {result.plain:8.3f}")
    print(f"  Octavo    {result.octavo:8.3f}  {result.octavo / result.plain - 1:+.2%} on float32")
    print(f"  emulated  {result.emulated:8.3f}  {result.gap:.2%} from Octavo\n", flush=True)


def print_decibels(title: str, layers: dict[str, Decibels]) -> None:
    print(title)
    print(f"  {'layer':30}{'dX':>9}{'torchao':>9}{'dW':>9}{'torchao':>9}")
    means = Decibels(*torch.tensor(list(layers.values())).mean(0).tolist())
    for name, row in {**layers, "mean": means}.items():
        print(f"  {name:30}" + "".join(f"{value:9.1f}" for value in row))
    behind = [name for name, row in layers.items() if not row.lag <= DECIBEL_TOLERANCE]
    print(f"  More than {DECIBEL_TOLERANCE:g} dB behind: {', '.join(behind) or 'none'}")
    print(f"  Largest lag: {max(row.lag for row in layers.values()):.1f} dB\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a text file; by default, Python's reference")
    parser.add_argument("--held-out", type=int, default=16, help="sequences for perplexity")
    parser.add_argument("--steps", type=int, default=24, help="steps of fine-tuning")
    options = parser.parse_args()
    if min(options.held_out, options.steps) < 1:
        parser.error("--held-out and --steps must be at least 1")
    if options.data and not options.data.is_file():
        parser.error(f"{options.data} is not a file")

    text = options.data.read_text("utf-8", "replace") if options.data else python_reference()
    sequences, needed = shuffled_sequences(text), options.held_out + options.steps
    if len(sequences) < needed:
        parser.error(f"the text is too short for {needed} sequences of {SEQUENCE_LENGTH} tokens")
    held_out, training = sequences[:needed].split([options.held_out, options.steps])

    # Dropout stays off throughout, so that the two models differ in their arithmetic alone.
    plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    # The emulation covers the layers in the blocks, so the head is left alone.
    converted = octavo.convert(
        copy.deepcopy(plain), filter=lambda layer, _: isinstance(layer, Conv1D), force=True
    )

    before = perplexities(plain, converted, held_out)
    print_perplexities(f"Perplexity of {MODEL} on {held_out.numel()} held-out tokens", before)
    batch = held_out[:SEQUENCES_PER_BATCH]
    layers = decibels_by_layer(plain, batch)
    print_decibels(f"Signal to noise in dB, rowwise, on {batch.numel()} tokens", layers)
    for model in (plain, converted):
        fine_tune(model, training)
    after = perplexities(plain, converted, held_out)
    print_perplexities(f"Perplexity after {options.steps} steps of fine-tuning", after)

    if not all(result.gap <= PERPLEXITY_TOLERANCE for result in (before, after)):
        sys.exit(f"Octavo and its emulation are more than {PERPLEXITY_TOLERANCE:.1%} apart.")


if __name__ == "__main__":
    main()
