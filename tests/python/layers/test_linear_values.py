"""linear on zeros, tiny gradients, outliers, NaN and infinity."""

import torch

import octavo
from checks import assert_equal, assert_same_bits
from passes import Inputs, assert_matches_emulation, run, signal_to_noise
from samples import NOT_FINITE, RECIPES, each

# Over 20,000 elements or more, two draws of the rounding noise differ by about 0.1 dB.
SPREAD_IN_DECIBELS = 0.5


def assert_as_accurate(inputs, usual, recipe, device):
    decibels, wanted = (signal_to_noise(case, recipe, device) for case in (inputs, usual))
    assert (decibels > wanted - SPREAD_IN_DECIBELS).all(), (
        f"Y, dX and dW have {decibels.tolist()} dB, but usually {wanted.tolist()}"
    )


def scaled(inputs, x=1.0, weight=1.0, gradient=1.0):
    return Inputs(inputs.x * x, inputs.weight * weight, None, inputs.gradient * gradient)


@each("dtype", [torch.float32, torch.bfloat16])
@each(
    "x_size, gradient_size",
    [(1e-6, 1e-10), (1e-6, 1e-16), (1, 1e-25), (1e8, 1e12), (1e-19, 1), (1e-28, 1)],
)
@each("recipe", RECIPES)
def test_accuracy_does_not_depend_on_size(device, recipe, x_size, gradient_size, dtype):
    usual = Inputs.normal(256, 160, 192, dtype)
    inputs = scaled(usual, x_size, 0.02, gradient_size)
    assert_as_accurate(inputs, usual, recipe, device)
    assert_matches_emulation(run(inputs.to(device), recipe), inputs, recipe)


@each("name", ["x", "weight", "gradient"])
@each("x_size", [1e-6, 1e-19])
@each("recipe", RECIPES)
def test_rows_of_zeros_do_not_swamp_small_rows(device, recipe, x_size, name):
    usual = Inputs.normal(256, 160, 192, torch.float32)
    inputs = scaled(usual, x_size, 1e-6, 1e-6)
    getattr(inputs, name)[::7] = 0
    assert_as_accurate(inputs, usual, recipe, device)
    results = run(inputs.to(device), recipe)
    zeros = {"x": results.y[::7], "weight": results.y[:, ::7], "gradient": results.dx[::7]}[name]
    assert_equal(zeros, torch.zeros_like(zeros))


@each("name, zeros", [("x", ("y", "dw")), ("weight", ("y", "dx")), ("gradient", ("dx", "dw"))])
@each("recipe", RECIPES)
def test_a_tensor_of_zeros_gives_zeros_and_leaves_the_third_product_alone(
    device, recipe, name, zeros
):
    usual = Inputs.normal(131, 160, 141)._replace(bias=None).to(device)
    results = run(usual._replace(**{name: torch.zeros_like(getattr(usual, name))}), recipe)
    expected = run(usual, recipe)
    for product in zeros:
        getattr(expected, product).zero_()
    for product in ("y", "dx", "dw"):
        assert_equal(getattr(results, product), getattr(expected, product), product)


@each("amax", [1e-3, 65504])
@each("recipe", RECIPES)
def test_float16_input_at_the_ends_of_its_range(device, recipe, amax):
    usual = Inputs.normal(256, 160, 192, torch.float32)
    x = (usual.x / usual.x.abs().max() * amax).half()
    # This keeps Y and dX well inside float16.
    inputs = Inputs(x, usual.weight * amax**-0.5, None, usual.gradient.half())
    assert_as_accurate(inputs, usual, recipe, device)


@each("bad", NOT_FINITE)
@each("column", [6, 7, 140])
def test_rowwise_confines_a_bad_input_to_its_row(device, column, bad):
    inputs = Inputs.normal(131, 141, 150).to(device)
    clean = run(inputs)
    inputs.x[5, column], clean.y[5] = bad, torch.nan
    results = run(inputs)
    assert_same_bits(results.y, clean.y, "Y")
    assert_same_bits(results.dx, clean.dx, "dX")
    assert results.dw[:, column].isnan().all()


@each("bad", NOT_FINITE)
@each("column", [6, 7, 149])
def test_rowwise_confines_a_bad_gradient_to_its_row_and_column(device, column, bad):
    inputs = Inputs.normal(131, 141, 150).to(device)
    expected = run(inputs)
    inputs.gradient[5, column] = expected.db[column] = bad
    expected.dx[5] = expected.dw[column] = torch.nan
    for name, actual, wanted in zip(expected._fields, run(inputs), expected, strict=True):
        assert_same_bits(actual, wanted, name)


@each("bad", NOT_FINITE)
@each("name", ["x", "weight", "gradient"])
@each("recipe", RECIPES)
def test_whatever_is_not_finite_in_pytorch_is_not_finite_here(device, recipe, name, bad):
    x, weight, _, gradient = inputs = Inputs.normal(20, 30, 40, torch.float32)
    getattr(inputs, name)[3, 4] = bad
    exact = x @ weight.T, gradient @ weight, gradient.T @ x, gradient.sum(0)
    for actual, plain in zip(run(inputs.to(device), recipe), exact, strict=True):
        assert not actual.cpu()[~plain.isfinite()].isfinite().any()


@each("recipe", ["rowwise", "blockwise"])
def test_a_row_does_not_depend_on_the_others(device, recipe):
    inputs = Inputs.normal(131, 300, 141).to(device)
    before = run(inputs, recipe)
    inputs.x[1::2] *= 1e6
    inputs.gradient[1::2] *= 1e6
    after = run(inputs, recipe)
    assert_same_bits(after.y[::2], before.y[::2], "Y")
    assert_same_bits(after.dx[::2], before.dx[::2], "dX")


@each("recipe", RECIPES)
def test_a_float32_bias_is_not_rounded(device, recipe):
    bias = 1 + torch.arange(24, device=device) * 2.0**-23
    x, weight = torch.zeros(5, 40, device=device), torch.ones(24, 40, device=device)
    assert_same_bits(octavo.linear(x, weight, bias, recipe=recipe), bias.expand(5, 24))
