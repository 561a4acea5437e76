"""The recipe "backward": a 16-bit product going forward, and the bits of "rowwise" going back."""

import pytest
import torch

import octavo
from blocks import (
    LAYER_NORM,
    MLP,
    QKV,
    Block,
    assert_close,
    assert_compiles_once,
    both_passes,
    only,
    saved_by,
)
from checks import assert_within, rounding_error
from expert_passes import (
    assert_zero,
    block,
    block_tensors,
    each_group,
    exact_block,
    grouped_inputs,
    placed,
    run_grouped,
)
from passes import Inputs, assert_same_results, run
from samples import FLOAT_DTYPES, NOT_FINITE, each
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# Two to four roundings to bfloat16. One FP8 product has 28.5.
FORWARD_DECIBELS = 44
# A gradient passes through at most two FP8 products.
BACKWARD_DECIBELS = 24

BLOCKS = {
    "projections": QKV,
    "after attention": Block((72,), normalized=False, residual="r", input_is_kept=True),
    "gated": MLP._replace(residual="x", multiplier=0.5),
    "plain": Block((264, 72), "gelu", form="plain", **LAYER_NORM),
    "joined": Block((512, 72), "silu", form="gate_up", normalized=False),
}


def assert_half_precision_product(y, inputs):
    """The operands are rounded to 16 bits, their products are summed in float32."""
    dtype = torch.float16 if y.dtype == torch.float16 else torch.bfloat16
    x, weight = (operand.cpu().to(dtype).double() for operand in inputs[:2])
    bias = inputs.bias.cpu().double()
    exact = x @ weight.T + bias
    # The tensor cores cut their sums, so each addition is off by up to two roundings.
    sum_error = (x.abs() @ weight.abs().T + bias.abs()) * (x.shape[-1] + 2) * 2.0**-23
    assert_within(y, exact, sum_error + rounding_error(exact.abs() + sum_error, y.dtype), "Y")


def assert_gradients_are_rowwises(results, rowwise):
    assert_same_results(results, rowwise._replace(y=None))


@each(
    "sizes", [(1, 1, 1), (17, 48, 144), (129, 131, 67), (300, 1368, 520), (3, 4096, 40), (0, 8, 8)]
)
@each("dtype", FLOAT_DTYPES)
def test_a_linear_layer(device, dtype, sizes):
    inputs = Inputs.normal(*sizes, dtype, device)
    results = run(inputs, "backward")
    assert_half_precision_product(results.y, inputs)
    assert_gradients_are_rowwises(results, run(inputs, "rowwise"))


@each("dtype", [torch.float32, torch.bfloat16])
@each("view", VIEWS)
def test_any_layout_gives_the_same_bits(device, view, dtype):
    inputs = Inputs.normal(131, 136, 141, dtype, device)
    moved = inputs._replace(x=view(inputs.x), weight=view(inputs.weight))
    assert_same_results(run(moved, "backward"), run(inputs, "backward"))


@each("dtype", [torch.bfloat16, torch.float16])
def test_autocast_decides_the_operands_dtype(device, dtype):
    inputs = Inputs.normal(17, 40, 24, torch.float32, device)
    with torch.autocast(device, dtype):
        y = octavo.linear(*inputs[:3], recipe="backward")
    assert y.dtype == dtype
    assert_half_precision_product(y, inputs)


@each("value", NOT_FINITE)
def test_a_token_that_isnt_finite_shows_and_spoils_no_other(device, value):
    x, weight, bias, _ = Inputs.normal(17, 41, 24, device=device)
    clean = octavo.linear(x, weight, bias, recipe="backward")
    x[5, 40] = value
    y = octavo.linear(x, weight, bias, recipe="backward")
    assert not y[5].isfinite().any()
    assert torch.equal(y[torch.arange(17) != 5], clean[torch.arange(17) != 5])


@each("is_transposed", [False, True])
def test_groups(device, is_transposed):
    sizes = [162, 0, 257, 83]
    inputs = grouped_inputs(sizes, 72, 136, rest=9).to(device)
    if is_transposed:
        inputs = inputs._replace(weight=inputs.weight.mT.contiguous().mT)
    results = run_grouped(inputs, sizes, "backward")
    for own_inputs, own in each_group(sizes, inputs, results):
        assert_half_precision_product(own.y, own_inputs)
    assert_zero(results.y[sum(sizes) :])
    assert_gradients_are_rowwises(results, run_grouped(inputs, sizes, "rowwise"))


def assert_near_float64(results, exact):
    assert_close(results, exact, BACKWARD_DECIBELS)
    outputs = [name for name in exact if name.startswith("y")]
    assert_close(
        *({name: each[name] for name in outputs} for each in (results, exact)), FORWARD_DECIBELS
    )


@each("dtype", FLOAT_DTYPES)
@each("name", BLOCKS)
def test_fused_blocks(device, name, dtype):
    fused = BLOCKS[name]
    tensors = fused.tensors(150, 72, dtype, device)
    assert_near_float64(both_passes(fused.fused, tensors, "backward"), fused.exact(tensors))


@each("trained", ["x", "norm", "w0", "w2", "b2"])
def test_each_gradient_alone_has_the_same_bits(device, trained):
    tensors = MLP.tensors(150, 72, device=device)
    whole = both_passes(MLP.fused, tensors, "backward")
    results = both_passes(MLP.fused, only(tensors, trained), "backward")
    assert_same_results(results, {name: whole[name] for name in ("y0", trained)})


@each("dtype", [torch.float32, torch.bfloat16])
def test_experts(device, dtype):
    tensors = block_tensors(150, 72, 136, dtype=dtype)
    assert_near_float64(
        both_passes(block, placed(tensors, device), "backward"), exact_block(tensors)
    )


@each("name", BLOCKS)
def test_it_saves_no_more_than_rowwise(name):
    fused = BLOCKS[name]
    tensors = fused.tensors(150, 72)
    (inputs, others), (wanted, most) = (
        saved_by(fused.fused, tensors, each) for each in ("backward", "rowwise")
    )
    assert inputs == wanted
    assert sum(each.nbytes for each in others) <= sum(each.nbytes for each in most)


def test_it_compiles_once(device):
    assert_compiles_once(
        lambda tensors: MLP.fused(tensors, "backward"),
        lambda tokens: MLP.tensors(tokens, 72, device=device),
    )


def test_a_frozen_copy_has_the_weights_of_rowwise():
    layer = torch.nn.Linear(40, 24)
    copies = [torch.nn.Linear(40, 24) for _ in range(2)]
    for copy, recipe in zip(copies, ("backward", "rowwise"), strict=True):
        copy.load_state_dict(layer.state_dict())
        octavo.freeze(octavo.convert(copy, recipe, force=True))
    x = torch.randn(5, 40)
    assert torch.equal(copies[0](x), copies[1](x))
