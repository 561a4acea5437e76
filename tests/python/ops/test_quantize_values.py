"""quantize on zeros, extremes, NaN and infinity."""

import torch

import emulation
import octavo
from checks import assert_equal, assert_same_cast, assert_within, bits
from emulation import E4M3, E5M2, NAN_CODE
from samples import FLOAT_DTYPES, FP8_DTYPES, GRANULARITIES, NOT_FINITE, each, uneven


@each("power_of_two", [False, True])
@each("granularity", GRANULARITIES)
def test_zeros_stay_zeros_under_a_tiny_scale(device, granularity, power_of_two):
    x = torch.zeros(130, 140)
    quantized = octavo.quantize(x.to(device), granularity, power_of_two=power_of_two)
    assert ((quantized.scale > 0) & (quantized.scale < 1e-14)).all()
    assert_equal(quantized.dequantize(), x)
    assert_same_cast(quantized, emulation.quantize(x, granularity, power_of_two=power_of_two))


@each(
    "x_dtype, amax",
    [
        (torch.float16, 1e-3),
        (torch.float16, 65504),
        (torch.bfloat16, 1e-11),
        (torch.bfloat16, torch.finfo(torch.bfloat16).max),
        (torch.float32, torch.finfo(torch.float32).max),
    ],
)
@each("power_of_two", [False, True])
@each("dtype, mantissa_bits", [(E4M3, 3), (E5M2, 2)])
def test_a_round_trip_at_the_ends_of_a_dtype(
    device, dtype, mantissa_bits, power_of_two, x_dtype, amax
):
    x = (torch.linspace(-1, 1, 1001, dtype=torch.float64) * amax).to(x_dtype).view(1, -1)
    quantized = octavo.quantize(x.to(device), dtype=dtype, power_of_two=power_of_two)
    assert quantized.scale.isfinite().all()
    # Half a step of FP8, whose steps stop shrinking at its smallest normal number.
    smallest_normal = torch.finfo(dtype).smallest_normal * quantized.scale.item()
    half_step = x.double().abs().clamp(min=smallest_normal) * 2.0 ** -(mantissa_bits + 1)
    assert_within(quantized.dequantize(), x.double(), half_step)
    assert quantized.dequantize(x_dtype).isfinite().all()


@each("x_dtype", FLOAT_DTYPES)
def test_values_beyond_a_given_scale_saturate(device, x_dtype):
    x = torch.tensor([[500, -10000, 448, 65000]], dtype=x_dtype, device=device)
    assert octavo.quantize(x, scale=1.0).data.float().tolist() == [[448, -448, 448, 448]]
    assert octavo.quantize(x, scale=1.0, dtype=E5M2).data.float()[0, 3] == 57344


@each("dtype", FP8_DTYPES)
@each("options", [{"scale": 1e-30}, {"amax_limit": 1.0}])
def test_a_finite_value_saturates_even_if_scaling_overflows_float32(device, options, dtype):
    x = torch.tensor([[3e38, -3e38]], device=device)
    largest = torch.finfo(dtype).max
    assert octavo.quantize(x, dtype=dtype, **options).data.float().tolist() == [[largest, -largest]]


def test_a_multiplier_just_under_a_power_of_two_is_rounded_down(device):
    # Going through log2 would round it up instead.
    at = torch.tensor(448 / 65536)
    x = torch.stack([at, at.nextafter(torch.tensor(1.0))]).view(2, 1)
    scale = octavo.quantize(x.to(device), power_of_two=True).scale
    assert scale.flatten().tolist() == [2.0**-16, 2.0**-15]


def group_of(row, column, granularity, shape):
    height, width = {"tensor": shape, "row": (1, shape[1]), "column": (shape[0], 1)}.get(
        granularity, granularity
    )
    top, left = row // height * height, column // width * width
    members = torch.zeros(shape, dtype=torch.bool)
    members[top : top + height, left : left + width] = True
    return members


@each("x_dtype", FLOAT_DTYPES)
@each("bad", NOT_FINITE)
@each("granularity", GRANULARITIES)
def test_a_value_that_is_not_finite_spoils_its_group_and_no_other(
    device, granularity, bad, x_dtype
):
    clean = uneven(131, 141, dtype=x_dtype)
    clean_codes = bits(emulation.quantize(clean, granularity).data)
    # Kernels take 16-bit values in pairs, and a row's last few on their own.
    for row, column in [(2, 6), (3, 7), (130, 140)]:
        x = clean.clone()
        x[row, column] = bad
        quantized = octavo.quantize(x.to(device), granularity)
        group = group_of(row, column, granularity, x.shape)
        assert_equal(bits(quantized.data), clean_codes.masked_fill(group, NAN_CODE))
        assert quantized.scale.isnan().sum() == 1
        assert_same_cast(quantized, emulation.quantize(x, granularity))


@each("dtype", FP8_DTYPES)
@each("bad", NOT_FINITE)
def test_no_option_makes_a_value_finite(device, bad, dtype):
    x = torch.tensor([[1.0, bad, 2.0]], device=device)
    for options in ({"amax_limit": 1.0}, {"power_of_two": True}):
        quantized = octavo.quantize(x, dtype=dtype, **options)
        assert quantized.scale.isnan().all()
        assert bits(quantized.data).tolist() == [[NAN_CODE] * 3]


@each("dtype", FP8_DTYPES)
@each("bad", NOT_FINITE)
@each("granularity", GRANULARITIES)
def test_under_a_given_scale_it_spoils_only_its_own_code(device, granularity, bad, dtype):
    x = torch.ones(3, 20, dtype=torch.bfloat16)
    x[0, 4] = x[1, 5] = x[2, 19] = bad
    quantized = octavo.quantize(x.to(device), granularity, dtype=dtype, scale=1.0)
    ones = bits(torch.ones(3, 20).to(dtype))
    assert_equal(bits(quantized.data), ones.masked_fill(x != 1, NAN_CODE))
    assert (quantized.scale == 1).all()


@each("granularity", ["tensor", "row", "column", (1, 128), (128, 128)])
@each("size", [1e-13, 1e-19, 1e-30])
def test_tiny_values_survive_a_round_trip(device, size, granularity):
    x = torch.randn(130, 140) * size
    values = octavo.quantize(x.to(device), granularity).dequantize()
    assert emulation.signal_to_noise(values.cpu(), x.double()) > 31
