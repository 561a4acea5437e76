"""matmul against float64 on the same operands."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import emulation
import octavo
from checks import assert_equal, assert_product_of, assert_same_bits
from emulation import E4M3, E5M2, real_values
from samples import (
    A_GRANULARITIES,
    B_GRANULARITIES,
    FLOAT_DTYPES,
    each,
    on,
    small_integers,
    uneven,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")

DTYPE_PAIRS = [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)]
# Scales applied after the sum, in each step of it for a alone, and in each step for both.
SCALINGS = [("row", "column"), ((1, 128), "tensor"), ((1, 128), (128, 128))]


def assert_exact(device, a, b, bias=None, out_dtype=torch.float32, **options):
    """For operands from `small_integers`."""
    a, b = on(device, a), on(device, b)
    exact = real_values(a) @ real_values(b)
    if bias is not None:
        bias = bias.to(device)
        exact += bias
    actual = octavo.matmul(a, b, bias, out_dtype=out_dtype, **options)
    assert actual.dtype == out_dtype
    assert actual.is_contiguous()
    assert_equal(actual, exact.to(out_dtype))


@each("a_dtype, b_dtype", DTYPE_PAIRS)
@each("b_granularity", B_GRANULARITIES)
@each("a_granularity", A_GRANULARITIES)
class TestEveryPairOfOperands:
    def test_on_real_numbers(self, device, a_granularity, b_granularity, a_dtype, b_dtype):
        a = emulation.quantize(uneven(131, 300), a_granularity, dtype=a_dtype)
        b = emulation.quantize(uneven(300, 141), b_granularity, dtype=b_dtype)
        actual = octavo.matmul(on(device, a), on(device, b), out_dtype=torch.float32)
        assert_product_of(actual, a, b)

    @each("fast", [False, True])
    def test_on_integers(self, device, a_granularity, b_granularity, a_dtype, b_dtype, fast):
        a = small_integers((131, 300), a_granularity, a_dtype)
        b = small_integers((300, 141), b_granularity, b_dtype)
        assert_exact(device, a, b, fast_accumulation=fast)


@each("columns", [136, 141])
@each("bias_dtype", [None, *FLOAT_DTYPES])
@each("out_dtype", FLOAT_DTYPES)
def test_the_sum_with_the_bias_is_rounded_once(device, out_dtype, bias_dtype, columns):
    a, b = small_integers((131, 300), "row"), small_integers((300, columns), "column")
    bias = None if bias_dtype is None else (torch.randint(-99, 99, (columns,)) / 16).to(bias_dtype)
    assert_exact(device, a, b, bias, out_dtype)


@each(
    "m, k, n",
    [
        (1, 1, 1),
        (1, 300, 200),
        (200, 300, 1),
        (17, 1, 144),
        (17, 1368, 33),
        (17, 20, 50257),
        (128, 128, 128),
        (129, 129, 257),
        (520, 2049, 70),
    ],
)
@each("a_granularity, b_granularity", SCALINGS)
def test_shapes(device, a_granularity, b_granularity, m, k, n):
    a, b = small_integers((m, k), a_granularity), small_integers((k, n), b_granularity)
    assert_exact(device, a, b, torch.randint(-9, 9, (n,)).float())


@pytest.mark.gpu
@each("out_dtype", [torch.bfloat16, torch.float32])
@each("m, k, n", [(1100, 1300, 1544), (4200, 1030, 4360), (4200, 130, 4361), (40000, 260, 136)])
@each("a_granularity, b_granularity", SCALINGS)
def test_shapes_with_wide_tiles_and_many_waves(a_granularity, b_granularity, m, k, n, out_dtype):
    a = small_integers((m, k), a_granularity, device="cuda")
    b = small_integers((k, n), b_granularity, device="cuda")
    assert_exact("cuda", a, b, torch.randint(-9, 9, (n,)).float(), out_dtype)


@each("shared_b", [False, True])
@each("leading", [(1,), (3,), (2, 3)])
@each("a_granularity, b_granularity", [*SCALINGS, ("tensor", "tensor"), ((128, 128), "column")])
def test_stacks(device, a_granularity, b_granularity, leading, shared_b):
    a = small_integers((*leading, 130, 144), a_granularity)
    b = small_integers((144, 135) if shared_b else (*leading, 144, 135), b_granularity)
    assert_exact(device, a, b, torch.randint(-9, 9, (135,)).float())


def test_more_matrices_than_a_grid_dimension_holds(device):
    count = 2**16 + 1
    assert_exact(
        device, small_integers((count, 2, 3), "row"), small_integers((count, 3, 2), "column")
    )


@each("a_shape, b_shape", [((0, 5), (5, 3)), ((3, 5), (5, 0)), ((0, 3, 5), (0, 5, 3))])
@each("a_granularity, b_granularity", SCALINGS)
def test_an_empty_output(device, a_granularity, b_granularity, a_shape, b_shape):
    a, b = small_integers(a_shape, a_granularity), small_integers(b_shape, b_granularity)
    assert_exact(device, a, b)


@each("b_granularity", B_GRANULARITIES)
@each("a_granularity", A_GRANULARITIES)
def test_a_sum_of_nothing_is_zero_or_the_bias(device, a_granularity, b_granularity):
    a = octavo.quantize(torch.ones(130, 0, device=device), a_granularity)
    b = octavo.quantize(torch.ones(0, 70, device=device), b_granularity)
    bias = torch.randn(70, device=device)
    assert_equal(octavo.matmul(a, b), torch.zeros(130, 70))
    assert_equal(octavo.matmul(a, b, bias, out_dtype=torch.float32), bias.expand(130, 70))


@given(
    sizes=st.tuples(*[st.integers(1, 300)] * 3),
    a_granularity=st.sampled_from(A_GRANULARITIES),
    b_granularity=st.sampled_from(B_GRANULARITIES),
    out_dtype=st.sampled_from(FLOAT_DTYPES),
)
def test_any_shape_straight_from_quantize(device, sizes, a_granularity, b_granularity, out_dtype):
    torch.manual_seed(0)
    m, k, n = sizes
    a = octavo.quantize(torch.randn(m, k).to(device), a_granularity)
    b = octavo.quantize(torch.randn(k, n).to(device), b_granularity)
    bias = torch.randn(n).to(device)
    assert_product_of(octavo.matmul(a, b, bias, out_dtype=out_dtype), a, b, bias)


def test_the_default_is_bfloat16_with_promotion(device):
    a, b = (octavo.quantize(torch.rand(20, 4096).to(device)) for _ in range(2))
    expected = octavo.matmul(a, b.mT, out_dtype=torch.bfloat16, fast_accumulation=False)
    assert_same_bits(octavo.matmul(a, b.mT), expected)
