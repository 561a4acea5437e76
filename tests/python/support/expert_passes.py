"""Runs both passes of a grouped layer or of a block of experts, and says what they should give."""

import functools
import itertools

import torch
from torch.nn import functional

import octavo
from blocks import ALL_ACTIVATIONS, both_passes
from checks import assert_equal
from octavo._layers import moe
from passes import Inputs, Results, assert_matches_emulation, run_function

RECIPES = ["rowwise", "blockwise"]
TRAINED = ["x", "gate_up", "down", "weights"]


def grouped_inputs(sizes, in_features, out_features, dtype=torch.bfloat16, rest=0):
    """`rest` rows follow the last group."""
    rows, groups = sum(sizes) + rest, len(sizes)
    shapes = (
        (rows, in_features),
        (groups, out_features, in_features),
        (groups, out_features),
        (rows, out_features),
    )
    x, weight, bias, gradient = (torch.randn(shape) for shape in shapes)
    # Groups differ in size of value, so that a scale taken from another shows.
    weight *= 2.0 ** (torch.arange(groups) % 3).view(-1, 1, 1)
    return Inputs(x, weight, bias, gradient).to(dtype)


def offsets_of(sizes, device="cpu"):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def grouped_layer(offsets, recipe="rowwise"):
    return lambda x, weight, bias=None: octavo.grouped_linear(
        x, weight, offsets, bias, recipe=recipe
    )


def run_grouped(inputs, sizes, recipe="rowwise"):
    return run_function(grouped_layer(offsets_of(sizes, inputs.x.device), recipe), inputs)


def each_group(sizes, inputs, results):
    """What would be the inputs and the results of each group's own dense layer."""
    x, weight, bias, gradient = inputs
    y, dx, dw, db = results
    for group, end in enumerate(itertools.accumulate(sizes)):
        rows = slice(end - sizes[group], end)
        own_bias, own_db = (None, None) if bias is None else (bias[group], db[group])
        yield (
            Inputs(x[rows], weight[group], own_bias, gradient[rows]),
            Results(y[rows], dx[rows], dw[group], own_db),
        )


def assert_zero(tensor, name="the result"):
    assert_equal(tensor, torch.zeros_like(tensor), name)


def assert_groups_match_emulation(results, inputs, sizes, recipe):
    for own_inputs, own in each_group(sizes, inputs, results):
        if len(own.y) > 0:
            assert_matches_emulation(own, own_inputs, recipe)
            continue
        assert_zero(own.dw, "an empty group's dW")
        if own.db is not None:
            assert_zero(own.db, "the gradient of an empty group's bias")
    assert results.y.shape == inputs.gradient.shape
    assert_zero(results.y[sum(sizes) :], "Y after the last group")
    assert_zero(results.dx[sum(sizes) :], "dX after the last group")


def block_tensors(tokens, features, hidden, experts=4, per_token=2, dtype=torch.bfloat16):
    """A token may choose an expert twice."""
    tensors = {
        "x": torch.randn(tokens, features) * torch.randn(tokens, 1).div(2).exp2(),
        "gate_up": torch.randn(experts, 2 * hidden, features) / features**0.5,
        "down": torch.randn(experts, features, hidden) / hidden**0.5,
        "weights": torch.randn(tokens, per_token).softmax(1),
    }
    tensors = {name: tensor.to(dtype).requires_grad_() for name, tensor in tensors.items()}
    return tensors | {"indices": torch.randint(experts, (tokens, per_token))}


def placed(tensors, device, trained=TRAINED):
    return {
        name: t.detach().to(device).requires_grad_(name in trained) for name, t in tensors.items()
    }


def block(tensors, recipe="rowwise", activation="silu"):
    return (moe.gated_experts(**tensors, activation=activation, recipe=recipe),)


def expert_by_expert(tensors, recipe=None, activation="silu"):
    """Rounds where the fused block does. Without a recipe, the layers are PyTorch's."""
    linear = functools.partial(octavo.linear, recipe=recipe) if recipe else functional.linear
    x, indices = tensors["x"], tensors["indices"]
    wide = torch.promote_types(x.dtype, torch.float32)
    y = torch.zeros_like(x, dtype=wide)
    for expert, (gate_up, down) in enumerate(zip(tensors["gate_up"], tensors["down"], strict=True)):
        tokens, places = (indices == expert).nonzero(as_tuple=True)
        gate, up = (linear(x[tokens], weight).to(wide) for weight in gate_up.chunk(2))
        product = ALL_ACTIVATIONS[activation](gate) * up * tensors["weights"][tokens, places, None]
        y = y.index_add(0, tokens, linear(product.to(x.dtype), down).to(wide))
    return (y.to(x.dtype),)


def exact_block(tensors, activation="silu"):
    wide = {name: t.double() if name in TRAINED else t for name, t in tensors.items()}
    return both_passes(expert_by_expert, placed(wide, "cpu"), None, activation)
