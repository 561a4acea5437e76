"""Converts a tiny model of each causal type, and compares both passes with the plain model's.

A model is "whole" if every FP8 layer in it is fused with something, and each of its blocks leaves
PyTorch at most three elementwise operators going forward. Given labels, its loss is "fused"
if that runs as `linear_cross_entropy` and the logits are never computed.
"""

import contextlib
import copy
import importlib
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import octavo
from forks import Result, argument_parser, described, run_all, word_of
from tiny_models import tiny_model

OTHER_TYPES = ("vit", "bert", "whisper")
MAX_ELEMENTWISE = 3
# Fusing moves a few roundings. A wrong formula costs far more.
_MAX_LOSS_DB = 5.0
_ENOUGH_DB = 25.0
_SEEDS = 3
# Logits in bf16 move a loss by less than this share, and two e4m3 operands leave at least 18 dB.
_LOSS_ERROR = 2.0**-7
_HEAD_DB = 18.0
_REDUCTIONS = ("mean", "native_layer_norm", "_fused_rms_norm", "cat", "_to_copy")


class ElementwiseCounter(TorchDispatchMode):
    """PyTorch's passes over activations of at least `width` features a token."""

    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []
        self._least = tokens * width

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        name = operator.overloadpacket.__name__
        is_pass = torch.Tag.pointwise in operator.tags or name in _REDUCTIONS
        tensors = (each for each in (result, *args) if isinstance(each, Tensor))
        if is_pass and any(each.numel() >= self._least for each in tensors):
            self.names.append(name)
        return result


def _step(model: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
    torch.manual_seed(0)
    y = next(
        each for each in model(**inputs).values() if isinstance(each, Tensor) and each.ndim > 1
    )
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": y.detach(), **gradients}


def _decibels(found: Tensor, exact: Tensor) -> float:
    return 20 * torch.log10(exact.norm() / (found - exact).norm()).item()


def _fault(fused: dict[str, Tensor], unfused: dict[str, Tensor], exact: dict[str, Tensor]) -> str:
    if fused.keys() != exact.keys():
        return f"the gradients of {sorted(fused.keys() ^ exact.keys())[:3]} differ in being there"
    for name, truth in exact.items():
        ours, theirs = _decibels(fused[name], truth), _decibels(unfused[name], truth)
        # Below that, FP8's error alone has sent a token to another expert, or the truth is noise.
        if theirs > 2 * _MAX_LOSS_DB and not ours > min(theirs, _ENOUGH_DB) - _MAX_LOSS_DB:
            return f"{name} has {ours:.1f} dB, and {theirs:.1f} unfused"
    return ""


def _elementwise_in_blocks(model: Any, inputs: dict[str, Any]) -> int:
    """In the block that leaves the most."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    blocks = max(lists, key=lambda each: sum(p.numel() for p in each.parameters()))
    counter, counts = ElementwiseCounter(8, 64), [0]
    for block in blocks:
        block.register_forward_pre_hook(lambda *_: counter.names.clear())
        block.register_forward_hook(lambda *_: counts.append(len(counter.names)))
    with counter:
        model(**inputs)
    return max(counts)


def _check_seed(model_type: str, seed: int) -> Result:
    try:
        plain, given = tiny_model(model_type, seed=seed)
        inputs: Any = given
        plain.config.use_cache = False
        exact = _step(copy.deepcopy(plain), inputs)
    # A model rejects a tiny config, or a backward pass, with any kind of error.
    except Exception as error:
        return {"fusion": f"unbuilt: {described(error)}"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        unfused = _step(octavo.convert(copy.deepcopy(plain), force=True, fuse=False), inputs)
        model = octavo.convert(plain, force=True)
    if fault := _fault(_step(model, inputs), unfused, exact):
        return {"fusion": f"wrong: {fault}"}
    rows = [row for row in octavo.report(model, inputs) if row.fp8]
    if not any(row.fusions for row in rows):
        return {"fusion": "unfused"}
    left = _elementwise_in_blocks(model, inputs)
    is_whole = left <= MAX_ELEMENTWISE and not any(row.reason for row in rows)
    return {"fusion": f"{'whole' if is_whole else 'partly'}: {left} elementwise operators"}


class _HeadProducts(TorchDispatchMode):
    """Counts the fused losses, and PyTorch's products with a head's weight."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fused = self.plain = 0
        self._memory = weight.untyped_storage()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        self.fused += name == "linear_cross_entropy_forward"
        self.plain += name in ("mm", "addmm") and args[-1].untyped_storage() is self._memory
        return operator(*args, **(kwargs or {}))


def _loss_step(model: Any, inputs: dict[str, Any], watcher: Any) -> tuple[Any, dict[str, Tensor]]:
    """Only the forward pass is watched: backward keeps so few logits rather than the weight."""
    torch.manual_seed(0)
    with watcher:
        outputs = model(**inputs)
    outputs.loss.backward()
    return outputs, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def _check_loss(model_type: str) -> str:
    """Only the head is converted, so the logits must have the plain model's bits."""
    try:
        plain, given = tiny_model(model_type)
        inputs: Any = given
        plain.config.use_cache = False
        model = copy.deepcopy(plain)
        head = model.get_output_embeddings()
        inputs["labels"] = inputs[
            "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
        ]
        counter = _HeadProducts(head.weight)
        exact, exact_gradients = _loss_step(plain, inputs, contextlib.nullcontext())
    # Not every model has a head, or takes its input for labels.
    except Exception as error:
        return f"absent: {described(error)}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        octavo.convert(model, force=True, filter=lambda layer, _: layer is head)
    outputs, gradients = _loss_step(model, inputs, counter)
    if not (outputs.loss - exact.loss).abs() <= _LOSS_ERROR * exact.loss.abs():
        return f"wrong: the loss is {outputs.loss:.4f}, and {exact.loss:.4f} in the plain model"
    if gradients.keys() != exact_gradients.keys():
        return f"wrong: the gradients of {sorted(gradients.keys() ^ exact_gradients.keys())[:3]}"
    found, truth = (
        torch.cat([each[name].flatten() for name in gradients])
        for each in (gradients, exact_gradients)
    )
    if not (decibels := _decibels(found, truth)) > _HEAD_DB:
        return f"wrong: the gradients have {decibels:.1f} dB"
    head.weight.data.zero_()
    if not torch.equal(outputs.logits, exact.logits):
        return "wrong: the logits differ when they are read after a step"
    word = "fused" if counter.fused and not counter.plain else "plain"
    return f"{word}: {counter.fused} fused losses, {counter.plain} plain products"


def check(model_type: str, _: Path | None = None) -> Result:
    """One rounding may send a token to another expert. A wrong formula shows with any weights."""
    for seed in range(_SEEDS):
        result = _check_seed(model_type, seed)
        if word_of(result["fusion"]) != "wrong":
            break
    return {**result, "loss": _check_loss(model_type)}


def causal_types() -> list[str]:
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    return sorted({*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *OTHER_TYPES})


def main() -> int:
    options = argument_parser(__doc__).parse_args()
    check("llama")
    names = options.types or causal_types()
    results = run_all(check, names, Path("build/fusions"), options.again, options.jobs)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for name, result in results.items():
        for subject, outcome in result.items():
            counts[subject][word_of(outcome)] += 1
            if word_of(outcome) == "wrong":
                print(f"{name}: {subject} {outcome}")
    for subject, words in counts.items():
        print(f"{subject}:", ", ".join(f"{count} {word}" for word, count in words.most_common()))
    return int(any("wrong" in words for words in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
