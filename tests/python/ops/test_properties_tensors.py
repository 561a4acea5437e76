"""The operations on tensors, for any shape, layout, dtype and value, beside their references."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import emulation
import octavo
import wire_reference
from checks import assert_any_product, assert_same_bits, assert_same_cast
from emulation import E4M3, E5M2, real_values
from octavo import codec
from pruning import ACTIVATIONS, KEEPS, assert_pruned_as, prune
from samples import A_GRANULARITIES, B_GRANULARITIES, GRANULARITIES, each, scale_shape
from strategies import (
    casts,
    float_dtypes,
    fp8_dtypes,
    laid_out,
    leading_shapes,
    lengths,
    matrix_shapes,
    operands,
    scale_tensors,
    scales,
    tensors,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SCALE_EXPONENTS = (-50, 30)


def draw_scale(data, shape, device):
    """A given scale in any of its forms: as Octavo takes it, and as the reference does."""
    if data.draw(st.booleans()):
        number = data.draw(scales)
        return number, torch.full(shape, number)
    scale = data.draw(scale_tensors(data.draw(st.sampled_from([shape, ()]))))
    return scale.on(device), scale.values.expand(shape)


def draw_quantized(data, device, shape, granularities, dtype, exponents=SCALE_EXPONENTS):
    """With its real values."""
    granularity = data.draw(st.sampled_from(granularities))
    codes, scale = data.draw(casts(shape, granularity, dtype, exponents))
    values = real_values(emulation.Cast(codes.values, scale.values, granularity))
    return octavo.Quantized(codes.on(device), scale.on(device), granularity), values


@each("granularity", GRANULARITIES)
@given(data=st.data(), shape=matrix_shapes(), dtype=fp8_dtypes, has_scale=st.booleans())
def test_quantize(device, granularity, data, shape, dtype, has_scale):
    x = data.draw(tensors(shape))
    if has_scale:
        pair = draw_scale(data, scale_shape(shape, granularity), device)
        ours, theirs = ({"scale": scale} for scale in pair)
    else:
        options = {"power_of_two": st.booleans(), "amax_limit": st.none() | scales}
        ours = theirs = data.draw(st.fixed_dictionaries(options))
    assert_same_cast(
        octavo.quantize(x.on(device), granularity, dtype=dtype, **ours),
        emulation.quantize(x.values, granularity, dtype=dtype, **theirs),
    )


@each("dtype", [E4M3, E5M2])
@given(data=st.data(), shape=matrix_shapes(), out_dtype=float_dtypes)
def test_dequantize_and_transpose(device, dtype, data, shape, out_dtype):
    cast, values = draw_quantized(data, device, shape, GRANULARITIES, dtype, (-126, 127))
    largest = torch.finfo(out_dtype).max
    expected = values.clamp(-largest, largest).where(values.isfinite(), values)
    expected = expected.float().to(out_dtype)
    assert_same_bits(cast.dequantize(out_dtype), expected)
    assert_same_bits(cast.mT.dequantize(out_dtype), expected.mT)


@st.composite
def product_shapes(draw):
    leading, (m, n, k) = draw(leading_shapes), (draw(lengths()) for _ in range(3))
    return (*leading, m, k), (*draw(st.sampled_from([(), leading])), k, n)


def draw_bias(data, columns, device):
    bias = data.draw(st.none() | operands((columns,)))
    return (None, None) if bias is None else (bias.on(device), bias.values)


@each("a_dtype, b_dtype", [(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)])
@given(data=st.data(), shapes=product_shapes(), out_dtype=float_dtypes)
def test_matmul(device, a_dtype, b_dtype, data, shapes, out_dtype):
    a, a_values = draw_quantized(data, device, shapes[0], A_GRANULARITIES, a_dtype)
    b, b_values = draw_quantized(data, device, shapes[1], B_GRANULARITIES, b_dtype)
    bias, bias_values = draw_bias(data, shapes[1][-1], device)
    product = octavo.matmul(a, b, bias, out_dtype=out_dtype)
    assert product.dtype == out_dtype
    assert_any_product(product, a_values, b_values, bias_values)


@given(data=st.data(), shapes=product_shapes(), out_dtype=fp8_dtypes)
def test_matmul_with_an_fp8_result(device, data, shapes, out_dtype):
    a, _ = draw_quantized(data, device, shapes[0], A_GRANULARITIES, E4M3, (-12, 2))
    b, _ = draw_quantized(data, device, shapes[1], B_GRANULARITIES, E4M3, (-12, 2))
    bias, _ = draw_bias(data, shapes[1][-1], device)
    out_scale, scale = draw_scale(data, (), device)
    wide = octavo.matmul(a, b, bias, out_dtype=torch.float32).cpu()
    assert_same_cast(
        octavo.matmul(a, b, bias, out_dtype=out_dtype, out_scale=out_scale),
        emulation.quantize(wide, "tensor", dtype=out_dtype, scale=scale),
    )


@each("activation", ACTIVATIONS)
@given(data=st.data(), shape=matrix_shapes(), keep=st.sampled_from(KEEPS), has_scale=st.booleans())
def test_sparsify(device, activation, data, shape, keep, has_scale):
    x = data.draw(tensors(shape))
    ours, theirs = draw_scale(data, (*shape[:-1], 1), device) if has_scale else (None, None)
    sparse = octavo.sparse.sparsify(x.on(device), activation=activation, keep=keep, scale=ours)
    assert_pruned_as(sparse, prune(x.values, activation, keep, scale=theirs))


@each("is_first", [True, False])
@given(data=st.data(), shapes=product_shapes(), dtype=fp8_dtypes, out_dtype=float_dtypes)
def test_matmul_with_a_sparse_operand(device, is_first, data, shapes, dtype, out_dtype):
    a_shape, (*leading, k, n) = shapes
    x = data.draw(operands(a_shape if is_first else (*leading, n, k)))
    sparse, pruned = octavo.sparse.sparsify(x.on(device)), prune(x.values).values
    choice = (shapes[1], B_GRANULARITIES) if is_first else (a_shape, ["tensor", "row", (128, 128)])
    dense, values = draw_quantized(data, device, *choice, dtype)
    # Opposite a dropped place, the devices differ on a code that isn't finite.
    codes = dense.data.float().nan_to_num(0, 0, 0).to(dtype)
    dense = (
        dense
        if values.isfinite().all()
        else octavo.Quantized(codes, dense.scale, dense.granularity)
    )
    values = values.nan_to_num(0, 0, 0)
    bias, bias_values = draw_bias(data, n, device)
    ours = (sparse, dense) if is_first else (dense, sparse.mT)
    theirs = (pruned, values) if is_first else (values, pruned.mT)
    assert_any_product(octavo.matmul(*ours, bias, out_dtype=out_dtype), *theirs, bias_values)


@each("backward", [False, True])
@given(data=st.data(), leading=leading_shapes, columns=lengths(), dtype=float_dtypes)
def test_the_codec(device, backward, data, leading, columns, dtype):
    rows = data.draw(st.sampled_from([(), (7,), (21,)]))
    x = data.draw(tensors((*leading, *rows, columns)))
    payload = wire_reference.encode(x.values, backward)
    assert_same_bits(codec.encode(x.on(device), backward=backward), payload)
    decoded = codec.decode(data.draw(laid_out(payload)).on(device), backward=backward, dtype=dtype)
    assert_same_bits(decoded, wire_reference.decode(payload, backward, dtype))


@given(
    data=st.data(),
    shape=st.tuples(lengths(1, 30), lengths(1)),
    row_dim=st.integers(1, 40).map(lambda words: 4 * words),
    backward=st.booleans(),
    dtype=float_dtypes,
)
def test_the_padded_codec(device, data, shape, row_dim, backward, dtype):
    x = data.draw(tensors(shape))
    payload = wire_reference.encode_padded(x.values, row_dim, backward)
    assert_same_bits(codec.encode_padded(x.on(device), row_dim, backward=backward), payload)
    columns = data.draw(st.none() | lengths(0, shape[1] + -shape[1] % row_dim))
    options = {"backward": backward, "dtype": dtype, "columns": columns}
    decoded = codec.decode_padded(data.draw(laid_out(payload)).on(device), row_dim, **options)
    assert_same_bits(decoded, wire_reference.decode_padded(payload, row_dim, **options))


@given(data=st.data(), rows=lengths(0, 40), words=st.integers(1, 40), backward=st.booleans())
def test_the_codec_for_torchrec(device, data, rows, words, backward):
    x, comm = data.draw(tensors((rows * 4 * words,))), codec.CommCodec(4 * words, backward)
    payload = wire_reference.encode(x.values.reshape(rows, 4 * words), backward)
    context = comm.create_context()
    assert comm.calc_quantized_size(x.values.numel(), context) == payload.numel()
    assert_same_bits(comm.encode(x.on(device), context), payload.flatten())
    decoded = comm.decode(data.draw(laid_out(payload.flatten())).on(device), context)
    assert_same_bits(decoded, wire_reference.decode(payload, backward).flatten())
