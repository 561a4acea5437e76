"""The reference gives known numbers, and the comparisons fail when they should."""

import pytest
import torch

import emulation
from checks import assert_equal, assert_product, assert_same_bits, bits
from samples import FP8_DTYPES, NOT_FINITE, each


def test_emulation_on_a_row_worked_out_by_hand():
    x = torch.tensor([[3.0, -1.0, 0.1, 0.0]])
    cast = emulation.quantize(x, power_of_two=True)
    assert cast.scale.item() == 1 / 128
    assert cast.data.float().tolist() == [[384, -128, 13, 0]]


@each("dtype", FP8_DTYPES)
def test_emulation_rounds_its_divisions_once(dtype):
    # A float64 quotient of two float32 numbers rounds on to the correctly rounded float32 one.
    amax = torch.rand(1000, 1) + 0.5
    multiplier = (torch.finfo(dtype).max / amax.double()).float()
    assert_same_bits(emulation.quantize(amax, dtype=dtype).scale, (1 / multiplier.double()).float())


def test_bits_tell_apart_neighbours_and_zeros():
    one, zero = torch.ones(3), torch.zeros(3)
    with pytest.raises(AssertionError, match=r"3 elements of \[3\] are wrong"):
        assert_same_bits((bits(one) + 1).view(torch.float32), one)
    with pytest.raises(AssertionError, match=r"is -0\.0 and should be 0\.0"):
        assert_same_bits(-zero, zero)


@each("stray", [*NOT_FINITE, 0.0])
def test_one_stray_element_fails(stray):
    a, b = torch.rand(300, 64).double(), torch.rand(64, 300).double()
    product = (a @ b).float()
    spoiled = product.clone()
    spoiled[17, 5] = stray
    with pytest.raises(AssertionError, match=r"at \[17, 5\]"):
        assert_product(spoiled, a, b)
    for compare in (assert_same_bits, assert_equal):
        with pytest.raises(AssertionError, match=r"at \[17, 5\]"):
            compare(spoiled, product)


def test_a_small_error_everywhere_fails(device):
    a, b = torch.rand(30, 64).double(), torch.rand(64, 30).double()
    with pytest.raises(AssertionError, match="the product"):
        assert_product((a @ b * 1.003).float().to(device), a, b)
