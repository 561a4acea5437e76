"""A massive activation costs the weight's gradient no more than its own token's share."""

import pytest
import torch

import emulation
import octavo
from checks import assert_same_bits
from expert_passes import assert_groups_match_emulation, grouped_inputs, run_grouped
from passes import Inputs, assert_matches_emulation, run
from samples import each

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# FP8's own noise in a product is 28.5 dB.
USUAL_DECIBELS = 27


def assert_only_outliers_are_lost(dw, inputs, tokens, column=0):
    """Their other values round to zero beside the outlier, as they do in the forward pass."""
    x, gradient = inputs.x.double(), inputs.gradient.double()
    kept = x.index_fill(0, torch.tensor(tokens), 0)
    others = torch.arange(x.shape[1]) != column
    assert (
        emulation.signal_to_noise(dw.cpu()[:, others], gradient.T @ kept[:, others])
        > USUAL_DECIBELS
    )
    assert emulation.signal_to_noise(dw.cpu()[:, column], gradient.T @ x[:, column]) > 22


@each("dtype", [torch.float32, torch.bfloat16])
@each("size", [1e7, 1e9])
@each("tokens", [[0], [299], [5, 6, 127, 128, 290], list(range(0, 300, 3))])
def test_a_dense_layer(device, tokens, size, dtype):
    inputs = Inputs.normal(300, 141, 150, dtype)
    inputs.x[tokens, 7] = size
    assert_only_outliers_are_lost(run(inputs.to(device)).dw, inputs, tokens, 7)


@each("size", [3e3, 5e4, 1e7, 1e12, 1e30])
def test_the_result_is_the_emulation_s(device, size):
    inputs = Inputs.normal(4200, 141, 150, torch.float32)
    inputs.x[[0, 31, 32, 200, 4199], [0, 140, 3, 3, 9]] = size
    results = run(inputs.to(device))
    assert_matches_emulation(results, inputs, "rowwise")
    assert_same_bits(run(inputs.to(device)).dw, results.dw)


def test_an_outlier_among_padding(device):
    inputs = Inputs.normal(256, 160, 192, torch.float32)
    inputs.x[40:] = 0
    inputs.x[3, 0] = 1e7
    assert_only_outliers_are_lost(run(inputs.to(device)).dw, inputs, [3])


def test_a_loud_token_with_a_faint_gradient_keeps_its_share(device):
    inputs = Inputs.normal(256, 160, 192, torch.float32)
    exact = inputs.gradient.double().T @ inputs.x.double()
    inputs.x[::4] *= 1e6
    inputs.gradient[::4] /= 1e6
    assert emulation.signal_to_noise(run(inputs.to(device)).dw.cpu(), exact) > USUAL_DECIBELS


@each("is_transposed", [False, True])
def test_groups(device, is_transposed):
    sizes = [162, 0, 2, 300, 83]
    inputs = grouped_inputs(sizes, 136, 264, torch.float32, rest=9)
    if is_transposed:
        inputs = inputs._replace(weight=inputs.weight.mT.contiguous().mT)
    inputs.x[[130, 162, 164, 463, 550], 0] = 1e7
    results = run_grouped(inputs.to(device), sizes)
    assert_groups_match_emulation(results, inputs, sizes, "rowwise")
    for group, rows, tokens in [(0, slice(162), [130]), (3, slice(164, 464), [0, 299])]:
        own = Inputs(inputs.x[rows], None, None, inputs.gradient[rows])
        assert_only_outliers_are_lost(results.dw[group], own, tokens)


def with_massive_product(x, gate, up):
    """Token 3 alone has feature 0, which only hidden unit 0 reads: their product is 1e7."""
    with torch.no_grad():
        x[:, 0] = gate[..., 0] = up[..., 0] = 0
        x[3, 0] = 100
        gate[..., 0, 0] = up[..., 0, 0] = 32


def assert_down_s_gradient_holds(found, x, gate, up, gradient):
    x, gate, up, gradient = (each.detach().cpu().double() for each in (x, gate, up, gradient))
    product = torch.nn.functional.silu(x @ gate.T) * (x @ up.T)
    assert product[3, 0] > 1e7
    product[3] = 0
    # The gate and the up projection add their noise.
    assert emulation.signal_to_noise(found.cpu()[:, 1:], gradient.T @ product[:, 1:]) > 22


def test_the_product_of_a_gated_mlp(device):
    mlp, x = octavo.nn.GatedMLP(64, 136, device=device), torch.randn(200, 64, device=device)
    weights, gradient = (mlp.gate_proj.weight, mlp.up_proj.weight), torch.randn_like(x)
    with_massive_product(x, *weights)
    mlp(x).backward(gradient)
    assert_down_s_gradient_holds(mlp.down_proj.weight.grad, x, *weights, gradient)


def test_the_product_of_experts(device):
    experts, x = octavo.nn.GatedExperts(2, 64, 136, device), torch.randn(200, 64, device=device)
    (gate, up), gradient = experts.gate_up_proj.detach().chunk(2, 1), torch.randn_like(x)
    with_massive_product(x, gate, up)
    both = torch.tensor([0, 1], device=device).repeat(200, 1)
    experts(x, both, torch.ones(200, 2, device=device)).backward(gradient)
    for expert, found in enumerate(experts.down_proj.grad):
        assert_down_s_gradient_holds(found, x, gate[expert], up[expert], gradient)
