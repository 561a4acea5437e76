"""quantize gives the bits of its formula, for every granularity, option and shape."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import emulation
import octavo
from checks import assert_same_bits, assert_same_cast, bits
from samples import FLOAT_DTYPES, FP8_DTYPES, GRANULARITIES, each, scale_shape, uneven

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SHAPES = [(1, 1), (1, 129), (129, 1), (17, 16), (128, 128), (192, 192), (257, 1368)]
STACKS = [(1, 5, 7), (3, 130, 40), (2, 3, 17, 130)]
EMPTY_SHAPES = [(0, 130), (130, 0), (0, 0), (0, 3, 130), (2, 0, 130), (2, 3, 0)]
OPTIONS = {
    "plain": {},
    "power_of_two": {"power_of_two": True},
    "amax_limit": {"amax_limit": 1.3},
    "both": {"power_of_two": True, "amax_limit": 1.3},
}


def assert_follows_formula(device, x, granularity, **options):
    actual = octavo.quantize(x.to(device), granularity, **options)
    assert actual.data.device.type == device
    assert_same_cast(actual, emulation.quantize(x, granularity, **options))


@each("options", OPTIONS)
@each("dtype", FP8_DTYPES)
@each("x_dtype", FLOAT_DTYPES)
@each("granularity", GRANULARITIES)
def test_every_dtype_and_option(device, granularity, x_dtype, dtype, options):
    x = uneven(131, 264, dtype=x_dtype)
    assert_follows_formula(device, x, granularity, dtype=dtype, **OPTIONS[options])


@each("shape", SHAPES + STACKS + EMPTY_SHAPES)
@each("granularity", GRANULARITIES)
def test_shapes(device, granularity, shape):
    assert_follows_formula(device, uneven(*shape), granularity)


@each("x_dtype", [torch.float32, torch.bfloat16])
def test_rows_of_each_length_at_which_the_kernel_changes(device, x_dtype):
    for power in range(3, 18):
        for columns in (2**power - 1, 2**power, 2**power + 8):
            assert_follows_formula(device, uneven(3, columns, dtype=x_dtype), "row")


@each("x_dtype", FLOAT_DTYPES)
@each("shape", [(1, 128), (1, 8192), (7, 384), (64, 256), (65, 256)])
def test_few_rows_of_whole_tiles(device, shape, x_dtype):
    x = uneven(*shape, dtype=x_dtype)
    x[-1, 0], x[0, -1] = torch.inf, torch.nan
    scale = torch.rand(scale_shape(shape, (1, 128))) + 0.5
    for view in (x, x.repeat_interleave(2, 1)[:, ::2]):
        assert_follows_formula(device, view, (1, 128))
        assert_follows_formula(device, view.mT, (128, 1), power_of_two=True)
    given_scale = octavo.quantize(x.to(device), (1, 128), scale=scale.to(device))
    assert_same_cast(given_scale, emulation.quantize(x, (1, 128), scale=scale))


@each("granularity", ["tensor", "row", "column", (1, 128)])
def test_more_matrices_than_a_grid_dimension_holds(device, granularity):
    assert_follows_formula(device, uneven(2**16 + 1, 2, 3), granularity)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 300), st.integers(1, 300)),
    granularity=st.sampled_from(GRANULARITIES),
    x_dtype=st.sampled_from(FLOAT_DTYPES),
    dtype=st.sampled_from(FP8_DTYPES),
    power_of_two=st.booleans(),
    exponent=st.integers(-140, 127),
)
def test_any_shape_and_size(device, shape, granularity, x_dtype, dtype, power_of_two, exponent):
    torch.manual_seed(0)
    x = (uneven(*shape, dtype=torch.float64) * 2.0**exponent).to(x_dtype)
    assert_follows_formula(device, x, granularity, dtype=dtype, power_of_two=power_of_two)


@each("dtype", FP8_DTYPES)
@each("granularity", GRANULARITIES)
def test_given_scales(device, granularity, dtype):
    x = uneven(2, 131, 264)
    scale = (torch.rand(scale_shape(x.shape, granularity)) + 0.1) / torch.finfo(dtype).max
    actual = octavo.quantize(x.to(device), granularity, dtype=dtype, scale=scale.to(device))
    assert_same_cast(actual, emulation.quantize(x, granularity, dtype=dtype, scale=scale))


@each("granularity", GRANULARITIES)
def test_one_given_number_serves_every_group(device, granularity):
    x = uneven(131, 140)
    scale = torch.full(scale_shape(x.shape, granularity), 0.03)
    expected = emulation.quantize(x, granularity, scale=scale)
    for number in (0.03, torch.tensor(0.03, device=device)):
        assert_same_cast(octavo.quantize(x.to(device), granularity, scale=number), expected)


def test_the_result_keeps_its_scale_when_the_given_one_changes(device):
    scale = torch.tensor(0.5, device=device)
    quantized = octavo.quantize(torch.ones(2, 2, device=device), "tensor", scale=scale)
    scale.mul_(3)
    assert quantized.scale.item() == 0.5


def test_edge_blocks_have_scales_of_their_own(device):
    sizes = torch.tensor([[1.0, 2.0**-20], [2.0**10, 2.0**-10]])
    x = 448 * sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :192]
    quantized = octavo.quantize(x.to(device), (128, 128))
    assert_same_bits(quantized.scale, sizes)
    assert_same_bits(quantized.dequantize(), x)


def test_the_default_is_e4m3_by_rows(device):
    x = uneven(5, 40)
    expected = emulation.quantize(x, "row", dtype=torch.float8_e4m3fn, power_of_two=False)
    assert_same_cast(octavo.quantize(x.to(device)), expected)


def test_the_input_is_untouched_and_autograd_is_left_out(device):
    x = uneven(5, 40).to(device).requires_grad_()
    before = x.detach().clone()
    quantized = octavo.quantize(x)
    assert_same_bits(x, before)
    assert not quantized.data.requires_grad
    assert not quantized.scale.requires_grad


@pytest.mark.gpu
@each("dtype", FP8_DTYPES)
@each("granularity", GRANULARITIES)
def test_the_gpu_gives_the_bits_of_the_cpu_down_to_its_nans(granularity, dtype):
    x = uneven(1100, 1368)
    x[3, 5], x[700, 1367] = -torch.nan, torch.inf
    cpu, gpu = (octavo.quantize(x.to(place), granularity, dtype=dtype) for place in ("cpu", "cuda"))
    assert torch.equal(bits(gpu.data).cpu(), bits(cpu.data))
    assert torch.equal(bits(gpu.scale).cpu(), bits(cpu.scale))
    assert torch.equal(bits(gpu.dequantize()).cpu(), bits(cpu.dequantize()))
