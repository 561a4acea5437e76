"""Rounding to FP8, against a search for the nearest code that uses no conversion to FP8 at all."""

import torch

import emulation
import octavo
from checks import assert_equal, assert_same_cast, bits
from emulation import NAN_CODE
from samples import FP8_DTYPES, each

SIGN_BIT = 0x80


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(256, 256)


def midpoints(dtype):
    """Entry i lies halfway between the values of the codes i and i + 1."""
    values = torch.arange(SIGN_BIT, dtype=torch.uint8).view(dtype).double()
    values = values[values.isfinite()]
    return (values[:-1] + values[1:]) / 2


def nearest_codes(x, dtype):
    magnitude = x.double().abs()
    # These differ only at a tie, where one of them is even.
    lower = torch.searchsorted(midpoints(dtype), magnitude)
    upper = torch.searchsorted(midpoints(dtype), magnitude, right=True)
    codes = lower.where(lower % 2 == 0, upper) + SIGN_BIT * x.signbit()
    return codes.masked_fill(~x.isfinite(), NAN_CODE).to(torch.uint8)


@each("scale", [1.0, 2.0**-12, 2.0**9])
@each("dtype", FP8_DTYPES)
@each("x_dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_under_a_given_scale(device, x_dtype, dtype, scale):
    x = every_value(x_dtype)
    quantized = octavo.quantize(x.to(device), "tensor", dtype=dtype, scale=scale)
    assert_equal(bits(quantized.data), nearest_codes(x.double() / scale, dtype))


@each("granularity", ["row", "column", (1, 128), (128, 128)])
@each("dtype", FP8_DTYPES)
@each("x_dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_value_under_a_scale_that_was_found(
    device, x_dtype, dtype, granularity
):
    # The largest FP8 value in every group, and as the limit, makes each scale 1.
    largest = torch.finfo(dtype).max
    values = every_value(x_dtype).nan_to_num().view(-1, 64)
    x = torch.cat([values, torch.full_like(values, largest)], dim=1)
    x = x.mT.contiguous() if granularity == "column" else x
    quantized = octavo.quantize(x.to(device), granularity, dtype=dtype, amax_limit=largest)
    assert (quantized.scale == 1).all()
    assert_equal(bits(quantized.data), nearest_codes(x, dtype))


@each("power_of_two", [False, True])
@each("dtype", FP8_DTYPES)
@each("x_dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_as_the_amax_of_a_row(device, x_dtype, dtype, power_of_two):
    x = every_value(x_dtype).view(-1, 1)
    options = {"dtype": dtype, "power_of_two": power_of_two}
    assert_same_cast(octavo.quantize(x.to(device), **options), emulation.quantize(x, **options))


@each("dtype", FP8_DTYPES)
def test_float32_at_and_beside_every_tie(device, dtype):
    # A cast that went through a 16-bit type would take the neighbours for ties.
    ties = midpoints(dtype).float()
    x = torch.stack([ties.nextafter(0 * ties), ties, ties.nextafter(2 * ties)])
    x = torch.cat([x, -x])
    quantized = octavo.quantize(x.to(device), dtype=dtype, scale=1.0)
    assert_equal(bits(quantized.data), nearest_codes(x, dtype))
