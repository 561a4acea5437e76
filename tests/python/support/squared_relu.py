"""Runs both passes of the squared-ReLU MLP, and emulates them in float64."""

import math

import torch
from torch.nn import functional

import emulation
from blocks import assert_close, gradient_for
from emulation import real_values
from octavo._layers.sparse_mlp import relu2_mlp
from pruning import in_fours, kept_places, prune

NAMES = ["x", "w0", "w1", "b0", "b1"]


def mlp_tensors(tokens, features, hidden, out=None, dtype=torch.bfloat16, threshold=0.5):
    """Small integers times powers of two, so up's output and down's dX are exact on any device.

    A rounding error there could change which values are kept. A feature is active above
    `threshold` standard deviations, but every 24th nearly always, so keeping it whole matters.
    """

    def integers(*shape):
        return torch.randint(-2, 3, shape).float()

    leading = tokens if isinstance(tokens, tuple) else (tokens,)
    out = features if out is None else out
    unit = 2.0 ** -math.ceil(math.log2(4 * features + 1) / 2)
    offsets = torch.where(torch.arange(hidden) % 24 == 5, 1.5, -threshold) * 2 * features**0.5
    tensors = {
        "x": integers(*leading, features) * 2.0 ** -torch.randint(2, (*leading, 1)),
        "w0": integers(hidden, features) * unit,
        "w1": integers(out, hidden) / 16,
        "b0": (offsets.round() + integers(hidden)) * unit,
        "b1": integers(out) / 4,
        "gradient": integers(*leading, out) * 2.0 ** torch.randint(-2, 3, (*leading, 1)),
    }
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def leaves_of(tensors, device="cpu", trained=NAMES):
    return {n: t.detach().to(device).requires_grad_(n in trained) for n, t in tensors.items()}


def mlp(tensors, sparse):
    weights, biases = (tensors["w0"], tensors["w1"]), (tensors.get("b0"), tensors.get("b1"))
    return relu2_mlp(tensors["x"], weights, biases, sparse=sparse)


def run_mlp(leaves, sparse, function=mlp):
    y, counts = function(leaves, sparse)
    assert counts.dtype == torch.float32 and not counts.requires_grad
    trained = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    incoming = leaves["gradient"].to(y.dtype) if "gradient" in leaves else gradient_for(y, 0)
    gradients = torch.autograd.grad(y, list(trained.values()), incoming)
    return {"y": y.detach(), "counts": counts} | dict(zip(trained, gradients, strict=True))


def _counts(hidden):
    in_group = in_fours((hidden > 0).int()).sum(-1)
    return torch.stack([in_group.sum(1), (in_group - 2).relu().sum(1)], 1).float()


def plain_mlp(tensors, _):
    hidden = functional.linear(tensors["x"], tensors["w0"], tensors.get("b0"))
    y = functional.linear(hidden.relu().square(), tensors["w1"], tensors.get("b1"))
    return y, _counts(hidden.flatten(0, -2))


def _cast_gradient(x):
    return emulation.quantize(x, "row", power_of_two=True, amax_of_zeros=0)


def _by_columns(weight):
    return real_values(emulation.quantize(weight, "column", power_of_two=True))


def _summed_over_tokens(sparse, dense):
    """sparseᵀ · dense, for two casts by tokens. The first is pruned anew, along the tokens."""
    values = (sparse.data.float() * (sparse.scale * dense.scale)).bfloat16().float().T
    features, tokens = values.shape
    quarter = math.ceil(tokens / 4)
    # Group j holds the tokens j + q * quarter.
    groups = functional.pad(values, (0, 4 * quarter - tokens)).view(features, 4, quarter).mT
    mask = kept_places(groups).mT.flatten(1)[:, :tokens].clone()
    by_density = (values != 0).sum(1).sort(descending=True, stable=True).indices
    mask[by_density[: math.ceil(features / 20)]] = True
    return real_values(_cast_gradient(values)).where(mask, 0) @ dense.data.double()


def _sparse_passes(x, up, down, hidden, gradient):
    activation = prune(hidden, "relu2", power_of_two=True).cast
    incoming = _cast_gradient(gradient)
    passed = (real_values(incoming) @ _by_columns(down)).to(hidden.dtype).float()
    # The slope comes from the saved activation, and so has the forward pass's mask.
    outgoing = _cast_gradient(
        passed * activation.data.float().sqrt() * (2 * activation.scale.sqrt())
    )
    return {
        "y": real_values(activation) @ real_values(emulation.cast_operand(down, "rowwise")).T,
        "x": real_values(outgoing) @ _by_columns(up),
        "w0": _summed_over_tokens(outgoing, emulation.cast_operand(x, "rowwise")),
        "w1": _summed_over_tokens(activation, incoming).T,
        "b0": real_values(outgoing).sum(0),
    }


def _dense_passes(x, up, down, hidden, gradient):
    def product(operands, *tensors):
        return torch.matmul(*operands(*tensors, "rowwise"))

    rectified = hidden.float().relu()
    activation = rectified.square().to(hidden.dtype)
    passed = product(emulation.input_gradient_operands, gradient, down).to(hidden.dtype)
    outgoing = (passed.float() * 2 * rectified).to(hidden.dtype)
    return {
        "y": product(emulation.output_operands, activation, down),
        "x": product(emulation.input_gradient_operands, outgoing, up),
        "w0": product(emulation.weight_gradient_operands, outgoing, x),
        "w1": product(emulation.weight_gradient_operands, gradient, activation),
        "b0": outgoing.double().sum(0),
    }


def emulate(tensors, sparse, dtype=None):
    """What `run_mlp` should give, before the results are rounded. `dtype` is autocast's."""
    shape, dtype = tensors["x"].shape, dtype or tensors["x"].dtype
    x, gradient = (tensors[name].unsqueeze(0).flatten(0, -2) for name in ("x", "gradient"))
    hidden = torch.matmul(*emulation.output_operands(x, tensors["w0"], "rowwise"))
    hidden = (hidden + tensors.get("b0", 0)).to(dtype)
    passes = _sparse_passes if sparse else _dense_passes
    results = passes(x, tensors["w0"], tensors["w1"], hidden, gradient)
    results["b1"] = gradient.double().sum(0)
    results["x"] = results["x"].view(shape)
    y = (results["y"] + tensors.get("b1", 0)).view(tensors["gradient"].shape)
    return {"y": y, "counts": _counts(hidden)} | {n: results[n] for n in NAMES if n in tensors}


def assert_emulated(results, expected):
    """For `mlp_tensors`. FP8's own error would give 28 dB, and bfloat16's gives 50."""
    assert torch.equal(results["counts"].cpu(), expected["counts"]), "the counts differ"
    decibels = dict.fromkeys(expected, 45)
    if results["y"].is_cuda:
        # Up's incoming gradient has an approximate root or an inexact sum in it, so a few of its
        # codes round the other way. Among few values, one counts for much.
        is_large = min(expected["x"].numel(), expected["w0"].numel()) > 4000
        decibels |= dict.fromkeys(["x", "w0", "b0"], 30 if is_large else 20)
    assert results.keys() == expected.keys()
    for name, wanted in expected.items():
        assert_close({name: results[name]}, {name: wanted}, decibels[name])
