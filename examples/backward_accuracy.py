"""Measures a 16-bit forward pass with FP8 gradients on a pretrained model. It runs on the CPU.

    python examples/backward_accuracy.py

1. `linear_cross_entropy` on the model's own head, beside float32.
2. How far the tokens' log-probabilities lie from float32's: in plain bf16, and under two recipes.
3. The loss with which DPO starts, if the reference is the plain bf16 model. It should be ln 2.
"""

import copy
import math

import torch
from torch import Tensor
from torch.nn import Module, functional
from transformers import AutoModelForCausalLM

import emulation
import octavo
from gpt2_accuracy import python_reference, shuffled_sequences

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD_SEQUENCES = 16
DPO_SEQUENCES = 8
DPO_BETA = 0.1


def measure_head(model: Module, sequences: Tensor) -> tuple[float, float, float]:
    """The loss's relative error, and the decibels of dX and dW. The head gets bf16 operands."""
    with torch.no_grad():
        hidden = model.model(sequences).last_hidden_state[:, :-1].flatten(0, 1)
    target = sequences[:, 1:].flatten()
    wide = [each.detach().requires_grad_() for each in (hidden, model.lm_head.weight)]
    narrow = [each.detach().bfloat16().requires_grad_() for each in wide]
    exact = functional.cross_entropy(functional.linear(*wide), target)
    loss = octavo.linear_cross_entropy(*narrow, target)
    gradients = zip(
        torch.autograd.grad(loss, narrow), torch.autograd.grad(exact, wide), strict=True
    )
    dx, dw = (emulation.signal_to_noise(*pair) for pair in gradients)
    return loss.item() / exact.item() - 1, dx, dw


@torch.no_grad()
def log_probabilities(model: Module, sequences: Tensor) -> Tensor:
    """Of each token but the first."""
    losses = [
        functional.cross_entropy(
            model(each[None]).logits[0, :-1].float(), each[1:], reduction="none"
        )
        for each in sequences
    ]
    return -torch.stack(losses)


def dpo_loss(policy: Tensor, reference: Tensor) -> float:
    """The mean over all ordered pairs, since neither text of a pair is the better one."""
    rewards = DPO_BETA * (policy - reference).sum(1)
    margins = (rewards[:, None] - rewards)[~torch.eye(len(rewards), dtype=torch.bool)]
    return -functional.logsigmoid(margins).mean().item()


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sequences = shuffled_sequences(python_reference(), MODEL)
    error, dx, dw = measure_head(model, sequences[:HEAD_SEQUENCES])
    print(f"head: the loss is off by {error:+.4%}, dX has {dx:.1f} dB and dW {dw:.1f} dB")

    sequences = sequences[:DPO_SEQUENCES]
    exact = log_probabilities(model, sequences)
    plain = log_probabilities(model.bfloat16(), sequences)
    print(f"bf16: log-probabilities are off by {(plain - exact).abs().mean():.4f}")
    for recipe in ("backward", "rowwise"):
        found = log_probabilities(
            octavo.convert(copy.deepcopy(model), recipe, force=True), sequences
        )
        print(
            f"{recipe}: log-probabilities are off by {(found - exact).abs().mean():.4f}, and DPO "
            f"starts at {dpo_loss(found, plain):.4f} for ln 2 = {math.log(2):.4f}"
        )


if __name__ == "__main__":
    main()
