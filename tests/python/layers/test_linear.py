"""Both passes of linear against each recipe's emulation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import octavo
from checks import assert_equal, assert_same_bits
from passes import Inputs, assert_matches_emulation, assert_same_results, run, signal_to_noise
from samples import FLOAT_DTYPES, RECIPES, each, uneven
from views import VIEWS, every_second_column

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def uneven_inputs(m, k, n, dtype=torch.float32):
    x, weight, gradient = (uneven(*shape, dtype=dtype) for shape in [(m, k), (n, k), (m, n)])
    return Inputs(x, weight, torch.randn(n, dtype=dtype), gradient)


@each(
    "tokens, k, n",
    [
        (1, 1, 1),
        (1, 200, 144),
        (17, 1, 144),
        (17, 1368, 40),
        (17, 24, 50257),
        (130, 140, 1),
        (128, 128, 128),
        (129, 257, 385),
        (3, 70000, 5),
        ((), 40, 24),
        ((3, 7), 4096, 40),
        ((2, 1, 3, 5), 40, 24),
    ],
)
@each("recipe", RECIPES)
def test_shapes(device, recipe, tokens, k, n):
    inputs = Inputs.normal(tokens, k, n, torch.float32)
    results = run(inputs.to(device), recipe)
    assert_matches_emulation(results, inputs, recipe)
    assert all(result.is_contiguous() for result in results)


@pytest.mark.gpu
@each("m, k, n", [(4200, 1100, 2056), (4096, 4096, 4096)])
@each("recipe", RECIPES)
def test_shapes_that_fill_the_gpu(recipe, m, k, n):
    inputs = Inputs.normal(m, k, n, device="cuda")
    assert_matches_emulation(run(inputs, recipe), inputs, recipe)


@given(
    sizes=st.tuples(*[st.integers(1, 300)] * 3),
    dtype=st.sampled_from(FLOAT_DTYPES),
    has_bias=st.booleans(),
)
@each("recipe", RECIPES)
def test_any_shape(device, recipe, sizes, dtype, has_bias):
    torch.manual_seed(0)
    inputs = Inputs.normal(*sizes, dtype)
    inputs = inputs if has_bias else inputs._replace(bias=None)
    assert_matches_emulation(run(inputs.to(device), recipe), inputs, recipe)


@each("weight_dtype", FLOAT_DTYPES)
@each("x_dtype", FLOAT_DTYPES)
@each("recipe", RECIPES)
def test_dtypes(device, recipe, x_dtype, weight_dtype):
    x, weight, bias, gradient = uneven_inputs(131, 264, 141)
    inputs = Inputs(x.to(x_dtype), weight.to(weight_dtype), bias, gradient.to(x_dtype))
    results = run(inputs.to(device), recipe)
    assert [result.dtype for result in results] == [x_dtype, x_dtype, weight_dtype, torch.float32]
    assert_matches_emulation(results, inputs, recipe)


@each("tokens, k, n", [(0, 40, 24), ((3, 0), 40, 24), (5, 0, 24), (5, 40, 0), (0, 0, 0)])
@each("recipe", RECIPES)
def test_sums_of_nothing_are_zero(device, recipe, tokens, k, n):
    inputs = Inputs.normal(tokens, k, n, torch.float32)
    inputs.gradient.fill_(1)
    results = run(inputs.to(device), recipe)
    assert_equal(results.y, inputs.bias.expand_as(inputs.gradient))
    assert_equal(results.dx, torch.zeros_like(inputs.x))
    assert_equal(results.dw, torch.zeros_like(inputs.weight))
    assert_equal(results.db, inputs.gradient.flatten(0, -2).sum(0))


@each("view", VIEWS)
@each("name", ["x", "weight", "gradient"])
@each("recipe", RECIPES)
def test_a_view_gives_the_bits_of_a_contiguous_copy(device, recipe, name, view):
    inputs = uneven_inputs(131, 144, 141, torch.bfloat16).to(device)
    viewed = inputs._replace(**{name: view(getattr(inputs, name))})
    assert_same_results(run(viewed, recipe), run(inputs, recipe))


@each("recipe", RECIPES)
def test_swapped_batch_dimensions_and_a_strided_bias(device, recipe):
    inputs = Inputs.normal((3, 7), 40, 24).to(device)
    x, gradient = (t.transpose(0, 1).contiguous().transpose(0, 1) for t in inputs[::3])
    viewed = Inputs(x, inputs.weight, every_second_column(inputs.bias), gradient)
    assert_same_results(run(viewed, recipe), run(inputs, recipe))


@each("recipe", RECIPES)
def test_the_gradient_of_a_sum_which_has_no_strides(device, recipe):
    inputs = Inputs.normal(131, 40, 141).to(device)
    ones = inputs.gradient.new_ones(()).expand(131, 141)
    expected = run(inputs._replace(gradient=ones.contiguous()), recipe)
    assert_same_results(run(inputs._replace(gradient=ones), recipe), expected)


@each("recipe", ["rowwise", "blockwise"])
def test_normal_data_keeps_27_decibels(device, recipe):
    decibels = signal_to_noise(Inputs.normal(512, 512, 384), recipe, device)
    assert (decibels >= 27).all(), f"Y, dX and dW have {decibels.tolist()} dB"


@each("recipe", RECIPES)
def test_the_same_call_gives_the_same_bits(device, recipe):
    sizes, repeats = ((4200, 1100, 2056), 20) if device == "cuda" else ((300, 200, 260), 2)
    inputs = Inputs.normal(*sizes, torch.float32, device)
    first = run(inputs, recipe)
    for _ in range(repeats):
        assert_same_results(run(inputs, recipe), first)


def test_rowwise_is_the_default_and_its_output_is_that_of_quantize_and_matmul(device):
    x, weight, bias, _ = uneven_inputs(131, 264, 141).to(device)
    qx, qw = (octavo.quantize(operand, power_of_two=True) for operand in (x, weight))
    expected = octavo.matmul(qx, qw.mT, bias, out_dtype=torch.float32)
    assert_same_bits(octavo.linear(x, weight, bias), expected)
