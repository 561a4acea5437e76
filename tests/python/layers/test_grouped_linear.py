"""grouped_linear gives each group what its own dense layer would, for any sizes and layouts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import emulation
from blocks import assert_close
from expert_passes import (
    RECIPES,
    assert_groups_match_emulation,
    assert_zero,
    each_group,
    grouped_inputs,
    grouped_layer,
    offsets_of,
    run_grouped,
)
from passes import Inputs, assert_same_results, run, run_function
from samples import FLOAT_DTYPES, each
from views import VIEWS, transposed

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SKEWED = (162, 0, 2577, 446, 0, 83)
SIZES = (17, 0, 131, 1)


def assert_matches(device, recipe, sizes, *widths, **options):
    inputs = grouped_inputs(sizes, *widths, **options).to(device)
    assert_groups_match_emulation(run_grouped(inputs, sizes, recipe), inputs, sizes, recipe)


@each("recipe", RECIPES)
def test_each_group_matches_its_own_dense_layer(device, recipe):
    inputs = grouped_inputs(SKEWED, 264, 200).to(device)
    results = run_grouped(inputs, SKEWED, recipe)
    assert_groups_match_emulation(results, inputs, SKEWED, recipe)
    for own_inputs, own in each_group(SKEWED, inputs, results):
        # The operands are the same, but a GPU may split a dense layer's sums.
        assert_close(own._asdict(), run(own_inputs, recipe)._asdict(), decibels=50)


@each("recipe", RECIPES)
def test_each_group_has_27_decibels(device, recipe):
    sizes = 162, 777, 83, 17
    inputs = grouped_inputs(sizes, 256, 192)._replace(bias=None)
    for own_inputs, own in each_group(sizes, inputs, run_grouped(inputs.to(device), sizes, recipe)):
        exact = run_function(torch.nn.functional.linear, own_inputs.to(torch.float64))
        for name, ours, true in zip(("Y", "dX", "dW"), own, exact, strict=False):
            assert emulation.signal_to_noise(ours.cpu(), true) >= 27, name


@each("in_features, out_features", [(1, 1), (1, 130), (141, 1), (131, 67), (1368, 257), (192, 192)])
@each("recipe", RECIPES)
def test_any_widths(device, recipe, in_features, out_features):
    assert_matches(device, recipe, SIZES, in_features, out_features)


@each("recipe", RECIPES)
def test_an_output_as_wide_as_a_vocabulary(device, recipe):
    assert_matches(device, recipe, (1, 17), 8, 50257)


@each("recipe", RECIPES)
def test_a_long_group_of_positive_values(device, recipe):
    sizes = 5, 65536
    inputs = Inputs(*(tensor.abs() for tensor in grouped_inputs(sizes, 16, 8, torch.float32)))
    inputs = inputs.to(device)
    assert_groups_match_emulation(run_grouped(inputs, sizes, recipe), inputs, sizes, recipe)


@each("in_features, out_features", [(0, 5), (5, 0)])
@each("recipe", RECIPES)
def test_no_features(device, recipe, in_features, out_features):
    inputs = grouped_inputs((2, 3), in_features, out_features, torch.float32).to(device)
    y, dx, dw, db = run_grouped(inputs, (2, 3), recipe)
    assert torch.equal(y, inputs.bias[[0, 0, 1, 1, 1]])
    assert_zero(dx)
    assert (dx.shape, dw.shape) == (inputs.x.shape, inputs.weight.shape)
    torch.testing.assert_close(db, torch.stack([g.sum(0) for g in inputs.gradient.split([2, 3])]))


@each("rest", [0, 5])
@each("sizes", [(0,), (0, 0, 0), (1,), (128, 256, 128), (0, 0, 129), (127, 0, 0)])
@each("recipe", RECIPES)
def test_groups_that_are_empty_or_end_with_a_tile(device, recipe, sizes, rest):
    assert_matches(device, recipe, sizes, 40, 24, rest=rest)


@each("recipe", RECIPES)
def test_an_odd_number_of_tiles_in_each_group(device, recipe):
    assert_matches(device, recipe, (384, 100, 130) if device == "cuda" else (9, 3), 1408, 1408)


@pytest.mark.gpu
@each("recipe", RECIPES)
def test_products_of_several_waves(recipe):
    assert_matches("cuda", recipe, (3000, 0, 1, 4099, 700, 128, 0, 2222), 1100, 2056, rest=300)


@each("recipe", RECIPES)
@given(
    sizes=st.lists(st.integers(0, 3) | st.integers(0, 300), min_size=1, max_size=6),
    rest=st.integers(0, 140),
    widths=st.tuples(st.integers(1, 280), st.integers(1, 280)),
    dtype=st.sampled_from(FLOAT_DTYPES),
)
def test_any_groups(device, recipe, sizes, rest, widths, dtype):
    assert_matches(device, recipe, sizes, *widths, dtype=dtype, rest=rest)


@each("recipe", RECIPES)
def test_4096_groups(device, recipe):
    # The same eight layers over and over, each time with the same rows.
    sizes, repeats = (0, 3, 1, 0, 0, 2, 0, 1), 512
    inputs = grouped_inputs(sizes, 16, 8).to(device)
    once = run_grouped(inputs, sizes, recipe)
    assert_groups_match_emulation(once, inputs, sizes, recipe)
    many, expected = (type(t)(*(torch.cat([part] * repeats) for part in t)) for t in (inputs, once))
    assert_same_results(run_grouped(many, sizes * repeats, recipe), expected)


@each("recipe", RECIPES)
def test_offsets_may_be_wide_or_strided(device, recipe):
    inputs = grouped_inputs(SIZES, 40, 24).to(device)
    expected, narrow = run_grouped(inputs, SIZES, recipe), offsets_of(SIZES, device)
    wide = narrow.long()
    for offsets in (wide, *(torch.stack([-o, o, -o], 1)[:, 1] for o in (narrow, wide))):
        assert_same_results(run_function(grouped_layer(offsets, recipe), inputs), expected)


@each("view", VIEWS)
@each("recipe", RECIPES)
def test_views_give_the_same_bits(device, recipe, view):
    inputs = grouped_inputs(SIZES, 141, 136, rest=3).to(device)
    expected = run_grouped(inputs, SIZES, recipe)
    for name, tensor in inputs._asdict().items():
        results = run_grouped(inputs._replace(**{name: view(tensor)}), SIZES, recipe)
        assert_same_results(results, expected)


@each("recipe", RECIPES)
def test_expanded_tensors_give_the_same_bits(device, recipe):
    inputs = grouped_inputs(SIZES, 40, 24).to(device)
    x, weight, bias, gradient = inputs
    first = x, weight[:1], bias[:1], gradient[0, 0]
    expanded = Inputs(*(part.expand_as(t) for part, t in zip(first, inputs, strict=True)))
    copies = Inputs(*(tensor.contiguous() for tensor in expanded))
    assert_same_results(run_grouped(expanded, SIZES, recipe), run_grouped(copies, SIZES, recipe))


@each("in_features, out_features", [(144, 256), (141, 67)])
@each("dtype", [torch.float32, torch.bfloat16])
@each("recipe", RECIPES)
def test_a_transposed_weight_gets_a_gradient_in_its_layout(
    device, recipe, dtype, in_features, out_features
):
    inputs = grouped_inputs(SIZES, in_features, out_features, dtype).to(device)
    weight = transposed(inputs.weight)
    results = run_grouped(inputs._replace(weight=weight), SIZES, recipe)
    assert results.dw.stride() == weight.stride()
    assert_same_results(results, run_grouped(inputs, SIZES, recipe))


@each("recipe", RECIPES)
def test_a_weight_gradient_repeats_its_bits(device, recipe):
    sizes, repeats = (SKEWED, 200) if device == "cuda" else (SIZES, 3)
    inputs = grouped_inputs(sizes, 520, 392).to(device)
    first = run_grouped(inputs, sizes, recipe)
    for _ in range(repeats):
        assert all(map(torch.equal, run_grouped(inputs, sizes, recipe), first))
