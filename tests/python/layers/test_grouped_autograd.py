"""grouped_linear among the rest of autograd: what it saves and skips, autocast, checkpointing."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from checks import assert_same_bits
from expert_passes import (
    RECIPES,
    assert_groups_match_emulation,
    grouped_inputs,
    grouped_layer,
    offsets_of,
    run_grouped,
)
from passes import Inputs, OperatorLog, assert_same_results, run_function
from samples import each

SIZES = (17, 0, 131)
NEEDS = [needs for needs in itertools.product([False, True], repeat=3) if any(needs)]


@each("needs", NEEDS)
@each("recipe", RECIPES)
def test_only_the_needed_gradients_cost_memory_and_work(device, recipe, needs):
    inputs = grouped_inputs(SIZES, 40, 24).to(device)
    leaves = [t.detach().requires_grad_(need) for t, need in zip(inputs[:3], needs, strict=True)]
    saved = []
    hooks = (lambda tensor: saved.append(tensor.dtype) or tensor), (lambda tensor: tensor)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        y = grouped_layer(offsets_of(SIZES, device), recipe)(*leaves)
    weight, codes, scales = [torch.bfloat16], [torch.float8_e4m3fn], [torch.float32]
    assert saved == weight * needs[0] + [torch.int32] + codes * needs[1] + scales * any(needs[:2])

    with OperatorLog() as log:
        y.backward(inputs.gradient)
    (computed,) = log.outputs[torch.ops.octavo.grouped_linear_backward.default]
    assert tuple(gradient is not None for gradient in computed) == needs
    expected = run_grouped(inputs, SIZES, recipe)
    assert_same_bits(y, expected.y)
    for leaf, gradient in itertools.compress(zip(leaves, expected[1:], strict=True), needs):
        assert_same_bits(leaf.grad, gradient)


@each("wanted", [0, 1])
def test_only_the_gradient_asked_for_is_computed(wanted):
    inputs = grouped_inputs(SIZES, 40, 24)
    leaves = [tensor.requires_grad_() for tensor in inputs[:2]]
    y = grouped_layer(offsets_of(SIZES))(*leaves)
    with OperatorLog() as log:
        torch.autograd.grad(y, leaves[wanted], inputs.gradient)
    (computed,) = log.outputs[torch.ops.octavo.grouped_linear_backward.default]
    assert [place for place, gradient in enumerate(computed) if gradient is not None] == [wanted]


@each("dtype", [torch.bfloat16, torch.float16])
@each("recipe", RECIPES)
def test_autocast_sets_the_output_dtype_and_rounds_no_operand_twice(device, recipe, dtype):
    x, weight, bias, gradient = grouped_inputs(SIZES, 40, 24, torch.float32)
    inputs = Inputs(x, weight, bias, gradient.to(dtype))
    layer = torch.autocast(device, dtype)(grouped_layer(offsets_of(SIZES, device), recipe))
    results = run_function(layer, inputs.to(device))
    assert [result.dtype for result in results] == [dtype, *[torch.float32] * 3]
    assert_groups_match_emulation(results, inputs, SIZES, recipe)


@each("recipe", RECIPES)
def test_checkpointing_and_offloading_give_the_same_bits(device, recipe):
    inputs = grouped_inputs(SIZES, 40, 24).to(device)
    layer, expected = (
        grouped_layer(offsets_of(SIZES, device), recipe),
        run_grouped(inputs, SIZES, recipe),
    )
    results = run_function(lambda *leaves: checkpoint(layer, *leaves, use_reentrant=False), inputs)
    assert_same_results(results, expected)
    hooks = (lambda tensor: tensor.cpu().contiguous()), (lambda tensor: tensor.to(device))
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert_same_results(run_function(layer, inputs), expected)


def test_offsets_changed_between_the_passes_are_an_error():
    x, weight, _, _ = grouped_inputs(SIZES, 4, 5)
    offsets = offsets_of(SIZES)
    y = grouped_layer(offsets)(x.requires_grad_(), weight)
    offsets[0] = 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
