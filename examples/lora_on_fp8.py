"""Trains LoRA adapters on an FP8 checkpoint, with no wider copy of its weights.

    octavo quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-fp8
    python examples/lora_on_fp8.py smol-fp8 --out smol-lora

It needs transformers and peft, and takes a GPU if there is one. The text is Python's language
reference. `peft.PeftModel.from_pretrained(octavo.load("smol-fp8"), "smol-lora")` brings both back.
"""

import argparse

import peft
import torch
from torch import Tensor
from torch.nn import Module

import octavo
from gpt2_accuracy import loss_on, perplexity, python_reference, shuffled_sequences

HELD_OUT = 8


def with_adapters(model: Module, rank: int = 16) -> peft.PeftModel:
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))


def train(model: Module, sequences: Tensor, learning_rate: float = 1e-3) -> None:
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, learning_rate)
    for batch in sequences.split(1):
        loss_on(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="in FP8: a folder, or a name on the hub")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--out", help="a folder for the adapters")
    options = parser.parse_args()

    # Most CPUs are slow in bfloat16.
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    torch.manual_seed(0)
    model = with_adapters(octavo.load(options.checkpoint, device=device, dtype=dtype))
    sequences = shuffled_sequences(python_reference(), options.checkpoint).to(device)
    held_out, training = sequences[:HELD_OUT], sequences[HELD_OUT:][: options.steps]

    print(f"Held-out perplexity before: {perplexity(model, held_out):.2f}", flush=True)
    train(model, training)
    print(f"After {len(training)} steps: {perplexity(model, held_out):.2f}")
    if options.out:
        model.save_pretrained(options.out)


if __name__ == "__main__":
    main()
