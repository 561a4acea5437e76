"""Running out of memory raises PyTorch's usual error, and later calls give the right bits."""

import pytest
import torch

import octavo
from checks import assert_same_bits
from fresh_process import output_of
from layers import layers_of
from samples import each


def test_wherever_a_pass_runs_out(device):
    program = f"import scarce_memory; scarce_memory.print_failures({device!r})"
    # Each tensor is then mapped for itself, and none fits in memory that was freed before.
    lines = output_of(program, MALLOC_MMAP_THRESHOLD_="65536", OMP_NUM_THREADS="1")
    assert len(lines) == 2 * len(layers_of(8, "cpu"))
    assert [line for line in lines if line.endswith(" 0")] == [], "these never ran out"


def _outer_product(x):
    column = octavo.quantize(x[:1, :1], "tensor")
    tall = octavo.Quantized(column.data.expand(len(x), 1), column.scale, "tensor")
    return octavo.matmul(tall, tall.mT)


def _dequantize(x):
    one = octavo.quantize(x[:1, :1], "tensor")
    return octavo.Quantized(one.data.expand(x.shape), one.scale, "tensor").dequantize()


OPERATIONS = {
    "quantize": lambda x: octavo.quantize(x).dequantize(),
    "dequantize": _dequantize,
    "matmul": _outer_product,
    "sparsify": lambda x: octavo.sparse.sparsify(x).dequantize(),
    "encode": octavo.codec.encode,
    "decode": lambda x: octavo.codec.decode(octavo.codec.encode(x[:1, :16]).expand(x.numel(), -1)),
}


@each("name", OPERATIONS)
def test_a_result_that_no_machine_can_hold(device, name):
    operation, one = OPERATIONS[name], torch.randn(1, 1, device=device)
    before = operation(one.expand(32, 32))
    expected = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    with pytest.raises(expected, match=r"CUDA out of memory|can't allocate memory"):
        operation(one.expand(2**24, 2**24))
    assert_same_bits(operation(one.expand(32, 32)), before)
