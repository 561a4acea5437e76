"""A norm on its own, beside float64. Nothing is cast to FP8, so each element is held to a bound."""

import itertools

import pytest
import torch

from blocks import (
    EPSILON,
    assert_compiles_once,
    assert_rounded_once,
    both_passes,
    in_float64,
    only,
    plain_norm,
    saved_by,
)
from checks import assert_equal, assert_same_bits, pattern
from octavo._layers import fused
from passes import assert_same_results
from samples import FLOAT_DTYPES, NOT_FINITE, each
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")

NAMES = ("x", "weight", "bias", "residual")
# The options, and the tensors besides x.
GEMMA = {"weight_offset": 1.0}, ("weight", "residual")
LAYER_NORM = {"is_centered": True, "multiplier": 0.3, "passes_input": True}, NAMES[1:]
KINDS = [
    GEMMA,
    LAYER_NORM,
    ({"passes_input": True}, ("weight",)),
    ({"is_centered": True}, ()),
    ({"weight_offset": 1.0}, ("bias",)),
]


def tensors_of(names, shape, dtype=torch.bfloat16, device="cpu"):
    tensors = {
        "x": torch.randn(shape) + 2 * torch.randn(*shape[:-1], 1),
        "weight": torch.randn(shape[-1]),
        "bias": torch.randn(shape[-1]),
        "residual": torch.randn(shape),
    }
    return {name: tensors[name].to(device, dtype).requires_grad_() for name in ("x", *names)}


def norm_of(tensors, options):
    offset, is_centered = options.get("weight_offset", 0.0), options.get("is_centered", False)
    return fused.Norm(tensors.get("weight"), EPSILON, offset, tensors.get("bias"), is_centered)


def normalized(tensors, options):
    residual = None
    if "residual" in tensors:
        residual = fused.Residual(tensors["residual"], options.get("multiplier", 1.0))
    passes_input = options.get("passes_input", False)
    norm, dtype = norm_of(tensors, options), options.get("dtype")
    return fused.normalize(
        tensors["x"], norm, dtype=dtype, residual=residual, passes_input=passes_input
    )


def plain(tensors, options):
    y = plain_norm(tensors["x"], norm_of(tensors, options))
    if "residual" in tensors:
        y = tensors["residual"] + options.get("multiplier", 1.0) * y
    return (y, tensors["x"].clone()) if options.get("passes_input") else (y,)


def assert_right(tensors, options):
    results = both_passes(normalized, tensors, options)
    assert_rounded_once(results, both_passes(plain, in_float64(tensors), options))
    assert all(results[name].dtype == tensor.dtype for name, tensor in tensors.items())
    return results


# Rows share a warp, take a warp and a bit, and take the largest block.
@each("shape", [(8,), (3, 47, 40), (33, 1152), (5, 16384)])
@each("dtype", FLOAT_DTYPES)
@each("options, names", KINDS)
def test_each_kind(device, options, names, dtype, shape):
    assert assert_right(tensors_of(names, shape, dtype, device), options)["y0"].dtype == dtype


@pytest.mark.gpu
@each("features", [1024, 1152, 4096])
@each("options, names", KINDS[:3])
def test_more_rows_than_the_gpu_takes_at_once(options, names, features):
    assert_right(tensors_of(names, (4500, features), device="cuda"), options)


@each("other", [*NAMES, "dtype"])
@each("options, names", [GEMMA, LAYER_NORM])
def test_one_dtype_that_differs(device, options, names, other):
    tensors = tensors_of(names, (33, 1160), device=device)
    if other in tensors:
        tensors[other] = tensors[other].detach().float().requires_grad_()
    if other == "dtype":
        options = options | {"dtype": torch.float32}
    is_wide = other in ("x", "residual", "dtype")
    y = assert_right(tensors, options)["y0"]
    assert y.dtype == (torch.float32 if is_wide else torch.bfloat16)


