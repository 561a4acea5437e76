"""Compares `octavo.optim.AdamW` on bf16 weights with PyTorch's AdamW on bf16 and on float32.

    python examples/optimizer_accuracy.py

Each run trains the byte-level model of `octavo train` on the first half of Python's standard
library, then fine-tunes it at 2e-5 with a new optimizer on the second half, in capitals. Products
are not FP8, so only the weights and the optimizer differ. It takes minutes on a GPU. On a CPU, try
`--width 64 --layers 2 --batch 8 --context 64`.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import octavo
from octavo._tools.train.corpus import Corpus
from octavo._tools.train.model import LanguageModel
from octavo._tools.train.settings import Settings
from octavo._tools.train.text import Text, read_text

RUNS = {
    "torch, float32 weights": (torch.optim.AdamW, torch.float32),
    "torch, bf16 weights": (torch.optim.AdamW, torch.bfloat16),
    "octavo, bf16 weights": (octavo.optim.AdamW, torch.bfloat16),
}
TUNING_RATE = 2e-5


def loss_of(model: LanguageModel, windows: Tensor) -> Tensor:
    """A CPU multiplies bf16 slowly, so there each pass widens the weights."""
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=windows.is_cuda):
        weights = {} if windows.is_cuda else {k: v.float() for k, v in model.named_parameters()}
        logits = torch.func.functional_call(model, weights, windows[:, :-1])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def train(
    model: LanguageModel,
    optimizer: torch.optim.Optimizer,
    corpus: Corpus,
    rate: Callable[[int], float],
) -> float:
    """Returns the validation loss."""
    for step, windows in enumerate(corpus.training_batches(), start=1):
        loss_of(model, windows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        total = sum(loss_of(model, batch) * len(batch) for batch in corpus.validation_batches())
    return float(total) / len(corpus.validation)


def compare(text: Text, settings: Settings, device: torch.device) -> dict[str, tuple[float, float]]:
    """Each run's loss after training, and after fine-tuning."""
    half = len(text.content) // 2
    first = Corpus(replace(text, content=text.content[:half]), settings, device)
    tuning = replace(settings, steps=settings.steps // 2)
    second = Corpus(replace(text, content=text.content[half:].upper()), tuning, device)
    losses = {}
    for name, (kind, dtype) in RUNS.items():
        model = LanguageModel(settings, device).to(dtype)
        losses[name] = (
            train(model, kind(model.parameters()), first, settings.learning_rate),
            train(model, kind(model.parameters()), second, lambda _: TUNING_RATE),
        )
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    sizes = {"width": 512, "layers": 4, "steps": 600, "batch": 32, "context": 256, "seeds": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--data", type=Path, help="a text file or folder to use instead")
    options = vars(parser.parse_args())
    text = read_text(options.pop("data"))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    seeds = range(options.pop("seeds"))
    settings = Settings(**options, max_validation_tokens=32 * options["batch"] * options["context"])
    results = [compare(text, replace(settings, seed=seed), device) for seed in seeds]
    for phase, title in enumerate(["trained", "fine-tuned"]):
        print(f"{title}: validation loss by seed, and the mean beside float32's")
        means = {name: statistics.mean(each[name][phase] for each in results) for name in RUNS}
        for name, mean in means.items():
            by_seed = " ".join(f"{each[name][phase]:.4f}" for each in results)
            print(f"  {name:24}{by_seed}  {mean / next(iter(means.values())) - 1:+.2%}")


if __name__ == "__main__":
    main()
