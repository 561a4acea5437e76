"""One training run, in bf16 or in FP8, and what is measured of it."""

import gc
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

import octavo
from octavo._bridge.gathered import RECIPE as GATHERED_RECIPE
from octavo._tools.delayed_linear import use_delayed_linears
from octavo._tools.train import pruning, rewriting, sharding
from octavo._tools.train.corpus import Corpus
from octavo._tools.train.error import TrainingError
from octavo._tools.train.model import LanguageModel, OnImbalance
from octavo._tools.train.settings import Settings

Precision = Literal["bf16", "FP8"]
OnProgress = Callable[[int, float], None]
"""Is told how many steps are done, and the last one's loss."""

_BETAS = 0.9, 0.95
_MAX_GRADIENT_NORM = 1.0
_BALANCING_WEIGHT = 0.01
_MAX_UNTIMED_STEPS = 10
# Reading a loss makes the host wait for the GPU, which then waits for the host.
_GPU_STEPS_BETWEEN_READS = 10


@dataclass(frozen=True)
class Run:
    validation_loss: float
    tokens_per_second: float
    peak_memory_bytes: int | None
    """None on a CPU, where PyTorch keeps no count and both runs share the process's peak."""
    training_losses: list[float]
    dropped_share: pruning.DroppedShare | None = None
    """Over the validation text, in an FP8 run with squared ReLU."""
    products: rewriting.Products | None = None
    """In an FP8 run under the rewriter."""


def untimed_steps(settings: Settings) -> int:
    """The number of warm-up steps, which load kernels and fill the allocator's cache."""
    return min(_MAX_UNTIMED_STEPS, settings.steps // 2)


def build_model(settings: Settings, precision: Precision, device: torch.device) -> LanguageModel:
    model = LanguageModel(settings, device)
    if precision == "bf16":
        return model
    if settings.graph:
        use_delayed_linears(model.layers)
        return model
    if settings.optimizer == "octavo":
        model.bfloat16()
    pruning.use_sparse_mlps(model.layers)
    # A head of bytes has too few logits to gain from fusing with its loss.
    return octavo.convert(
        model, settings.recipe, filter=lambda layer, _: layer is not model.lm_head, force=True
    )


def _build_optimizer(
    model: LanguageModel, settings: Settings, precision: Precision
) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    if precision == "FP8" and settings.optimizer == "octavo":
        return octavo.optim.AdamW(groups, betas=_BETAS, seed=settings.seed)
    return torch.optim.AdamW(groups, betas=_BETAS, fused=True)


def _loss(model: LanguageModel, windows: Tensor, on_imbalance: OnImbalance = None) -> Tensor:
    with torch.autocast(windows.device.type, torch.bfloat16):
        logits = model(windows[:, :-1], on_imbalance)
    return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def _take_step(
    model: LanguageModel,
    optimizer: torch.optim.Optimizer,
    windows: Tensor,
    learning_rate: float,
    weight: float = 1.0,
) -> Tensor:
    """Returns the cross-entropy alone, times `weight`."""
    imbalances: list[Tensor] = []
    loss = _loss(model, windows, imbalances.append)
    if weight != 1:
        loss = loss * weight
    balancing = weight * _BALANCING_WEIGHT
    (loss + balancing * torch.stack(imbalances).mean() if imbalances else loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM, foreach=True)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _finite(loss: float, what: str) -> float:
    if not math.isfinite(loss):
        raise TrainingError(f"the {what} is {loss}; try another --seed or a larger --batch")
    return loss


def _fit(
    model: LanguageModel,
    corpus: Corpus,
    settings: Settings,
    precision: Precision,
    on_progress: OnProgress,
) -> tuple[list[float], float]:
    """Returns each step's loss, and the tokens a second."""
    optimizer = _build_optimizer(model, settings, precision)
    untimed = untimed_steps(settings)
    between_reads = _GPU_STEPS_BETWEEN_READS if corpus.training.is_cuda else 1
    losses: list[float] = []
    unread: list[Tensor] = []
    started = time.perf_counter()
    for step, windows in enumerate(corpus.training_batches(), start=1):
        if step - 1 == settings.dense_steps:
            pruning.start_pruning(model)
        own, weight = sharding.own_part(windows) if settings.ranks else (windows, 1.0)
        unread.append(_take_step(model, optimizer, own, settings.learning_rate(step), weight))
        # A read waits for all the work so far, so the clock starts and stops just after one.
        if step % between_reads == 0 or step in (untimed, settings.steps):
            recent = torch.stack(unread)
            for loss in (sharding.mean_over_ranks(recent) if settings.ranks else recent).tolist():
                losses.append(_finite(loss, f"{precision} loss at step {len(losses) + 1}"))
            unread.clear()
            on_progress(step, losses[-1])
        if step == untimed:
            started = time.perf_counter()
    seconds = time.perf_counter() - started
    return losses, (settings.steps - untimed) * settings.step_tokens / seconds


@torch.no_grad()
def _validation_loss(model: LanguageModel, corpus: Corpus) -> float:
    """Every rank evaluates the whole validation set, so that FSDP2's collectives match."""
    sums = [_loss(model, windows) * len(windows) for windows in corpus.validation_batches()]
    return torch.stack(sums).sum().item() / len(corpus.validation)


def _peak_memory_bytes(settings: Settings, device: torch.device) -> int:
    peak = torch.cuda.max_memory_allocated(device)
    return sharding.largest_over_ranks(peak, device) if settings.ranks else peak


def train(corpus: Corpus, settings: Settings, precision: Precision, on_progress: OnProgress) -> Run:
    """Trains a new model on the corpus's device. Nothing of an earlier run counts towards it."""
    device = corpus.training.device
    on_gpu = device.type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
    model = build_model(settings, precision, device)
    if settings.ranks:
        if precision == "FP8" and settings.recipe == GATHERED_RECIPE:
            octavo.distributed.enable_fp8_all_gather(model)
        sharding.shard(model, model.rotations.device)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    products = None
    if settings.graph:
        products = rewriting.count_products(model, settings) if precision == "FP8" else None
        rewriting.compile_layers(model)
    losses, tokens_per_second = _fit(model, corpus, settings, precision, on_progress)
    # Compiling for validation would take longer than it saves.
    uncompiled = torch.compiler.set_stance("force_eager") if settings.graph else nullcontext()
    with uncompiled, pruning.counting(model) as totals:
        validation_loss = _validation_loss(model.eval(), corpus)
    return Run(
        validation_loss=_finite(validation_loss, f"{precision} validation loss"),
        tokens_per_second=tokens_per_second,
        peak_memory_bytes=_peak_memory_bytes(settings, device) if on_gpu else None,
        training_losses=losses,
        dropped_share=pruning.dropped_share(totals),
        products=products,
    )
