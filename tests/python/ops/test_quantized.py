"""Quantized: its views, and the way back to real values."""

import copy
import pickle

import pytest
import torch

import emulation
import octavo
from checks import assert_same_bits, assert_same_cast
from emulation import E4M3, E5M2, Cast
from samples import FLOAT_DTYPES, FP8_DTYPES, GRANULARITIES, each, on, uneven
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def dequantized(cast, dtype=torch.float32):
    """The float32 product of code and scale, saturated where it is finite, and rounded."""
    real, largest = emulation.real_values(cast), torch.finfo(dtype).max
    return real.clamp(-largest, largest).where(real.isfinite(), real).float().to(dtype)


@each("out_dtype", FLOAT_DTYPES)
@each("dtype", FP8_DTYPES)
@each("granularity", GRANULARITIES)
def test_dequantize(device, granularity, dtype, out_dtype):
    cast = emulation.quantize(uneven(2, 131, 141), granularity, dtype=dtype)
    assert_same_bits(on(device, cast).dequantize(out_dtype), dequantized(cast, out_dtype))


@each("shape", [(1, 1), (0, 5), (5, 0), (0, 2, 2), (2, 3, 4, 130)])
@each("granularity", GRANULARITIES)
def test_dequantize_gives_float32_in_any_shape(device, granularity, shape):
    cast = emulation.quantize(uneven(*shape), granularity)
    assert_same_bits(on(device, cast).dequantize(), dequantized(cast))


@each("out_dtype", FLOAT_DTYPES)
@each("dtype", FP8_DTYPES)
def test_every_code_under_scales_from_tiny_to_not_finite(device, dtype, out_dtype):
    scale = torch.tensor([1e-38, 1e-7, 0.3, 1, -2, 300, 3e38, 0, torch.inf, torch.nan]).view(-1, 1)
    codes = torch.arange(256).to(torch.uint8).repeat(len(scale), 1)
    cast = Cast(codes.view(dtype), scale, "row")
    assert_same_bits(on(device, cast).dequantize(out_dtype), dequantized(cast, out_dtype))


@each("out_dtype", FLOAT_DTYPES)
def test_finite_values_saturate_and_others_stay_as_they_are(device, out_dtype):
    data = torch.tensor([[57344, -57344, torch.inf, -torch.inf, torch.nan]]).to(E5M2)
    actual = on(device, Cast(data, torch.tensor(1e38), "tensor")).dequantize(out_dtype)
    largest = torch.finfo(out_dtype).max
    expected = torch.tensor([[largest, -largest, torch.inf, -torch.inf, torch.nan]])
    assert_same_bits(actual, expected.to(out_dtype))


@each("view", VIEWS)
@each("granularity", ["row", "column", (1, 128), (128, 128)])
def test_data_and_scale_may_have_any_strides(device, granularity, view):
    cast = emulation.quantize(uneven(2, 131, 141), granularity)
    data, scale = view(cast.data.to(device)), view(cast.scale.to(device))
    assert_same_bits(octavo.Quantized(data, scale, granularity).dequantize(), dequantized(cast))


@each(
    "granularity, swapped",
    list(
        zip(GRANULARITIES, ["tensor", "column", "row", (128, 1), (1, 128), (128, 128)], strict=True)
    ),
)
def test_transposing_is_a_view_that_turns_the_granularity(device, granularity, swapped):
    x = uneven(2, 131, 300)
    quantized = octavo.quantize(x.to(device), granularity)
    transposed = quantized.mT
    assert transposed.shape == (2, 300, 131)
    assert transposed.data.data_ptr() == quantized.data.data_ptr()
    assert transposed.scale.data_ptr() == quantized.scale.data_ptr()
    assert_same_cast(transposed, emulation.quantize(x.mT, swapped))
    assert_same_bits(transposed.dequantize(), quantized.dequantize().mT)


def test_a_granularity_read_from_json_is_a_list():
    assert octavo.quantize(uneven(3, 5), [1, 128]).granularity == (1, 128)


def test_it_can_be_copied_and_saved(tmp_path):
    quantized = octavo.quantize(uneven(3, 140), (1, 128))
    torch.save(quantized, tmp_path / "quantized.pt")
    assert_same_cast(torch.load(tmp_path / "quantized.pt", weights_only=True), quantized)
    assert_same_cast(copy.deepcopy(quantized), quantized)


def test_a_pickle_holds_only_the_public_name():
    pickled = pickle.dumps(octavo.quantize(uneven(3, 5)), protocol=2)
    assert b"octavo\nQuantized\n" in pickled
    assert b"octavo._" not in pickled
    assert b"_granularity" not in pickled


def test_repr_describes_it_without_its_values():
    assert repr(octavo.quantize(uneven(3, 5), dtype=E4M3)) == (
        "Quantized(shape=[3, 5], dtype=torch.float8_e4m3fn, granularity='row', device='cpu')"
    )
