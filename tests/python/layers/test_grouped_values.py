"""grouped_linear on zeros, tiny gradients, NaN and infinity."""

import torch

import emulation
from checks import assert_same_bits
from expert_passes import (
    RECIPES,
    assert_groups_match_emulation,
    assert_zero,
    each_group,
    grouped_inputs,
    run_grouped,
)
from passes import Inputs, assert_same_results, run_function
from samples import NOT_FINITE, each

SIZES = (150, 0, 61, 140)


def assert_accurate(inputs, recipe, device):
    results = run_grouped(inputs.to(device), SIZES, recipe)
    assert_groups_match_emulation(results, inputs, SIZES, recipe)
    for own_inputs, own in each_group(SIZES, inputs, results):
        if len(own.y) > 0:
            exact = run_function(torch.nn.functional.linear, own_inputs.to(torch.float64))
            for name, ours, true in zip(("Y", "dX", "dW"), own, exact, strict=False):
                assert emulation.signal_to_noise(ours.cpu(), true) >= 27, name
    return results


@each("gradient_size", [1e-10, 1e-16])
@each("recipe", RECIPES)
def test_tiny_gradients_are_as_accurate(device, recipe, gradient_size):
    x, weight, _, gradient = grouped_inputs(SIZES, 160, 136)
    assert_accurate(Inputs(x * 1e-6, weight * 0.02, None, gradient * gradient_size), recipe, device)


@each("recipe", RECIPES)
def test_a_huge_group_does_not_swamp_its_neighbours(device, recipe):
    inputs = grouped_inputs(SIZES, 160, 136)._replace(bias=None)
    inputs.x[150:211] *= 1e8
    inputs.gradient[150:211] *= 1e8
    assert_accurate(inputs, recipe, device)


@each("recipe", RECIPES)
def test_rows_of_zeros_do_not_swamp_small_rows(device, recipe):
    x, weight, _, gradient = grouped_inputs(SIZES, 160, 136, torch.float32)
    x[::7] = weight[:, ::5] = gradient[::3] = 0
    results = assert_accurate(
        Inputs(x * 1e-6, weight * 1e-6, None, gradient * 1e-6), recipe, device
    )
    for zeros in (results.y[::7], results.y[:, ::5], results.dx[::3]):
        assert_zero(zeros)


@each("recipe", RECIPES)
def test_a_weight_of_zeros_gives_its_bias_unrounded(device, recipe):
    inputs = grouped_inputs(SIZES, 40, 24, torch.float32).to(device)
    inputs.weight[2] = 0
    results = run_grouped(inputs, SIZES, recipe)
    assert_same_bits(results.y[150:211], inputs.bias[2].expand(61, 24))
    assert_zero(results.dx[150:211])
    assert_groups_match_emulation(results, inputs, SIZES, recipe)


@each("sizes, rest", [((20, 0, 12), 32), ((100, 28), 300)])
@each("recipe", RECIPES)
def test_rows_after_the_last_group_count_for_nothing(device, poisoned_memory, recipe, sizes, rest):
    inputs = grouped_inputs(sizes, 141, 136, rest=rest).to(device)
    clean = run_grouped(inputs, sizes, recipe)
    inputs.x[-rest:], inputs.gradient[-rest:] = torch.nan, torch.inf
    results = run_grouped(inputs, sizes, recipe)
    assert_same_results(results, clean)
    assert_groups_match_emulation(results, inputs, sizes, recipe)


@each("bad", NOT_FINITE)
@each("row, group", [(149, 0), (150, 2)])
@each("name, spoiled, spared", [("x", "y", "dx"), ("gradient", "dx", "y")])
@each("recipe", RECIPES)
def test_a_bad_value_stays_in_its_row_and_its_group(
    device, recipe, name, spoiled, spared, row, group, bad
):
    inputs = grouped_inputs(SIZES, 141, 136).to(device)
    expected = run_grouped(inputs, SIZES, recipe)
    column = 6 + row % 2
    getattr(inputs, name)[row, column] = bad
    results = run_grouped(inputs, SIZES, recipe)
    getattr(expected, spoiled)[row] = torch.nan
    for result in (spoiled, spared):
        assert_same_bits(getattr(results, result), getattr(expected, result), result)
    own_dw = results.dw[group]
    assert (own_dw[:, column] if name == "x" else own_dw[column]).isnan().all()
    others = [other for other in range(len(SIZES)) if other != group]
    assert_same_bits(results.dw[others], expected.dw[others], "the other groups' dW")
    assert_same_bits(results.db[others], expected.db[others], "the other biases' gradients")


@each("recipe", RECIPES)
def test_a_bad_weight_stays_in_its_group(device, recipe):
    inputs = grouped_inputs(SIZES, 141, 136, rest=9).to(device)
    expected = run_grouped(inputs, SIZES, recipe)
    # The empty group, and the one before the rest.
    for group in (1, 3):
        inputs.weight[group] = inputs.bias[group] = torch.nan
    expected.y[211:351] = expected.dx[211:351] = torch.nan
    assert_same_results(run_grouped(inputs, SIZES, recipe), expected)
