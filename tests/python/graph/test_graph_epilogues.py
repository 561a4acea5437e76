"""What a rewritten product takes over from the operations after it, and what it mustn't."""

import copy
import math

import torch
from torch.nn import functional

from checks import assert_same_bits, assert_within
from emulation import E4M3, E5M2
from graphs import K, M, N, assert_same_passes, both_passes, check, codes, integers, moved, scales
from octavo import graph
from octavo._tools.delayed_linear import use_delayed_linears
from samples import each


def inputs():
    return codes(2, M, K), codes(N, K), integers(N), integers(2, M, N), torch.tensor(0.03125)


def after_product(epilogue):
    def function(a, weight, bias, residual, scale):
        return epilogue(functional.linear(a.float() * 0.25, weight.float()), bias, residual, scale)

    return function


def quantized(y, scaled, dtype=E4M3, clamp=torch.clamp):
    largest = torch.finfo(dtype).max
    return clamp(scaled, -largest, largest).masked_fill(y.isinf(), math.nan).to(dtype)


def by_tensors(x, low, high):
    return x.clamp(x.new_full((), low), x.new_full((), high))


def everything(y, bias, residual, scale):
    z = (y + bias + residual).relu()
    return quantized(z, z * (1 / scale)), z.abs().max()


def with_own_amax(y, *_):
    return quantized(y, y / y.abs().max().log2().ceil().exp2())


EXACT = {
    "bias": (lambda y, b, r, s: b + y, ["bias"]),
    "residual": (lambda y, b, r, s: torch.add(y, r, alpha=-2), ["residual"]),
    "transposed residual": (lambda y, b, r, s: y + r.mT.contiguous().mT, ["residual"]),
    "relu": (lambda y, b, r, s: y.relu(), ["relu"]),
    "max": (lambda y, b, r, s: (y, y.abs().max()), ["amax"]),
    "amax": (lambda y, b, r, s: y.abs().amax((0, 1, 2), keepdim=True), ["amax"]),
    "e4m3": (lambda y, b, r, s: quantized(y, y / s).float(), ["fp8_result"]),
    "e5m2": (lambda y, b, r, s: quantized(y, y * 4096, E5M2), ["fp8_result"]),
    "hardtanh": (lambda y, b, r, s: quantized(y, y / s, clamp=functional.hardtanh), ["fp8_result"]),
    "tensor bounds": (lambda y, b, r, s: quantized(y, y / s, clamp=by_tensors), ["fp8_result"]),
    "two clamps": (
        lambda y, b, r, s: quantized(y, y / s, clamp=lambda x, l, h: x.clamp_min(l).clamp_max(h)),  # noqa: E741
        ["fp8_result"],
    ),
    "everything": (everything, ["bias", "residual", "relu", "fp8_result", "amax"]),
    # Near misses.
    "a bias after the activation": (lambda y, b, r, s: y.relu() + b, ["relu"]),
    "a bias for each row": (lambda y, b, r, s: y + r[..., :1], []),
    "a result that is read too": (lambda y, b, r, s: (y.relu(), y), []),
    "its own residual": (lambda y, b, r, s: y + y, []),
    "a max with signs": (lambda y, b, r, s: y.max(), []),
    "an amax of each row": (lambda y, b, r, s: y.abs().amax(-1), []),
    "a narrower clamp": (lambda y, b, r, s: quantized(y, (y / s).clamp(-96, 96)), []),
    "a scale for each column": (lambda y, b, r, s: quantized(y, y * b), []),
    "a scale from its own amax": (with_own_amax, ["amax"]),
}


@each("name", EXACT)
def test_an_exact_epilogue(device, name):
    epilogue, fusions = EXACT[name]
    (row,) = check(after_product(epilogue), inputs(), device)
    assert (row.rewritten, list(row.fusions)) == (True, fusions)


ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
    "silu": functional.silu,
}


@each("name", ACTIVATIONS)
def test_a_smooth_activation(device, name):
    def compare(actual, expected):
        # The two forms of GELU differ by up to 5e-4.
        assert_within(actual, expected.double(), 1e-5 * expected.abs().clamp(min=1))

    function = after_product(lambda y, bias, *_: ACTIVATIONS[name](y + bias))
    (row,) = check(function, inputs(), device, compare)
    assert row.fusions == ("bias", name)


@each("marks", [True, False])
def test_an_infinity_becomes_what_the_function_says(device, marks):
    def function(a, b, bias):
        y = (a.float() * 2) @ b.float() + bias
        return quantized(y, y / 4) if marks else (y / 4).clamp(-448, 448).to(E4M3)

    bias = integers(N)
    bias[:3] = torch.tensor([math.inf, -math.inf, math.nan])
    (row,) = check(function, (codes(M, K), codes(K, N), bias), device, assert_same_bits)
    assert row.fusions == ("bias", "fp8_result")


def test_a_scale_after_the_product(device):
    def function(a, b, rows, columns):
        return (a.float() @ b.float()) * rows * columns

    (row,) = check(function, (codes(M, K), codes(K, N), scales(M, 1), scales(N)), device)
    assert row.rewritten


def test_delayed_scaling_lets_a_product_round_for_the_next_in_both_passes(device):
    plain = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.Linear(N, K, bias=False))
    use_delayed_linears(plain)
    state = plain.state_dict()
    for name, tensor in state.items():
        # These make every scale a power of two.
        amax = 57344 if "gradient" in name else 448
        tensor.copy_(amax if "history" in name else integers(*tensor.shape))
    plain.load_state_dict(state)
    model = copy.deepcopy(plain).to(device)
    x = integers(M, K).requires_grad_()
    there = moved([x], device)

    rewritten = graph.rewrite(model, there)
    assert_same_passes(both_passes(rewritten, there), both_passes(plain, [x]))
    fused = [(row.backward, row.fusions) for row in rewritten.report if row.fusions]
    assert fused == [(False, ("bias", "fp8_result", "amax")), (True, ("fp8_result", "amax"))]
    for name, tensor in plain.state_dict().items():
        assert_same_bits(model.state_dict()[name], tensor)
