"""A product's FP8 result, and what rewritten graphs fuse into it."""

import math

import pytest
import torch
from torch.nn import functional

import emulation
import octavo
from checks import assert_equal, assert_same_bits, assert_same_cast, assert_within
from emulation import E4M3, E5M2, real_values
from octavo._ops import dense_product
from octavo.sparse import sparsify
from samples import FLOAT_DTYPES, each, on, small_integers
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")

ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}
# One tile; edges; a stack; many tiles for each multiprocessor; a K that the GPU splits.
SHAPES = [((1, 1), 1), ((131, 48), 141), ((2, 3, 17, 40), 32), ((2100, 16), 4112), ((9, 4096), 70)]


def operands(shape=(131, 48), columns=141):
    return small_integers(shape, "row"), small_integers((shape[-1], columns), "column")


def fused(device, a, b, out_dtype=torch.float32, **fusions):
    a, b = on(device, a), on(device, b)
    given = dense_product.Arguments(a.data, b.data, out_dtype, a.scale, "row", b.scale, "column")
    return dense_product.multiply(*given._replace(**fusions))


@each("shape, columns", SHAPES)
@each("dtype", [E4M3, E5M2])
def test_an_fp8_result_is_the_cast_of_the_float32_one(device, dtype, shape, columns):
    a, b = operands(shape, columns)
    bias = torch.randint(-99, 99, (columns,)) / 16
    exact = (real_values(a) @ real_values(b) + bias).float()
    scale = torch.tensor(0.37)
    actual = octavo.matmul(
        on(device, a), on(device, b), bias.to(device), out_dtype=dtype, out_scale=scale.to(device)
    )
    assert actual.granularity == "tensor"
    assert_same_cast(actual, emulation.quantize(exact, "tensor", dtype=dtype, scale=scale))


def test_half_the_scale_doubles_the_codes(device):
    a, b = (octavo.quantize(torch.full(shape, 0.5, device=device)) for shape in [(3, 16), (5, 16)])
    for scale, code in [(1, 4.0), (0.5, 8.0)]:
        result = octavo.matmul(a, b.mT, out_dtype=E4M3, out_scale=scale)
        assert result.data.float().unique().tolist() == [code]
        assert result.dequantize().unique().tolist() == [4.0]


def test_the_result_keeps_a_scale_of_its_own(device):
    a, b = (on(device, operand) for operand in operands())
    scale = torch.tensor(2.0, device=device)
    result = octavo.matmul(a, b, out_dtype=E4M3, out_scale=scale)
    scale.fill_(5)
    assert result.scale.item() == 2


@each("dtype", [E4M3, E5M2])
def test_an_fp8_result_saturates_finite_values_only(device, dtype):
    a, b = operands((2, 16), 4)
    bias = torch.tensor([1e30, -1e30, math.inf, math.nan], device=device)
    result = octavo.matmul(on(device, a), on(device, b), bias, out_dtype=dtype, out_scale=1e-20)
    largest = torch.finfo(dtype).max
    assert result.data.float()[:, :2].tolist() == [[largest, -largest]] * 2
    assert result.data.view(torch.uint8)[:, 2:].unique().tolist() == [0x7F]


def test_a_rewritten_clamp_saturates_infinities_too(device):
    bias = torch.tensor([math.inf, -math.inf, math.nan], device=device)
    options = {
        "bias": bias,
        "out_scale": torch.ones((), device=device),
        "saturates_infinities": True,
    }
    (codes,) = fused(device, *operands((1, 16), 3), E4M3, **options)
    assert codes.view(torch.uint8).tolist() == [[0x7E, 0xFE, 0x7F]]


def test_a_sparse_product_has_an_fp8_result_too(device):
    x, weight = torch.randn(17, 64, device=device), torch.randn(9, 64, device=device)
    for a, b in [
        (sparsify(x), octavo.quantize(weight).mT),
        (octavo.quantize(x), sparsify(weight).mT),
    ]:
        wide = octavo.matmul(a, b, out_dtype=torch.float32)
        actual = octavo.matmul(a, b, out_dtype=E4M3, out_scale=0.1)
        assert_same_cast(actual, emulation.quantize(wide, "tensor", scale=actual.scale))


@each("shape, columns", SHAPES)
@each("dtype", FLOAT_DTYPES)
def test_a_residual_is_added_before_the_rounding_and_the_amax(device, dtype, shape, columns):
    a, b = operands(shape, columns)
    residual = (torch.randint(-99, 99, (*shape[:-1], columns)) / 16).to(dtype)
    exact = real_values(a) @ real_values(b) + residual
    out, amax = fused(device, a, b, torch.bfloat16, residual=residual.to(device), finds_amax=True)
    assert_equal(out, exact.bfloat16())
    assert_equal(amax, exact.abs().max().float())


@each("view", [*VIEWS, lambda x: x[:1].expand_as(x)])
def test_a_residual_may_have_any_strides(device, view):
    a, b = operands((33, 48), 40)
    residual = view(torch.randint(-99, 99, (33, 40), device=device).bfloat16())
    (out,) = fused(device, a, b, residual=residual)
    assert_equal(out, (real_values(a) @ real_values(b) + residual.cpu()).float())


@each("name", list(ACTIVATIONS))
def test_activations(device, name):
    a, b = operands()
    a = a._replace(scale=a.scale / 32)
    sums = real_values(a) @ real_values(b)
    (out,) = fused(device, a, b, activation=name)
    exact = ACTIVATIONS[name](sums)
    assert_within(out, exact, 1e-5 * exact.abs() + 2e-7 * sums.abs())


def test_the_amax_of_nothing_is_zero(device):
    out, amax = fused(device, *operands((0, 16), 8), finds_amax=True)
    assert out.shape == (0, 8)
    assert amax.item() == 0


@each("view", VIEWS)
def test_align_rows(device, view):
    codes = view(torch.randn(37, 131, device=device).to(E5M2))
    copy = dense_product.align_rows(codes)
    assert copy.stride() == (144, 1)
    assert_same_bits(copy, codes)