def test_a_large_mean_costs_the_variance_nothing(device):
    x = (torch.randn(5, 1024) + 1000).to(device)
    norm = fused.Norm(None, EPSILON, is_centered=True)
    (y,) = fused.normalize(x, norm)
    # The mean itself is off by a few times 1000 * 2^-24. A sum of raw squares would be off by 3%.
    torch.testing.assert_close(y.double(), plain_norm(x.double(), norm), rtol=0, atol=1e-3)


@each("trained", [c for n in (1, 2, 3) for c in itertools.combinations(NAMES, n)])
def test_each_subset_of_the_gradients(device, trained):
    options, names = LAYER_NORM
    tensors = tensors_of(names, (33, 40), device=device)
    expected = both_passes(normalized, tensors, options)
    results = both_passes(normalized, only(tensors, *trained), options)
    assert_same_results(results, {name: expected[name] for name in ("y0", "y1", *trained)})


@each("options, names, statistics", [(*GEMMA, 1), (*LAYER_NORM, 2)])
def test_it_saves_its_input_and_the_rows_statistics(options, names, statistics):
    tensors = tensors_of(names, (33, 40))
    inputs, others = saved_by(normalized, tensors, options)
    assert inputs == {"x", *names} - {"residual"}
    assert [each.shape for each in others] == [(statistics, 33)]
    assert saved_by(normalized, only(tensors, "residual"), options) == (set(), [])


@each("options, names", [GEMMA, LAYER_NORM])
def test_no_tokens_give_gradients_of_zero(device, options, names):
    tensors = tensors_of(names, (3, 0, 40), device=device)
    results = both_passes(normalized, tensors, options)
    for name, tensor in tensors.items():
        assert_equal(results[name], torch.zeros_like(tensor), name)


@each("bad", NOT_FINITE)
@each("options, names", [GEMMA, LAYER_NORM])
def test_a_bad_input_spoils_its_own_row_alone(device, options, names, bad):
    tensors = tensors_of(names, (33, 40), device=device)
    clean = both_passes(normalized, tensors, options)
    tensors["x"].detach()[5, 7] = bad
    results, others = both_passes(normalized, tensors, options), torch.arange(33) != 5
    for name in ("y0", "x"):
        assert results[name][5, 7].isnan()
        assert_same_bits(results[name][others], clean[name][others], name)


@each("view", VIEWS)
def test_views_give_the_bits_of_contiguous_copies(device, view):
    options, names = LAYER_NORM
    tensors = tensors_of(names, (33, 40), device=device)
    viewed = {
        name: (view(t.detach()) if t.dim() == 2 else view(t.detach()[None])[0]).requires_grad_()
        for name, t in tensors.items()
    }
    assert_same_results(*(both_passes(normalized, each, options) for each in (viewed, tensors)))


def test_the_gradient_of_a_sum_is_an_expanded_one(device):
    options, names = GEMMA
    tensors = tensors_of(names, (33, 40), device=device)
    (y,) = normalized(tensors, options)
    (expected,) = torch.autograd.grad(y, tensors["x"], torch.ones_like(y), retain_graph=True)
    assert_same_bits(torch.autograd.grad(y.sum(), tensors["x"])[0], expected)


@each("options, names", [GEMMA, LAYER_NORM])
def test_a_token_count_that_changes_compiles_once(options, names):
    assert_compiles_once(
        lambda tensors: normalized(tensors, options),
        lambda tokens: tensors_of(names, (tokens, 40), torch.float32),
    )


@each(
    "features, options, message",
    [
        (12, {}, "x is [2, 12], the norm's weight is None…apply the norm first"),
        (8, {"residual": fused.Residual(torch.ones(1, 8))}, "the residual is [1, 8], but must"),
        (8, {"dtype": torch.int8}, "dtype is torch.int8, but must be"),
    ],
)
def test_errors(features, options, message):
    with pytest.raises((ValueError, TypeError), match=pattern(f"normalize: {message}")):
        fused.normalize(torch.ones(2, features), fused.Norm(None, EPSILON), **options)
