"""A small language model, and means to tell whether its loss was fused."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import emulation
import octavo
from octavo.nn._head import formula

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 40, 32, 250
# An e4m3 code is off by at most 2^-4 of itself, so a product of two by 2^-3, which is 18 dB.
GRADIENT_DB = 18
# x, the weight and a logit are each rounded to bf16, by 2^-9. A loss is the difference of logits.
LOSS_ERROR = 2.0**-7


class Model(torch.nn.Module):
    """Its only linear layer is the head. Given labels, it returns the loss too."""

    def __init__(self, bias=False, tied=False):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.output = torch.nn.Linear(WIDTH, VOCABULARY, bias)
        torch.nn.init.normal_(self.output.weight, std=2 * WIDTH**-0.5)
        if tied:
            self.tokens.weight = self.output.weight

    def forward(self, ids, labels=None):
        logits = self.output(self.norm(self.tokens(ids)))
        return logits if labels is None else (flat_loss(logits.float(), labels), logits)


def flat_loss(logits, labels, **options):
    flat = logits.reshape(-1, logits.size(-1))
    return torch.nn.functional.cross_entropy(flat, labels.reshape(-1), **options)


def with_fused_head(plain, name=None):
    """A copy whose other layers stay in floats, so that its logits are the plain model's."""
    model = copy.deepcopy(plain)
    head = model.get_submodule(name) if name else model.get_output_embeddings()
    with pytest.warns(UserWarning, match="only fused the head with its loss"):
        return octavo.convert(model, force=True, filter=lambda layer, _: layer is head)


def pair(device="cpu", dtype=torch.float32, **options):
    """A converted model, and the plain one."""
    plain = Model(**options).to(device, dtype)
    return with_fused_head(plain, "output"), plain


def batch(device="cpu", length=LENGTH, seed=3):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(VOCABULARY, (2, BATCH, length), generator=generator).to(device)
    labels[0, :5] = -100
    return ids, labels


@contextlib.contextmanager
def fused_losses():
    """Gives a mock that counts the calls of `linear_cross_entropy`."""
    with mock.patch.object(
        formula, "linear_cross_entropy", wraps=formula.linear_cross_entropy
    ) as calls:
        yield calls


class Largest(TorchDispatchMode):
    """The most elements of any tensor that an operator has returned."""

    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for each in result if isinstance(result, (tuple, list)) else [result]:
            if isinstance(each, torch.Tensor) and not each.is_meta:
                self.size = max(self.size, each.numel())
        return result


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_near_loss(loss, exact):
    assert (loss.dtype, loss.shape) == (exact.dtype, exact.shape)
    # The plain code rounds a loss in 16 bits twice: as a log-probability, and at the end.
    error = LOSS_ERROR + 2 * torch.finfo(exact.dtype).eps
    assert (loss.double() - exact.double()).norm() <= error * exact.double().norm()


def assert_near_gradients(found, exact, least=GRADIENT_DB):
    assert found.keys() == exact.keys()
    for name, truth in exact.items():
        assert found[name].dtype == truth.dtype, name
        decibels = emulation.signal_to_noise(found[name].cpu(), truth.cpu().double())
        assert decibels > least, f"{name} has {decibels:.1f} dB"
