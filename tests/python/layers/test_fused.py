"""The values of fused projections and gated MLPs, beside float64 and beside separate layers."""

import pytest
import torch

from blocks import (
    ACTIVATIONS,
    BESIDE_FLOAT64,
    BESIDE_UNFUSED,
    BLOCKS,
    MLP,
    QKV,
    Block,
    assert_close,
    assert_right,
    both_passes,
)
from checks import assert_equal, assert_same_bits
from octavo._layers import fused
from passes import assert_same_results
from samples import FLOAT_DTYPES, NOT_FINITE, RECIPES, each
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@each("dtype", FLOAT_DTYPES)
@each("normalized", [False, True])
@each("block", BLOCKS)
@each("recipe", RECIPES)
def test_dtypes(device, recipe, block, normalized, dtype):
    block = block._replace(normalized=normalized)
    assert_right(block, block.tensors((3, 47), 200, dtype, device), recipe)


@each("activation", ACTIVATIONS)
@each("recipe", RECIPES)
def test_activations_and_gemmas_norm(device, recipe, activation):
    block = MLP._replace(activation=activation, biased=False, weight_offset=1.0)
    assert_right(block, block.tensors(131, 136, torch.float32, device), recipe)


@each("widths", [(67,), (131, 53)])
@each("recipe", RECIPES)
def test_fewer_projections_of_odd_widths(device, recipe, widths):
    block = Block(widths)
    assert_right(block, block.tensors(131, 136, device=device), recipe)


@each("hidden, features, normalized", [(131, 136, True), (136, 131, False), (131, 131, False)])
@each("recipe", RECIPES)
def test_an_mlp_of_odd_widths(device, recipe, hidden, features, normalized):
    block = Block((hidden, hidden, 67), "gelu_tanh", normalized)
    assert_right(block, block.tensors(131, features, torch.float32, device), recipe)


@each(
    "block, tokens", [(Block((4104, 4104)), 33), (Block((4104, 4104, 67), "silu"), 33), (MLP, 4104)]
)
@each("recipe", RECIPES)
def test_small_results_of_long_sums(device, recipe, block, tokens):
    """The GPU splits these sums: dX as it is added up, down's output with its bias, and dW."""
    assert_right(block, block.tensors(tokens, 40, device=device), recipe)


@pytest.mark.gpu
@each("block", [Block((2048, 520, 520)), Block((5632, 5632, 2048), "silu")])
@each("recipe", RECIPES)
def test_blocks_that_fill_the_gpu(recipe, block):
    tensors = block.tensors(4200, 2048, device="cuda")
    results = both_passes(block.fused, tensors, recipe)
    assert_close(results, both_passes(block.unfused, tensors, recipe), BESIDE_UNFUSED)
    for _ in range(3):
        assert_same_results(both_passes(block.fused, tensors, recipe), results)


@each("recipe", RECIPES)
def test_plain_projections_have_the_bits_of_linear_but_for_the_sum_of_dx(device, recipe):
    block = QKV._replace(normalized=False)
    tensors = block.tensors(131, 141, device=device)
    results, expected = (both_passes(f, tensors, recipe) for f in (block.fused, block.unfused))
    assert_close({"x": results.pop("x")}, {"x": expected.pop("x")}, 45)
    assert_same_results(results, expected)


@each("tokens", [0, (3, 0)])
@each("block", BLOCKS)
@each("recipe", RECIPES)
def test_no_tokens_give_gradients_of_zero(device, recipe, block, tokens):
    tensors = block.tensors(tokens, 40, device=device)
    results = both_passes(block.fused, tensors, recipe)
    assert results["y0"].shape[:-1] == tensors["x"].shape[:-1]
    for name, tensor in tensors.items():
        assert_equal(results[name], torch.zeros_like(tensor), name)


@each("block", [Block((0, 24)), Block((0, 0, 24), "silu"), Block((16, 16, 0), "silu")])
@each("recipe", RECIPES)
def test_layers_without_outputs(device, recipe, block):
    tensors = block.tensors(33, 40, torch.float32, device)
    expected = both_passes(block.unfused, tensors, recipe)
    assert_close(both_passes(block.fused, tensors, recipe), expected, BESIDE_UNFUSED)


