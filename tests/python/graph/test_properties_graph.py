"""Fake quantization and its rewriting, for any shape, layout, dtype and value."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import emulation
from checks import assert_any_product, assert_same_bits
from emulation import E4M3, E5M2, real_values
from octavo import graph
from samples import each
from strategies import (
    float_dtypes,
    fp8_dtypes,
    leading_shapes,
    lengths,
    matrix_shapes,
    operands,
    scale_tensors,
    scales,
    tensors,
)

any_shapes = leading_shapes | matrix_shapes(most=40)


def real_codes(x, scale, dtype):
    return real_values(emulation.quantize(x, "tensor", dtype=dtype, scale=scale))


def rounded(x, scale, dtype):
    return real_codes(x, scale, dtype).float().to(x.dtype)


def both_passes(function, x, gradient):
    y = function(x.requires_grad_())
    return y.detach(), torch.autograd.grad(y, x, gradient)[0]


def assert_rounded(results, x, gradient, of_gradient, scale, dtype):
    assert_same_bits(results[0], x if of_gradient else rounded(x, scale, dtype), "the value")
    expected = rounded(gradient, scale, dtype) if of_gradient else gradient
    assert_same_bits(results[1], expected, "the gradient")


@each("function", [graph.fake_quantize, graph.fake_quantize_gradient])
@given(data=st.data(), shape=any_shapes, dtype=float_dtypes, fp8=fp8_dtypes)
def test_fake_quantization(device, function, data, shape, dtype, fp8):
    x, gradient = (data.draw(tensors(shape, dtype)) for _ in range(2))
    if data.draw(st.booleans()):
        ours = data.draw(scales)
        theirs = torch.tensor(ours)
    else:
        scale = data.draw(scale_tensors([data.draw(st.sampled_from([n, 1])) for n in shape]))
        ours, theirs = scale.on(device), scale.values
    results = both_passes(lambda x: function(x, ours, fp8), x.on(device), gradient.on(device))
    of_gradient = function is graph.fake_quantize_gradient
    assert_rounded(results, x.values, gradient.values, of_gradient, theirs, fp8)


@each("of_gradient", [False, True])
@given(data=st.data(), length=st.integers(1, 3), fp8=fp8_dtypes)
def test_delayed_scaling(device, of_gradient, data, length, fp8):
    module = graph.DelayedScaling(length, fp8, gradient=of_gradient).to(device)
    history = [0.0] * length
    for is_training in data.draw(st.lists(st.sampled_from([True, True, False]), max_size=5)):
        x = data.draw(any_shapes.flatmap(tensors))
        has_amax = x.values.numel() and x.values.isfinite().all()
        amax = x.values.abs().max().item() if has_amax else 0.0
        peak = torch.tensor(max(history) or amax, device=device)
        # A GPU divides by a number as it multiplies by its reciprocal.
        scale = (peak / torch.finfo(fp8).max).clamp(min=2.0**-126).where(peak > 0, 1).cpu()
        results = both_passes(module.train(is_training), x.on(device), x.on(device))
        assert_rounded(results, x.values, x.values, of_gradient, scale, fp8)
        if is_training and amax:
            history = [amax, *history[:-1]]
        assert module.amax_history.tolist() == history


@settings(max_examples=settings().max_examples // 5)
@given(data=st.data(), sizes=st.tuples(*[lengths(1, 140)] * 3))
def test_a_rewritten_layer(device, data, sizes):
    """In float32, where fake quantization rounds nothing but the codes."""
    m, k, n = sizes
    drawn = [data.draw(operands(shape, torch.float32)) for shape in ((m, k), (n, k), (m, n))]
    given_scales = [data.draw(scale_tensors((), (-40, 20))).values for _ in drawn]
    x, weight, gradient = (each.on(device) for each in drawn)

    def layer(x, weight, x_scale, weight_scale, gradient_scale):
        y = graph.fake_quantize(x, x_scale) @ graph.fake_quantize(weight, weight_scale).T
        return graph.fake_quantize_gradient(y, gradient_scale)

    arguments = x.requires_grad_(), weight.requires_grad_(), *(s.to(device) for s in given_scales)
    y = graph.rewrite(layer, arguments, strict=True)(*arguments)
    dx, dw = torch.autograd.grad(y, arguments[:2], gradient)
    values = (each.values for each in drawn)
    x, weight, gradient = map(real_codes, values, given_scales, (E4M3, E4M3, E5M2))
    assert_any_product(y, x, weight.T, name="Y")
    assert_any_product(dx, gradient, weight, name="dX")
    assert_any_product(dw, gradient.T, x, name="dW")


def test_a_value_that_rounds_up_beyond_its_dtype_overflows(device):
    """A clamp after the scale would keep a compiler from moving that scale into a product."""
    x = torch.tensor([65504, 60000], dtype=torch.float16, device=device)
    assert graph.fake_quantize(x, 256.0).tolist() == [torch.inf, 61440]
