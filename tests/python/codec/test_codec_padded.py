"""The padded format: buckets, their tags, and payloads that are joined or damaged."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wire_reference as reference
from checks import assert_same_bits, bits
from octavo import codec
from samples import FLOAT_DTYPES, NOT_FINITE, each, uneven
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def assert_round_trip_matches(device, x, row_dim, backward=False):
    expected = reference.encode_padded(x, row_dim, backward)
    payload = codec.encode_padded(x.to(device), row_dim, backward=backward)
    assert_same_bits(payload, expected, "the payload")
    values = codec.decode_padded(payload, row_dim, backward=backward, dtype=x.dtype)
    assert values.shape == x.shape
    assert_same_bits(values, reference.decode_padded(expected, row_dim, backward, x.dtype))


@each(
    "shape, tags",
    [
        ((10,), (-2, -1, 2)),
        ((3, 10), (-2, -1, 2)),
        ((8,), (-1, 0)),
        ((1, 1, 8), (-1, 0)),
        ((2, 8), (-2, 0)),
        ((2, 1, 8), (-2, 0)),
        ((2, 4), (0,)),
        ((2, 1), (3,)),
    ],
)
def test_tags(device, shape, tags):
    payload = codec.encode_padded(torch.ones(shape, device=device), 4).cpu()
    assert_same_bits(reference.tags(payload, 4), torch.tensor(tags).int().expand(*shape[:-1], -1))


@each("backward, multiplier", [(False, 0x60A2A15D), (True, 0x6097C9CF)])
def test_amax_has_no_floor_at_any_row_count(device, backward, multiplier):
    payload = codec.encode_padded(torch.zeros(30, 100, device=device), 4, backward=backward).cpu()
    multipliers = reference.multipliers(reference.buckets_of(payload, 4))
    assert bits(multipliers).unique().tolist() == [multiplier]


@each("backward", [False, True])
@each("dtype", FLOAT_DTYPES)
@each(
    "shape, row_dim",
    [((1, 1), 4), ((23, 96), 32), ((5, 131), 12), ((2, 3, 7), 256), ((2, 9001), 4100)],
)
def test_any_shape_matches_the_reference(device, shape, row_dim, dtype, backward):
    assert_round_trip_matches(device, uneven(*shape, dtype=dtype), row_dim, backward)


@given(st.integers(1, 25), st.integers(1, 200), st.integers(1, 20), st.booleans())
def test_any_bucket_size_matches_the_reference(device, rows, columns, words, backward):
    assert_round_trip_matches(device, uneven(rows, columns), 4 * words, backward)


@each("shape, width", [((0,), 0), ((5, 0), 0), ((0, 10), 36), ((2, 0, 8), 24)])
def test_an_empty_tensor_stays_empty(device, shape, width):
    payload = codec.encode_padded(torch.empty(shape, device=device), 4)
    assert payload.shape == (*shape[:-1], width)
    assert codec.decode_padded(payload, 4, columns=shape[-1]).shape == shape
    assert codec.decode_padded(payload, 4).shape == (*shape[:-1], width // 12 * 4)


@each("view", VIEWS)
@each("shape", [(1, 5), (2, 3, 41)])
def test_input_and_payload_may_have_any_strides(device, shape, view):
    x = uneven(*shape)
    payload = reference.encode_padded(x, 8)
    assert_same_bits(codec.encode_padded(view(x.to(device)), 8), payload)
    values = codec.decode_padded(view(payload.to(device)), 8)
    assert_same_bits(values, reference.decode_padded(payload, 8))


@each("value", NOT_FINITE)
def test_a_value_that_is_not_finite_makes_its_bucket_nan_and_no_other(device, value):
    x = uneven(3, 21)
    expected = reference.decode_padded(reference.encode_padded(x, 8), 8)
    x[0, 9] = x[1, 20] = value
    expected[0, 8:16] = expected[1, 16:] = torch.nan
    assert_same_bits(codec.decode_padded(codec.encode_padded(x.to(device), 8), 8), expected)


@each("rows", [1, 5])
@each("widths", [(10, 8, 1, 23), (16, 16), (3, 3, 3), (2501, 7, 1200)])
def test_joined_payloads_decode_to_the_joined_values(device, widths, rows):
    payloads = [reference.encode_padded(uneven(rows, width), 8) for width in widths]
    expected = torch.cat([reference.decode_padded(payload, 8) for payload in payloads], -1)
    joined = torch.cat(payloads, -1).to(device)
    assert_same_bits(codec.decode_padded(joined, 8), expected)
    assert_same_bits(codec.decode_padded(joined, 8, columns=sum(widths)), expected)


@each("columns", [0, 5, 10, 11, 16])
def test_columns_cuts_a_row_or_ends_it_in_zeros(device, columns):
    payload = reference.encode_padded(uneven(3, 10), 8)
    values = codec.decode_padded(payload.to(device), 8, columns=columns)
    assert_same_bits(values, reference.decode_padded(payload, 8, columns=columns))


INT32 = torch.iinfo(torch.int32)
TAGS = st.integers(-2, 10) | st.sampled_from([INT32.min, INT32.max])


@given(
    tags=st.lists(st.tuples(TAGS, TAGS, TAGS), min_size=1, max_size=4),
    columns=st.none() | st.integers(0, 24),
    backward=st.booleans(),
)
def test_noise_with_any_tags_decodes_as_its_tags_say(device, tags, columns, backward):
    buckets = torch.randint(256, (len(tags), 3, 16), dtype=torch.uint8)
    buckets.view(torch.int32)[..., -1] = torch.tensor(tags)
    payload = buckets.flatten(1)
    if columns is None and max(tags[0]) > 8:
        with pytest.raises(ValueError, match="it is damaged"):
            codec.decode_padded(payload.to(device), 8, backward=backward)
        columns = 24
    values = codec.decode_padded(payload.to(device), 8, backward=backward, columns=columns)
    assert_same_bits(values, reference.decode_padded(payload, 8, backward, columns=columns))
