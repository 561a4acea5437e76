"""quantize reads any view, and writes what a product can read in place."""

import pytest
import torch

import emulation
import octavo
from checks import assert_same_cast
from samples import GRANULARITIES, each, uneven
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@each("shape, dtype", [((2, 131, 141), torch.bfloat16), ((144, 256), torch.float32)])
@each("view", VIEWS)
@each("granularity", GRANULARITIES)
def test_a_view_gives_the_bits_of_a_contiguous_copy(device, granularity, view, shape, dtype):
    x = uneven(*shape, dtype=dtype)
    actual = octavo.quantize(view(x.to(device)), granularity)
    assert_same_cast(actual, emulation.quantize(x, granularity))


REARRANGEMENTS = {
    "repeated rows": lambda x: x[0, 0, :1].expand(130, -1),
    "repeated columns": lambda x: x[0, 0, :, :1].expand(-1, 130),
    "repeated matrices": lambda x: x[0, :1].expand(3, -1, -1),
    "overlapping rows": lambda x: x.flatten()[:400].unfold(0, 140, 3),
    "stack along the last axis": lambda x: x[0].permute(2, 0, 1),
    "unevenly spaced stack": lambda x: x[:, :2],
    "swapped leading dimensions": lambda x: x.transpose(0, 1),
    "negated lazily": lambda x: torch.complex(x, x).conj().imag,
}


@each("name", REARRANGEMENTS)
@each("granularity", GRANULARITIES)
def test_unusual_strides(device, granularity, name):
    x, rearrange = uneven(2, 3, 20, 140, dtype=torch.float32), REARRANGEMENTS[name]
    actual = octavo.quantize(rearrange(x.to(device)), granularity)
    assert_same_cast(actual, emulation.quantize(rearrange(x).clone(), granularity))


@each("view", VIEWS)
def test_a_given_scale_may_be_a_view(device, view):
    x, scale = uneven(5, 300), torch.rand(5, 3) / 100
    actual = octavo.quantize(x.to(device), (1, 128), scale=view(scale.to(device)))
    assert_same_cast(actual, emulation.quantize(x, (1, 128), scale=scale))


@each("shape", [(3, 1), (3, 17), (2, 3, 129)])
@each("granularity", GRANULARITIES)
def test_data_is_row_major_with_aligned_rows(device, granularity, shape):
    x = uneven(*shape).to(device)
    for data in (octavo.quantize(x, granularity).data, octavo.quantize(x.mT, granularity).data):
        assert data.stride(-1) == 1
        assert data.data_ptr() % 16 == 0
        assert all(stride % 16 == 0 for stride in data.stride()[:-1])
