"""A tensor that is mapped from a checkpoint file may start at any byte."""

import torch

import octavo
from checks import assert_same_bits, assert_same_cast
from passes import Inputs, assert_same_results, run, run_function
from samples import FLOAT_DTYPES, each, uneven


def misaligned(x):
    shifted = torch.frombuffer(bytearray(x.nbytes + 1), dtype=x.dtype, offset=1)
    assert shifted.data_ptr() % x.itemsize != 0
    return shifted.view(x.shape).copy_(x)


@each("dtype", FLOAT_DTYPES)
@each("name", Inputs._fields)
def test_linear(name, dtype):
    inputs = Inputs.normal(17, 40, 24, dtype)
    shifted = inputs._replace(**{name: misaligned(getattr(inputs, name))})
    assert_same_results(run(shifted), run(inputs))


def test_compiled_linear():
    inputs = Inputs.normal(17, 40, 24)
    compiled = torch.compile(octavo.linear, fullgraph=True, backend="aot_eager")
    assert_same_results(run_function(compiled, Inputs(*map(misaligned, inputs))), run(inputs))


def test_quantize_dequantize_and_matmul():
    x, bias = uneven(17, 40), torch.randn(17)
    usual = octavo.quantize(x)
    assert_same_cast(octavo.quantize(misaligned(x)), usual)
    shifted = octavo.Quantized(usual.data, misaligned(usual.scale), "row")
    assert_same_bits(shifted.dequantize(), usual.dequantize())
    expected = octavo.matmul(usual, usual.mT, bias)
    assert_same_bits(octavo.matmul(shifted, shifted.mT, misaligned(bias)), expected)
