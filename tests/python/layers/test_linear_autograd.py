"""linear among the rest of autograd: what it saves and skips, autocast, checkpointing."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import emulation
import octavo
from checks import assert_same_bits
from passes import (
    Inputs,
    OperatorLog,
    Results,
    assert_matches_emulation,
    assert_same_results,
    run,
    run_function,
)
from samples import RECIPES, each

NEEDS = [needs for needs in itertools.product([False, True], repeat=3) if any(needs)]


def leaves_of(inputs, needs=(True, True, True)):
    return [t.detach().requires_grad_(need) for t, need in zip(inputs[:3], needs, strict=True)]


def saved_by_linear(*leaves, recipe):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        octavo.linear(*leaves, recipe=recipe)
    return saved


@each("recipe", RECIPES)
def test_it_saves_the_input_in_fp8_and_no_copy_of_the_weight(device, recipe):
    inputs = Inputs.normal(131, 40, 141)
    x, weight, bias = leaves_of(inputs.to(device))
    saved_weight, codes, scales = saved_by_linear(x, weight, bias, recipe=recipe)
    x_cast, weight_cast = (emulation.cast_operand(operand, recipe) for operand in inputs[:2])
    assert saved_weight.data_ptr() == weight.data_ptr()
    # Under "blockwise" they lie as the weight's gradient reads them.
    rows = codes.view(40, -1).T if recipe == "blockwise" else codes.view(131, -1)
    assert_same_bits(rows[:131, :40], x_cast.data)
    assert_same_bits(scales[: weight_cast.scale.numel()], weight_cast.scale.flatten())
    assert_same_bits(scales[-x_cast.scale.numel() :], x_cast.scale.flatten())


@each("recipe", RECIPES)
def test_a_frozen_weight_gets_no_saved_form_of_the_input(device, recipe):
    inputs = Inputs.normal(17, 40, 24).to(device)
    with OperatorLog() as log:
        y = octavo.linear(*leaves_of(inputs, (True, False, True)), recipe=recipe)
    ((_, codes, _),) = log.outputs[torch.ops.octavo.linear_forward.default]
    assert codes is None
    assert_same_bits(y, run(inputs, recipe).y)


@each("needs", NEEDS)
def test_nothing_is_saved_for_a_gradient_that_nobody_needs(device, needs):
    saved = saved_by_linear(
        *leaves_of(Inputs.normal(17, 40, 24).to(device), needs), recipe="rowwise"
    )
    weight, codes, scales = [(24, 40)], [(17 * 48,)], [(24 + 17 * needs[1],)]
    expected = weight * needs[0] + codes * needs[1] + scales * any(needs[:2])
    assert [tensor.shape for tensor in saved] == expected


@each("needs", NEEDS)
@each("recipe", RECIPES)
def test_only_the_needed_gradients_are_computed(device, recipe, needs):
    inputs = Inputs.normal(131, 40, 141).to(device)
    leaves = leaves_of(inputs, needs)
    y = octavo.linear(*leaves, recipe=recipe)
    with OperatorLog() as log:
        y.backward(inputs.gradient)
    (computed,) = log.outputs[torch.ops.octavo.linear_backward.default]
    assert tuple(gradient is not None for gradient in computed) == needs
    for leaf, expected in zip(leaves, run(inputs, recipe)[1:], strict=True):
        if leaf.requires_grad:
            assert_same_bits(leaf.grad, expected)


def by_grad(y, wanted, gradient):
    return torch.autograd.grad(y, wanted, gradient)


def by_backward(y, wanted, gradient):
    y.backward(gradient, inputs=wanted)
    return [tensor.grad for tensor in wanted]


@each("needs", NEEDS)
@each("are_leaves", [False, True])
@each("differentiate", [by_grad, by_backward])
def test_only_the_gradients_asked_for_are_computed(device, differentiate, are_leaves, needs):
    inputs = Inputs.normal(33, 40, 24).to(device)
    expected = itertools.compress(run(inputs)[1:], needs)
    tensors = [leaf if are_leaves else leaf.clone() for leaf in leaves_of(inputs)]
    y = octavo.linear(*tensors)
    with OperatorLog() as log:
        gradients = differentiate(y, list(itertools.compress(tensors, needs)), inputs.gradient)
    (computed,) = log.outputs[torch.ops.octavo.linear_backward.default]
    assert tuple(gradient is not None for gradient in computed) == needs
    for actual, wanted in zip(gradients, expected, strict=True):
        assert_same_bits(actual, wanted)


def test_a_layer_that_is_wanted_whole_costs_no_gradient_of_the_one_before():
    x, first, second = (torch.randn(8, 8, requires_grad=True) for _ in range(3))
    y = octavo.linear(octavo.linear(x, first), second)
    with OperatorLog() as log:
        torch.autograd.grad(y.sum(), [x, second])
    passes = log.outputs[torch.ops.octavo.linear_backward.default]
    assert [dw is not None for _, dw, _ in passes] == [True, False]


@each("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd_the_output_is_the_same(device, mode):
    inputs = Inputs.normal(17, 40, 24).to(device)
    leaves = leaves_of(inputs)
    with mode():
        y = octavo.linear(*leaves)
    assert not y.requires_grad
    assert_same_bits(y, run(inputs).y)


@each("x_dtype", [torch.float32, torch.bfloat16])
@each("dtype", [torch.bfloat16, torch.float16])
@each("recipe", RECIPES)
def test_autocast_gives_the_dtypes_of_pytorch_and_rounds_no_operand_twice(
    device, recipe, dtype, x_dtype
):
    x, weight, bias, gradient = Inputs.normal(33, 40, 24, torch.float32)
    inputs = Inputs(x.to(x_dtype), weight, bias, gradient.to(dtype))
    # These wrap the forward pass alone, so the backward pass runs outside autocast.
    ours = torch.autocast(device, dtype)(lambda *leaves: octavo.linear(*leaves, recipe=recipe))
    plain = torch.autocast(device, dtype)(torch.nn.functional.linear)
    results, expected = (run_function(function, inputs.to(device)) for function in (ours, plain))
    assert [result.dtype for result in results] == [result.dtype for result in expected]
    assert_matches_emulation(results, inputs, recipe)


def test_backward_inside_autocast_gives_the_same_bits(device):
    inputs = Inputs.normal(33, 40, 24, torch.float32).to(device)
    autocast = torch.autocast(device, torch.bfloat16)
    assert_same_results(autocast(run)(inputs), run_function(autocast(octavo.linear), inputs))


@pytest.mark.gpu
@each("place, other", [("cpu", "cuda"), ("cuda", "cpu")])
def test_autocast_for_another_device_changes_nothing(place, other):
    x = torch.ones(3, 4, device=place)
    with torch.autocast(other, torch.bfloat16):
        assert octavo.linear(x, x).dtype == torch.float32


@each("reentrant", [False, True])
@each("recipe", RECIPES)
def test_checkpointing_gives_the_same_bits(device, recipe, reentrant):
    inputs = Inputs.normal(33, 40, 24).to(device)
    leaves = leaves_of(inputs)
    y = checkpoint(lambda *t: octavo.linear(*t, recipe=recipe), *leaves, use_reentrant=reentrant)
    y.backward(inputs.gradient)
    assert_same_results(Results(y, *(leaf.grad for leaf in leaves)), run(inputs, recipe))


def test_saved_tensors_may_be_offloaded_and_come_back_in_another_layout(device):
    inputs = Inputs.normal(33, 40, 24).to(device)
    hooks = (lambda tensor: tensor.cpu().contiguous()), (lambda tensor: tensor.to(device))
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        results = run(inputs)
    assert_same_results(results, run(inputs))


def test_a_second_backward_adds_the_same_gradients(device):
    inputs = Inputs.normal(33, 40, 24).to(device)
    leaves = leaves_of(inputs)
    y = octavo.linear(*leaves)
    y.backward(inputs.gradient, retain_graph=True)
    y.backward(inputs.gradient)
    for leaf, once in zip(leaves, run(inputs)[1:], strict=True):
        assert_same_bits(leaf.grad, 2 * once)


def test_the_output_may_be_changed_in_place(device):
    inputs = Inputs.normal((3, 7), 40, 24).to(device)
    results = run_function(lambda *leaves: octavo.linear(*leaves).relu_(), inputs)
    assert_same_results(results, run_function(lambda *t: octavo.linear(*t).relu(), inputs))


def test_a_weight_changed_between_the_passes_is_an_error():
    x, weight, bias = leaves_of(Inputs.normal(3, 4, 5))
    y = octavo.linear(x, weight, bias)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_second_derivative_is_an_error_and_not_a_zero():
    x, weight, bias = leaves_of(Inputs.normal(3, 4, 5))
    with pytest.raises(RuntimeError, match=r"octavo\.linear: .*create_graph=True"):
        torch.autograd.grad(octavo.linear(x, weight, bias).sum(), x, create_graph=True)


@each("recipe", RECIPES)
def test_a_gradient_of_zeros_without_memory_gives_zeros(device, recipe):
    leaves = leaves_of(Inputs.normal(3, 4, 5).to(device))
    # The derivative of sgn is a ZeroTensor.
    octavo.linear(*leaves, recipe=recipe).sgn().sum().backward()
    for leaf in leaves:
        assert torch.equal(leaf.grad, torch.zeros_like(leaf))
