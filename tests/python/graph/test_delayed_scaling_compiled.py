"""Compiled `graph.DelayedScaling` takes its own amax for as long as its history is empty."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from checks import assert_same_bits
from delayed import Reference, rounded_by
from emulation import signal_to_noise
from octavo import graph
from samples import each

both_kinds = each("gradient", [False, True])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@both_kinds
@each(("first", "is_compiled"), [(0.0, True), (torch.nan, True), (torch.inf, False)])
def test_calls_without_an_amax_leave_no_trace(device, gradient, first, is_compiled):
    module = graph.DelayedScaling(4, gradient=gradient).to(device)
    backend, reference = CompileCounterWithBackend("aot_eager"), Reference(4, module.dtype)
    call = torch.compile(module, backend=backend, fullgraph=True)
    for _ in range(2):
        rounded_by(module, torch.full((8, 16), first, device=device), call if is_compiled else None)
    for size in (1e-19, 3e-19, 1e-20):
        x = torch.randn(8, 16, device=device) * size
        assert_same_bits(rounded_by(module, x, call), reference(x))
    assert backend.frame_count == 2
    assert list(module.state_dict()) == ["amax_history"]


@both_kinds
def test_a_copy_after_a_call_of_zeros_takes_its_own_amax(gradient):
    module, x = graph.DelayedScaling(4, gradient=gradient), torch.randn(8, 16) * 1e-30
    rounded_by(module, torch.zeros_like(x))
    other = copy.deepcopy(module)
    call = torch.compile(other, backend="aot_eager", fullgraph=True)
    assert_same_bits(rounded_by(other, x, call), Reference(4, module.dtype)(x))


def test_after_an_eager_step_all_modules_share_one_graph(device):
    modules = [graph.DelayedScaling().to(device) for _ in range(3)]
    x, backend = torch.randn(8, 16, device=device), CompileCounterWithBackend("aot_eager")
    for module in modules:
        module(x)
    for module in modules * 2:
        torch.compile(module, backend=backend, fullgraph=True)(x)
    assert backend.frame_count == 1


def test_a_rewritten_layer_keeps_tiny_inputs_after_a_step_of_zeros(device):
    of_x, of_weight = (graph.DelayedScaling().to(device) for _ in range(2))
    of_gradient = graph.DelayedScaling(gradient=True).to(device)
    x, weight, gradient = (torch.randn(32, 32, device=device) * s for s in (1e-19, 1, 1e-10))
    inputs = x.requires_grad_(), weight.requires_grad_()
    layer = graph.rewrite(lambda x, w: of_gradient(of_x(x) @ of_weight(w).T), inputs, strict=True)
    torch.autograd.grad(layer(x * 0, weight), inputs, gradient * 0)
    y = layer(x * 1, weight)
    results = y, *torch.autograd.grad(y, inputs, gradient)
    x, weight, gradient = (tensor.detach().double() for tensor in (x, weight, gradient))
    for ours, exact in zip(results, (x @ weight.T, gradient @ weight, gradient.T @ x), strict=True):
        assert signal_to_noise(ours.detach(), exact) > 20
