"""matmul on long sums, extremes, NaN and infinity."""

import torch

import emulation
import octavo
from checks import assert_equal, assert_product_of, assert_same_bits
from emulation import E4M3, E5M2, Cast, real_values
from samples import FLOAT_DTYPES, NOT_FINITE, each, on, uneven

SCALINGS = [("row", "column"), ((1, 128), (128, 128))]


@each("draw", [torch.rand, torch.randn])
@each("k", [4096, 65536])
@each("a_granularity, b_granularity", [*SCALINGS, ("tensor", "tensor")])
@each("leading", [(), (2,)])
def test_long_sums_stay_accurate(device, leading, a_granularity, b_granularity, k, draw):
    """The GPU splits one small product into short sums, but sums a stack's whole."""
    a = octavo.quantize(draw(*leading, 16, k).to(device), a_granularity)
    b = octavo.quantize(draw(*leading, k, 24).to(device), b_granularity)
    exact = real_values(a) @ real_values(b)
    actual = octavo.matmul(a, b, out_dtype=torch.float32)
    assert (actual - exact).norm() / exact.norm() < 2e-3


def test_fast_accumulation_is_accurate_on_a_short_sum(device):
    a = emulation.quantize(torch.randn(131, 128), "row")
    b = emulation.quantize(torch.randn(128, 141), "column")
    actual = octavo.matmul(on(device, a), on(device, b), fast_accumulation=True)
    assert_product_of(actual, a, b)


def test_float32_bias_and_output_keep_all_their_bits(device):
    fine = 1 + torch.arange(40) * 2.0**-23
    identity = on(device, Cast(torch.eye(40).to(E4M3), torch.ones(40, 1), "row"))
    weight = on(device, Cast(torch.ones(40, 40).to(E4M3), fine.view(1, 40), "column"))
    zeros = octavo.quantize(torch.zeros(40, 40, device=device))
    scaled = octavo.matmul(identity, weight, out_dtype=torch.float32)
    biased = octavo.matmul(zeros, weight, fine.to(device), out_dtype=torch.float32)
    assert_same_bits(scaled, fine.expand(40, 40))
    assert_same_bits(biased, fine.expand(40, 40))


@each("a_dtype, b_dtype", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)])
def test_every_finite_code_times_every_other(device, a_dtype, b_dtype):
    codes = torch.arange(256).to(torch.uint8)
    a, b = (
        Cast(
            codes[codes.view(dtype).float().isfinite()].view(dtype)[:, None],
            torch.ones(()),
            "tensor",
        )
        for dtype in (a_dtype, b_dtype)
    )
    actual = octavo.matmul(on(device, a), on(device, b).mT, out_dtype=torch.float32)
    assert_equal(actual, real_values(a) * real_values(b).mT)


@each("a_size, b_size", [(1e-10, 1e-10), (1e15, 1e15), (1e30, 1e-10), (1e-10, 1e30)])
@each("a_granularity, b_granularity", SCALINGS)
def test_operands_far_from_one(device, a_granularity, b_granularity, a_size, b_size):
    a = emulation.quantize(torch.randn(20, 300) * a_size, a_granularity)
    b = emulation.quantize(torch.randn(300, 24) * b_size, b_granularity)
    assert_product_of(octavo.matmul(on(device, a), on(device, b), out_dtype=torch.float32), a, b)


def test_a_result_beyond_float16_is_infinite_as_loss_scaling_expects(device):
    a = octavo.quantize(torch.tensor([[300.0], [-300.0]], device=device))
    actual = octavo.matmul(a, a.mT, out_dtype=torch.float16)
    assert actual.tolist() == [[torch.inf, -torch.inf], [-torch.inf, torch.inf]]


@each("out_dtype", FLOAT_DTYPES)
@each("bad", NOT_FINITE)
@each("granularity, scale", [("row", None), ((1, 128), None), ("tensor", 0.25)])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(
    device, granularity, scale, bad, out_dtype
):
    x = uneven(131, 300).to(device)
    b = octavo.quantize(uneven(141, 300).to(device)).mT
    expected = octavo.matmul(octavo.quantize(x, granularity, scale=scale), b, out_dtype=out_dtype)
    for row, column in [(2, 6), (11, 7), (130, 299)]:
        x[row, column], expected[row] = bad, torch.nan
    actual = octavo.matmul(octavo.quantize(x, granularity, scale=scale), b, out_dtype=out_dtype)
    assert_same_bits(actual, expected)


@each("bad", NOT_FINITE)
def test_one_in_b_or_in_the_bias_spoils_its_column_and_no_other(device, bad):
    a = octavo.quantize(uneven(131, 300).to(device))
    weight, bias = uneven(141, 300).to(device), torch.randn(141, device=device)
    expected = octavo.matmul(a, octavo.quantize(weight).mT, bias)
    weight[4, 9], expected[:, 4] = bad, torch.nan
    bias[7], expected[:, 7] = bad, bad
    assert_same_bits(octavo.matmul(a, octavo.quantize(weight).mT, bias), expected)
