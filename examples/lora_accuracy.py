"""Tunes a pretrained model with LoRA on real text, in bf16 and with FP8 weights.

    python examples/lora_accuracy.py [--steps N]

It needs transformers and peft, and takes a GPU if there is one. Each model prints its own held-out
loss, so those of Octavo include the noise of an FP8 forward pass.
"""

import argparse
import math

import torch
from transformers import AutoModelForCausalLM

import octavo
from gpt2_accuracy import perplexity, python_reference, shuffled_sequences
from lora_on_fp8 import HELD_OUT, train, with_adapters

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAYS = {
    "bf16": lambda model: model,
    "converted": lambda model: octavo.convert(model, force=True),
    "frozen": octavo.freeze,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sequences = shuffled_sequences(python_reference(), MODEL).to(device)
    held_out, training = sequences[:HELD_OUT], sequences[HELD_OUT:][:steps]
    for name, prepare in WAYS.items():
        torch.manual_seed(0)
        plain = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(device)
        model = with_adapters(prepare(plain))
        train(model, training)
        print(f"{name}: held-out loss {math.log(perplexity(model, held_out)):.4f}", flush=True)


if __name__ == "__main__":
    main()
