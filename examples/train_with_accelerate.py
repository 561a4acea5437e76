"""Trains a small Llama in FP8 with Accelerate, under DDP or FSDP2.

    accelerate launch examples/train_with_accelerate.py
    accelerate launch --use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP \\
        examples/train_with_accelerate.py

It needs transformers and accelerate. The text is Python's language reference, as bytes.
"""

import argparse
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import octavo

CONTEXT = 64
BATCH = 4


def build_model(width: int) -> LlamaForCausalLM:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))


def sequences() -> torch.Tensor:
    text = torch.tensor(list("".join(topics.values()).encode()))
    return text.unfold(0, CONTEXT, CONTEXT)


def train(accelerator: Accelerator, width: int, steps: int) -> list[float]:
    torch.manual_seed(0)
    # A model this small would gain nothing, and so is converted only by force.
    model = octavo.convert(build_model(width), force=True)
    if accelerator.is_fsdp2:
        octavo.distributed.enable_fp8_all_gather(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    loader = DataLoader(sequences(), BATCH, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    losses = []
    for _, batch in zip(range(steps), loader, strict=False):
        loss = model(batch, labels=batch, use_cache=False).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    # Octavo takes the place of mixed_precision="fp8". The layers that it leaves run in bf16.
    accelerator = Accelerator(mixed_precision="bf16")
    losses = train(accelerator, options.width, options.steps)
    accelerator.print(
        f"Loss at first: {losses[0]:.3f}. After {len(losses)} steps: {losses[-1]:.3f}"
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
