"""matmul gives the same bits however its operands lie in memory, and copies only when it must."""

import pytest
import torch

import octavo
from checks import assert_product_of, assert_same_bits
from samples import each, uneven
from views import VIEWS, every_second_column, one_element_in

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def product(a, b, bias=None):
    return octavo.matmul(a, b, bias, out_dtype=torch.float32)


def seen_through(view, quantized):
    return octavo.Quantized(view(quantized.data), view(quantized.scale), quantized.granularity)


@each("leading", [(), (2,)])
@each("granularities", [("row", "row"), ((1, 128), (128, 128))])
@each("view", VIEWS)
def test_any_view_of_either_operand(device, view, granularities, leading):
    x = octavo.quantize(uneven(*leading, 131, 300).to(device), granularities[0])
    weight = octavo.quantize(uneven(*leading, 141, 300).to(device), granularities[1])
    expected = product(x, weight.mT)
    assert_product_of(expected, x, weight.mT)
    assert_same_bits(product(seen_through(view, x), weight.mT), expected, "with a view of a")
    assert_same_bits(product(x, seen_through(view, weight).mT), expected, "with a view of b")


@each("dtype", [torch.float32, torch.bfloat16])
@each("view", [one_element_in, every_second_column])
def test_any_view_of_the_bias(device, view, dtype):
    a = octavo.quantize(uneven(20, 40).to(device))
    b = octavo.quantize(uneven(144, 40).to(device)).mT
    bias = torch.randn(144, dtype=dtype, device=device)
    assert_same_bits(product(a, b, view(bias)), product(a, b, bias))


REARRANGEMENTS = {
    "repeated matrices": lambda x: x[0, :1].expand(3, -1, -1),
    "repeated rows": lambda x: x[0, 0, :1].expand(20, -1),
    "unevenly spaced stack": lambda x: x[:, :2],
    "swapped leading dimensions": lambda x: x.transpose(0, 1),
    "stack within the rows": lambda x: x[0].transpose(0, 1),
}


@each("name", REARRANGEMENTS)
def test_unusual_strides(device, name):
    a, b = (
        seen_through(REARRANGEMENTS[name], octavo.quantize(uneven(2, 3, 20, 144).to(device)))
        for _ in range(2)
    )
    a_copy, b_copy = (seen_through(torch.Tensor.contiguous, operand) for operand in (a, b))
    assert_same_bits(product(a, b.mT), product(a_copy, b_copy.mT))


@each("granularities", [("row", "row"), ((1, 128), (128, 128)), ("tensor", "tensor")])
def test_the_usual_layout_needs_no_room_for_a_copy(device, granularities):
    x, weight = (octavo.quantize(uneven(200, 300).to(device), by) for by in granularities)
    columns_of_x = octavo.quantize(uneven(300, 200).to(device), "column")

    def workspace_bytes(*operands):
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            result = product(*operands)
        events = (each for each in profile.events() if each.name == "aten::empty")
        return (
            sum(each.cpu_memory_usage + each.device_memory_usage for each in events) - result.nbytes
        )

    assert 0 <= workspace_bytes(x, weight.mT) < x.data.numel()
    assert workspace_bytes(columns_of_x.mT, weight.mT) >= x.data.numel()
