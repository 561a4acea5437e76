"""`graph.fake_quantize` and `fake_quantize_gradient`, held to the codes of `octavo.quantize`."""

import pytest
import torch

import octavo
from checks import assert_equal, assert_same_bits, pattern
from emulation import E4M3, E5M2
from octavo.graph import fake_quantize, fake_quantize_gradient
from samples import FLOAT_DTYPES, FP8_DTYPES, NOT_FINITE, each, scale_shape, uneven


def rounded_gradient(gradient, *arguments):
    y = torch.zeros_like(gradient, requires_grad=True)
    return torch.autograd.grad(fake_quantize_gradient(y, *arguments), y, gradient)[0]


both_roundings = each("rounding", [fake_quantize, rounded_gradient])


@both_roundings
@each("dtype", FLOAT_DTYPES)
@each("fp8", FP8_DTYPES)
@each("granularity", ["tensor", "row", "column"])
def test_the_values_are_those_of_quantize(device, rounding, dtype, fp8, granularity):
    x = uneven(3, 33, 50, dtype=dtype).to(device)
    x[0, 0, :3] = torch.tensor(NOT_FINITE)
    scale = (0.5 + torch.rand(scale_shape(x.shape, granularity))).to(device) / torch.finfo(fp8).max
    expected = octavo.quantize(x, granularity, dtype=fp8, scale=scale).dequantize(dtype)
    assert_same_bits(rounding(x, scale, fp8), expected)


@both_roundings
@each("scale", [1, 0.956, 0.1, 3e-3, 2.0**-126])
def test_a_number_is_rounded_to_float32_before_it_is_inverted(device, rounding, scale):
    codes = torch.arange(0x7F, dtype=torch.uint8).view(E4M3).float()
    ties = ((codes[1:] + codes[:-1]) / 2 * scale).view(1, -1).to(device)
    expected = octavo.quantize(ties, "tensor", scale=scale).dequantize()
    assert_same_bits(rounding(ties, scale, E4M3), expected)


def test_values_default_to_e4m3_and_gradients_to_e5m2():
    x = torch.tensor([500.0, -10000.0, 1e6, 1.1])
    assert fake_quantize(x, 1).tolist() == [448, -448, 448, 1.125]
    assert rounded_gradient(x, 1).tolist() == [512, -10240, 57344, 1]


@both_roundings
@each("shape", [(), (0,), (5,), (0, 4)])
def test_any_rank_will_do(rounding, shape):
    assert_equal(rounding(torch.full(shape, 2.1), 0.5), torch.full(shape, 2.0))


def test_the_gradient_passes_where_a_value_saturates_and_the_scale_gets_none(device):
    x = torch.tensor([1e-9, 1.1, 1e4, -1e4], device=device, requires_grad=True)
    scale = torch.ones((), device=device, requires_grad=True)
    gradient = torch.tensor([1e-20, 1.01, -3.3, 1e20], device=device)
    fake_quantize(x, scale).backward(gradient)
    assert_same_bits(x.grad, gradient)
    fake_quantize_gradient(x, scale).backward(gradient)
    assert scale.grad is None
    assert not fake_quantize(x.detach(), scale).requires_grad


def test_the_result_and_the_scale_may_be_changed_in_place():
    x, scale = torch.tensor([-1.1, 1.1], requires_grad=True), torch.ones(())
    y = fake_quantize_gradient(x, scale)
    assert_same_bits(y, x)
    scale.fill_(1e-9)
    y.relu_().backward(torch.full((2,), 2.1))
    assert x.grad.tolist() == [0, 2]
    assert x[0] < 0


@each(("dtype", "by_column"), [(torch.float32, False), (torch.bfloat16, True)])
def test_both_compile_whole_and_once_for_any_token_count(device, dtype, by_column):
    scale = torch.linspace(0.01, 0.02, 24, device=device) if by_column else 0.01

    def function(x):
        return fake_quantize_gradient(fake_quantize(x, scale), scale, E5M2)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for stance, tokens in [("default", 16), ("fail_on_recompile", 33)]:
        x, gradient = (uneven(tokens, 24, dtype=dtype).to(device) for _ in range(2))
        x.requires_grad_()
        with torch.compiler.set_stance(stance):
            y = compiled(x)
        assert_same_bits(y, function(x))
        assert_same_bits(torch.autograd.grad(y, x, gradient)[0], rounded_gradient(gradient, scale))


@each("function", [fake_quantize, fake_quantize_gradient])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0], 1), TypeError, "… is a list, but must be a tensor"),
        ((torch.ones(2).double(), 1), TypeError, "… is torch.float64, but must be torch.float32"),
        ((torch.ones(2), 1, torch.int8), TypeError, "dtype is torch.int8, but must be"),
        ((torch.ones(2), None), TypeError, "scale is a NoneType, but must be a number or a tensor"),
        ((torch.ones(2), torch.tensor(1)), TypeError, "scale is torch.int64, but must be"),
        ((torch.ones(2), 0), ValueError, "scale is 0, but must be positive"),
        ((torch.ones(2), torch.nan), ValueError, "scale is nan, but must be positive"),
        ((torch.ones(2, 3), torch.ones(2)), ValueError, "scale has the shape [2], but must…[2, 3]"),
        ((torch.ones(3), torch.ones(1, 3)), ValueError, "scale has the shape [1, 3], but must…[3]"),
        ((torch.ones(2), torch.ones(2, device="meta")), ValueError, "scale is on meta, but … cpu"),
    ],
)
def test_a_bad_argument_is_named(function, arguments, error, message):
    with pytest.raises(error, match=pattern(f"graph.{function.__name__}: {message}")):
        function(*arguments)
