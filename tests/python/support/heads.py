"""Runs both passes of `linear_cross_entropy`, and of what it stands for in float64."""

import torch
from torch.nn import functional

import octavo
from blocks import assert_close
from checks import assert_within

IGNORED = -100
# One FP8 product has 28.5 dB.
GRADIENT_DECIBELS = 27


def head_tensors(tokens, features, vocabulary, dtype=torch.bfloat16, device="cpu"):
    """Every seventh token is ignored. `tokens` is a number, or the input's leading dimensions."""
    leading = tokens if isinstance(tokens, tuple) else (tokens,)
    tensors = {
        "x": torch.randn(*leading, features),
        "weight": torch.randn(vocabulary, features) * 2 / max(features, 1) ** 0.5,
        "bias": torch.randn(vocabulary),
    }
    target = torch.randint(vocabulary, leading)
    target.view(-1)[3::7] = IGNORED
    tensors = {name: t.to(device, dtype).requires_grad_() for name, t in tensors.items()}
    return tensors | {"target": target.to(device)}


def loss_of_logits(logits, target, logit_scale=1.0, softcap=None, **options):
    logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    loss = functional.cross_entropy(
        logits.view(-1, logits.shape[-1]), target.flatten().long(), **options
    )
    return loss.view(target.shape) if options.get("reduction") == "none" else loss


def plain_loss(x, weight, target, bias=None, **options):
    return loss_of_logits(functional.linear(x, weight, bias), target, **options)


def run_head(tensors, function=octavo.linear_cross_entropy, **options):
    """The loss, and the gradient of each tensor that wants one, by name."""
    loss = function(**tensors, **options)
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
    incoming = torch.randint(8, 65, loss.shape, generator=torch.Generator().manual_seed(0)) / 32
    gradients = torch.autograd.grad(loss, list(leaves.values()), incoming.to(loss))
    return {"loss": loss.detach(), **dict(zip(leaves, gradients, strict=True))}


def exact_head(tensors, **options):
    wide = {
        name: t if name == "target" else t.detach().double().requires_grad_(t.requires_grad)
        for name, t in tensors.items()
    }
    return run_head({name: t.cpu() for name, t in wide.items()}, plain_loss, **options)


def _loss_bound(tensors, logit_scale=1.0, reduction="mean", ignore_index=IGNORED, **_):
    """A loss moves by at most twice as much as the logits, which are rounded to 11 bits."""
    x, weight = (tensors[name].detach().cpu().double() for name in ("x", "weight"))
    bias = tensors["bias"].detach().cpu().double() if "bias" in tensors else None
    error = functional.linear(x, weight, bias).abs() * 2.0**-11
    if torch.float32 in (tensors["x"].dtype, tensors["weight"].dtype):
        error += functional.linear(x.abs(), weight.abs()) * 2.0**-7
    bounds = 2 * abs(logit_scale) * error.amax(-1) + 1e-5
    counted = tensors["target"].cpu() != ignore_index
    return bounds * counted if reduction == "none" else getattr(bounds[counted], reduction)()


def assert_right_head(tensors, decibels=GRADIENT_DECIBELS, **options):
    results, exact = run_head(tensors, **options), exact_head(tensors, **options)
    loss = results.pop("loss")
    assert loss.dtype == torch.float32
    assert_within(loss, exact.pop("loss"), _loss_bound(tensors, **options), "the loss")
    assert_close(results, exact, decibels)
    assert all(gradient.dtype == tensors[name].dtype for name, gradient in results.items())
