"""Measures what `octavo quantize` and `octavo.load` do to a real model's perplexity.

    python examples/checkpoint_accuracy.py [MODEL] [--granularity row|tensor|block]

It runs on the CPU, and needs transformers and a model of ordinary linear layers. It fails if Octavo
and an emulation in plain PyTorch are more than 0.5% apart.
"""

import argparse
import subprocess
import sys
import tempfile

import torch
from torch import Tensor
from torch.nn import Linear, Module
from transformers import AutoModelForCausalLM

import emulation
import gpt2_accuracy as measures
import octavo

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANULARITIES: dict[str, emulation.Granularity] = {
    "row": "row",
    "tensor": "tensor",
    "block": (128, 128),
}


class EmulatedLinear(Module):
    def __init__(self, layer: Linear, granularity: emulation.Granularity) -> None:
        super().__init__()
        self.weight = emulation.real_values(emulation.quantize(layer.weight, granularity)).float()
        self.bias = layer.bias
        self.input_granularity = "row" if isinstance(granularity, str) else (1, 128)

    def forward(self, x: Tensor) -> Tensor:
        rounded = emulation.real_values(emulation.quantize(x, self.input_granularity))
        return torch.nn.functional.linear(rounded.float(), self.weight, self.bias)


def emulate(model: Module, granularity: emulation.Granularity, loaded: Module) -> Module:
    """Of the layers that `loaded` has in FP8. A checkpoint leaves some in float."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear) and hasattr(loaded.get_submodule(name), "weight_scale"):
            model.set_submodule(name, EmulatedLinear(layer, granularity))
    return model


def compare(name: str, folder: str, granularity: str, sequences: Tensor) -> measures.Perplexities:
    """`folder` has the FP8 checkpoint of the model of that name."""
    loaded = octavo.load(folder, dtype=torch.float32)
    ours = measures.perplexity(loaded, sequences)
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    original = measures.perplexity(plain, sequences)
    emulated = measures.perplexity(emulate(plain, GRANULARITIES[granularity], loaded), sequences)
    return measures.Perplexities(original, ours, emulated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL, help="a folder, or a name on the hub")
    parser.add_argument("--granularity", choices=GRANULARITIES, default="row")
    parser.add_argument("--sequences", type=int, default=128, help="of Python's language reference")
    options = parser.parse_args()
    if options.sequences < 1:
        parser.error("--sequences must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        command = ["quantize", options.model, folder, "--granularity", options.granularity]
        if subprocess.run([sys.executable, "-m", "octavo", *command], check=False).returncode:
            sys.exit(1)
        text = measures.shuffled_sequences(measures.python_reference(), folder)[: options.sequences]
        result = compare(options.model, folder, options.granularity, text)
    measures.print_perplexities(f"Perplexity of {options.model} on {text.numel()} tokens", result)
    if not result.gap <= measures.PERPLEXITY_TOLERANCE:
        sys.exit(
            f"Octavo and its emulation are more than {measures.PERPLEXITY_TOLERANCE:.1%} apart."
        )


if __name__ == "__main__":
    main()
