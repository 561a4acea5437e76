"""Small models of the fused families, and a record of which fusions they run."""

import contextlib
import copy
from unittest import mock

import pytest
import torch

import emulation
import octavo
from octavo._layers import fused

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma"]
WIDTH = 64
ALL_FUSED = ["norm+qkv", "norm+mlp"]


def config_of(family, **options):
    # Imported here, because it takes seconds that a run of other tests need not spend.
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 50,
        # Large enough to show in a result.
        "rms_norm_eps": 0.5,
    }
    return transformers.AutoConfig.for_model(family, **sizes | options)


def decoder(family="llama", device="cpu", **options):
    """No bias is zero, no norm's weight is one, and a branch is as large as the residual stream."""
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **options))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=WIDTH**-0.5 if parameter.dim() == 2 else 0.7)
    return model.to(device)


def converted(model, recipe="rowwise", **options):
    return octavo.convert(copy.deepcopy(model), recipe, force=True, **options)


def token_ids(device="cpu"):
    return torch.randint(3, 50, (2, 19), generator=torch.Generator().manual_seed(2)).to(device)


def step(model, autocast=None):
    """The logits, and the gradient of each parameter that has one."""
    device = next(model.parameters()).device
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        output = model(token_ids(device), use_cache=False)
    logits = getattr(output, "logits", output)
    model.zero_grad()
    logits.backward(
        torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits)
    )
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}


def assert_as_accurate(fused, unfused, exact):
    """Fusing moves a few roundings, so it may cost any result a little, by chance."""
    assert fused.keys() == unfused.keys() == exact.keys()
    for name, truth in exact.items():
        assert fused[name].dtype == unfused[name].dtype, name
        ours, theirs = (
            emulation.signal_to_noise(results[name].cpu(), truth.cpu().double())
            for results in (fused, unfused)
        )
        # Beyond 30 dB, a result has passed through no FP8 product and may even be exact.
        least = max(min(theirs, 30) - 5, 7)
        assert ours > least, f"{name} has {ours:.1f} dB, and {theirs:.1f} unfused"


@contextlib.contextmanager
def recorded_fusions():
    """Gives a list that gets "qkv" or "mlp" for each call of three layers, after any "norm+"."""
    calls = []

    def recording(function, label):
        def call(x, weights, biases, norm=None, **options):
            if len(weights) > 2:
                calls.append(label if norm is None else f"norm+{label}")
            return function(x, weights, biases, norm=norm, **options)

        return call

    with mock.patch.multiple(
        fused,
        project=recording(fused.project, "qkv"),
        mlp=recording(fused.mlp, "mlp"),
    ):
        yield calls


def fusions_of(model):
    with recorded_fusions() as calls:
        model(token_ids(next(model.parameters()).device))
    return calls
