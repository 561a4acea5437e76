"""Linear layers of each kind, for any shape, layout, dtype and value, beside the emulation."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import Parameter

import emulation
import frozen
import octavo
from checks import assert_any_product, assert_same_bits
from emulation import real_values
from expert_passes import RECIPES as GROUPED_RECIPES
from expert_passes import assert_zero, each_group
from passes import Inputs, Results
from samples import RECIPES, each
from strategies import float_dtypes, laid_out, leading_shapes, lengths, operands

pytestmark = [
    pytest.mark.usefixtures("poisoned_memory"),
    pytest.mark.filterwarnings("ignore:Initializing zero-element tensors"),
]


@st.composite
def layer_inputs(draw, tokens, groups=()):
    """`Inputs` of drawn tensors, each with a dtype of its own."""
    k, n, dtype = draw(lengths()), draw(lengths()), draw(float_dtypes)
    return Inputs(
        draw(operands((*tokens, k), dtype)),
        draw(operands((*groups, n, k))),
        draw(st.none() | operands((*groups, n))),
        draw(operands((*tokens, n), dtype)),
    )


def placed_and_plain(drawn, device):
    placed = Inputs(*(each and each.on(device) for each in drawn))
    return placed, Inputs(*(each and each.values for each in drawn))


def with_parameters(layer, inputs):
    layer.weight = Parameter(inputs.weight)
    layer.bias = None if inputs.bias is None else Parameter(inputs.bias)
    return layer


def run(layer, inputs, *more):
    x = inputs.x.requires_grad_()
    leaves = [each for each in (x, layer.weight, layer.bias) if each is not None]
    y = layer(x, *more)
    gradients = torch.autograd.grad(y, leaves, inputs.gradient)
    assert [each.dtype for each in (y, *gradients)] == [each.dtype for each in (x, *leaves)]
    return Results(y.detach(), *gradients)


def rows(tensor):
    return tensor.unsqueeze(0).flatten(0, -2)


def assert_emulated(results, inputs, recipe):
    x, weight, gradient = rows(inputs.x), inputs.weight, rows(inputs.gradient)
    assert (results.y.shape, results.dx.shape) == (inputs.gradient.shape, inputs.x.shape)
    y, dx, dw = rows(results.y), rows(results.dx), results.dw
    assert_any_product(y, *emulation.output_operands(x, weight, recipe), inputs.bias, name="Y")
    assert_any_product(dx, *emulation.input_gradient_operands(gradient, weight, recipe), name="dX")
    assert_any_product(dw, *emulation.weight_gradient_operands(gradient, x, recipe), name="dW")
    if inputs.bias is not None:
        # No tensor core takes part, so the CPU's bound holds on each device.
        ones = torch.ones(len(gradient), dtype=torch.float64)
        assert_any_product(results.db.cpu(), ones, gradient.double(), name="db")


token_shapes = st.tuples(lengths()) | leading_shapes | st.tuples(lengths(0, 5), lengths(0, 70))


@each("recipe", RECIPES)
@given(drawn=token_shapes.flatmap(layer_inputs), is_converted=st.booleans())
def test_linear(device, recipe, drawn, is_converted):
    inputs, plain = placed_and_plain(drawn, device)
    sizes = reversed(inputs.weight.shape)
    if is_converted:
        layer = octavo.convert(with_parameters(torch.nn.Linear(*sizes), inputs), recipe, force=True)
    else:
        layer = with_parameters(octavo.nn.Linear(*sizes, recipe=recipe), inputs)
    results = run(layer, inputs)
    assert_emulated(results, plain, recipe)
    with torch.no_grad():
        assert_same_bits(octavo.linear(*inputs[:3], recipe=recipe), results.y)


@each("recipe", GROUPED_RECIPES)
@given(
    data=st.data(),
    sizes=st.lists(lengths(0, 140) | st.just(0), min_size=1, max_size=4),
    rest=st.sampled_from([0, 1, 130]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_grouped_linear(device, recipe, data, sizes, rest, index_dtype):
    drawn = data.draw(layer_inputs((sum(sizes) + rest,), (len(sizes),)))
    inputs, plain = placed_and_plain(drawn, device)
    ends = torch.tensor(list(itertools.accumulate(sizes)), dtype=index_dtype)
    groups, n, k = inputs.weight.shape
    layer = with_parameters(octavo.nn.GroupedLinear(groups, k, n, recipe=recipe), inputs)
    results = run(layer, inputs, data.draw(laid_out(ends)).on(device))
    for own_inputs, own in each_group(sizes, plain, results):
        assert_emulated(own, own_inputs, recipe)
    assert_zero(results.y[sum(sizes) :], "Y after the last group")
    assert_zero(results.dx[sum(sizes) :], "dX after the last group")


@each("granularity", frozen.GRANULARITIES)
@given(drawn=token_shapes.flatmap(layer_inputs))
def test_a_frozen_layer(device, granularity, drawn):
    inputs, plain = placed_and_plain(drawn, device)
    layer = with_parameters(torch.nn.Linear(*reversed(inputs.weight.shape)), inputs)
    octavo.freeze(layer, granularity)
    weight, has_blocks = emulation.quantize(plain.weight, granularity), granularity == frozen.BLOCK
    assert_same_bits(layer.weight, weight.data)
    assert_same_bits(layer.weight_scale, weight.scale)

    x = inputs.x.requires_grad_()
    y = layer(x)
    x_granularity = (1, 128) if has_blocks else "row"
    cast = emulation.quantize(rows(plain.x), x_granularity, power_of_two=not has_blocks)
    assert_any_product(rows(y), real_values(cast), real_values(weight).mT, plain.bias, name="Y")

    (dx,) = torch.autograd.grad(y, x, inputs.gradient)
    codes, gradient = real_values(weight), rows(plain.gradient).float()
    if not has_blocks:
        codes, gradient = weight.data.float().double(), gradient * weight.scale.reshape(-1)
    cast = emulation.quantize(gradient, (1, 128))
    assert_any_product(rows(dx), real_values(cast), codes, name="dX")