@each("block", BLOCKS)
def test_one_token_without_leading_dimensions(device, block):
    tensors = block.tensors((), 40, torch.float32, device)
    expected = both_passes(block.unfused, tensors, "rowwise")
    assert_close(both_passes(block.fused, tensors), expected, BESIDE_UNFUSED)


@each("view", VIEWS)
@each("block", [QKV, MLP, MLP._replace(normalized=False)])
@each("recipe", RECIPES)
def test_views_give_the_bits_of_contiguous_copies(device, recipe, block, view):
    tensors = block.tensors(33, 40, device=device)
    viewed = {
        name: (view(t.detach()) if t.dim() == 2 else view(t.detach()[None])[0]).requires_grad_()
        for name, t in tensors.items()
    }
    expected = both_passes(block.fused, tensors, recipe)
    assert_same_results(both_passes(block.fused, viewed, recipe), expected)


@each("bad", NOT_FINITE)
@each("block", BLOCKS)
@each("recipe", ["rowwise", "blockwise"])
def test_a_bad_input_spoils_its_own_row_alone(device, recipe, block, bad):
    tensors = block.tensors(33, 40, device=device)
    clean = both_passes(block.fused, tensors, recipe)
    tensors["x"].detach()[5, 7] = bad
    results = both_passes(block.fused, tensors, recipe)
    for name in ("y0", "x"):
        clean[name][5] = torch.nan
        assert_same_bits(results[name], clean[name], name)
    assert not results["w0"].isfinite().all()


@each("block", BLOCKS)
@each("recipe", RECIPES)
def test_tiny_gradients_and_rows_of_zeros_lose_nothing(device, recipe, block):
    block = block._replace(biased=False)
    tensors = block.tensors(131, 136, torch.float32, device)
    tensors["x"].detach()[::7] = 0
    shrunk = both_passes(lambda t: [y * 2.0**-50 for y in block.fused(t, recipe)], tensors)
    restored = {name: result * 2.0**50 for name, result in shrunk.items()}
    assert_close(restored, block.exact(tensors), BESIDE_FLOAT64[recipe])


@each("block", BLOCKS)
def test_the_number_of_threads_changes_no_bit(block):
    tensors, before = block.tensors(600, 136, torch.float32), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = both_passes(block.fused, tensors)
        torch.set_num_threads(3)
        assert_same_results(both_passes(block.fused, tensors), alone)
    finally:
        torch.set_num_threads(before)


@each(
    "features, dtype, fuses",
    [
        (8, torch.float32, True),
        (16384, torch.float32, True),
        (0, torch.float32, False),
        (12, torch.float32, False),
        (16392, torch.float32, False),
        (8, torch.bfloat16, True),
    ],
)
def test_which_norms_fuse(features, dtype, fuses):
    x, norm = torch.ones(2, features), fused.Norm(torch.ones(features, dtype=dtype), 1e-5)
    assert fused.can_fuse_norm(x, norm) == fuses
    if not fuses:
        with pytest.raises(ValueError, match=r"octavo\.linear: x is .*apply the norm first"):
            fused.project(x, [x], [None], norm=norm, recipe="rowwise")


@each(
    "shapes, activation, message",
    [
        ([(16, 8), (16, 8)], "silu", "2 weights came with 2 biases, but there must be 3"),
        ([(16, 8), (24, 8), (8, 16)], "silu", r"the weights are \[\[16, 8\], \[24, 8\]"),
        ([(16, 8), (16, 8), (16, 8)], "silu", r"the weights are .* down's \[out_features"),
        ([(16, 9), (16, 9), (8, 16)], "silu", r"x is \[2, 8\] and weight is \[16, 9\]"),
        ([(16, 8), (16, 8), (8, 16)], "tanh", "activation is 'tanh', but must be 'silu'"),
    ],
)
def test_errors(shapes, activation, message):
    arguments = torch.ones(2, 8), [torch.ones(shape) for shape in shapes], [None] * len(shapes)
    with pytest.raises(ValueError, match=rf"octavo\.linear: {message}"):
        fused.mlp(*arguments, activation=activation, recipe="rowwise")
