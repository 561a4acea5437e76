"""The plain format, byte for byte."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wire_reference as reference
from checks import assert_same_bits, assert_within, bits
from octavo import codec
from samples import FLOAT_DTYPES, NOT_FINITE, each, uneven
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")
both_formats = each("backward", [False, True])


def assert_round_trip_matches(device, x, backward=False, dtype=torch.float32):
    expected = reference.encode(x, backward)
    payload = codec.encode(x.to(device), backward=backward)
    assert_same_bits(payload, expected, "the payload")
    values = codec.decode(payload, backward=backward, dtype=dtype)
    assert_same_bits(values, reference.decode(expected, backward, dtype), "the values")


def test_the_module_exports_these_names_alone():
    names = ["CommCodec", "decode", "decode_padded", "encode", "encode_padded"]
    assert [name for name in dir(codec) if not name.startswith("_")] == codec.__all__ == names


@each(
    "backward, expected",
    [(False, "6ff761008001 0000 0000f03e 00000000"), (True, "77fb70008035 0000 0000e03e 00000000")],
)
def test_the_bytes_of_a_known_row(device, backward, expected):
    x = torch.tensor([1, -2, 0.3, 0, -0.0, 1e-5])
    assert reference.encode(x, backward).tolist() == list(bytes.fromhex(expected))
    assert codec.encode(x.to(device), backward=backward).tolist() == list(bytes.fromhex(expected))


@each("leading, has_floor", [((), False), ((20,), False), ((21,), True), ((3, 7), True)])
@each("backward, plain, floored", [(False, 0x60A2A15D, 0x6022A15D), (True, 0x6097C9CF, 0x6017C9CF)])
def test_amax_has_a_floor_beyond_20_rows(device, backward, plain, floored, leading, has_floor):
    payload = codec.encode(torch.zeros(*leading, 5, device=device), backward=backward).cpu()
    expected = floored if has_floor else plain
    assert bits(reference.multipliers(payload)).unique().tolist() == [expected]


@both_formats
@each("dtype", FLOAT_DTYPES)
@each("shape", [(1, 1), (20, 7), (21, 32), (67, 130), (3, 4099), (2, 3, 4, 10), (2, 70001)])
def test_any_shape_matches_the_reference(device, shape, dtype, backward):
    assert_round_trip_matches(device, uneven(*shape, dtype=dtype), backward, dtype)


@each("shape", [(0,), (0, 5), (5, 0), (0, 0), (2, 0, 8), (2, 3, 0)])
def test_an_empty_tensor_encodes_to_zeros_and_decodes_to_nothing(device, shape):
    assert_round_trip_matches(device, torch.empty(shape))


@both_formats
@each("rows", [20, 21])
def test_rows_from_subnormal_to_the_largest(device, rows, backward):
    sizes = torch.logspace(-44, 38, rows, dtype=torch.float64)[:, None]
    x = ((torch.rand(rows, 37) * 2 - 1) * sizes).float()
    x[-1, 0] = torch.finfo(torch.float32).max
    assert_round_trip_matches(device, x, backward)


@both_formats
def test_every_tie_and_its_neighbours(device, backward):
    largest = (reference.BACKWARD if backward else reference.FORWARD).largest
    known = reference.magnitudes(backward)
    # With this amax the multiplier is 1.
    known = known[known <= largest]
    ties = (known[:-1] + known[1:]) / 2
    x = torch.cat([known, ties, ties.nextafter(known[:-1]), ties.nextafter(known[1:])])
    assert_round_trip_matches(device, torch.stack([x, -x]), backward)


@both_formats
@each("value", NOT_FINITE)
@each("rows", [3, 23])
def test_a_value_that_is_not_finite_makes_its_row_nan_and_no_other(device, rows, value, backward):
    x = uneven(rows, 36)
    spoiled = x.clone()
    spoiled[0, 0] = spoiled[2, -1] = value
    payload = codec.encode(spoiled.to(device), backward=backward)
    assert reference.multipliers(payload.cpu())[[0, 2]].isnan().all()
    expected = reference.decode(reference.encode(x, backward), backward)
    expected[[0, 2]] = torch.nan
    assert_same_bits(codec.decode(payload, backward=backward), expected)


@both_formats
@each("dtype", FLOAT_DTYPES)
def test_every_code_under_any_multiplier(device, dtype, backward):
    multipliers = torch.tensor([1, 0.3, -7, 1e-6, 1e-40, 9e19, 3e38, 0, torch.inf, torch.nan])
    payload = torch.randint(256, (len(multipliers), 264), dtype=torch.uint8)
    payload[:, :256] = torch.arange(256)
    payload[:, 256:260] = multipliers[:, None].view(torch.uint8)
    values = codec.decode(payload.to(device), backward=backward, dtype=dtype)
    assert_same_bits(values, reference.decode(payload, backward, dtype))


@each("view", VIEWS)
@each("shape", [(1, 9), (23, 41), (2, 3, 24)])
def test_input_and_payload_may_have_any_strides(device, shape, view):
    x = uneven(*shape)
    payload = reference.encode(x)
    assert_same_bits(codec.encode(view(x.to(device))), payload)
    assert_same_bits(codec.decode(view(payload.to(device))), reference.decode(payload))


def test_rows_may_be_unevenly_spaced_or_repeated(device):
    x = uneven(3, 5, 2, 12)
    payload = reference.encode(x)
    transposed = x.to(device).transpose(0, 2), payload.to(device).transpose(0, 2)
    assert_same_bits(codec.encode(transposed[0]), payload.transpose(0, 2))
    assert_same_bits(codec.decode(transposed[1]), reference.decode(payload).transpose(0, 2))
    repeated = x[0, 0, 0].to(device).expand(4, -1)
    assert_same_bits(codec.encode(repeated), reference.encode(repeated.cpu()))


@st.composite
def finite_matrices(draw):
    rows, columns = draw(st.integers(1, 24)), draw(st.integers(1, 70))
    numbers = st.floats(width=32, allow_nan=False, allow_infinity=False)
    pool = torch.tensor(draw(st.lists(numbers, min_size=1, max_size=20)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    return pool[torch.randint(len(pool), (rows, columns), generator=generator)]


@given(x=finite_matrices(), backward=st.booleans())
def test_any_finite_matrix_matches_the_reference(device, x, backward):
    assert_round_trip_matches(device, x, backward)


@given(exponent=st.integers(-50, 100), backward=st.booleans())
def test_the_error_is_at_most_half_a_step(exponent, backward):
    x = uneven(5, 64, dtype=torch.float32).double() * 2.0**exponent
    values = codec.decode(codec.encode(x.float(), backward=backward), backward=backward)
    mantissa_bits, bias, largest = reference.BACKWARD if backward else reference.FORWARD
    smallest_normal = 2.0 ** (1 - bias) * x.abs().amax(-1, keepdim=True) / largest
    half_step = x.abs().maximum(smallest_normal) * 2.0 ** -(mantissa_bits + 1)
    assert_within(values, x, half_step * 1.01)


@pytest.mark.gpu
@both_formats
@each("dtype", FLOAT_DTYPES)
def test_the_gpu_gives_the_bits_of_the_cpu_nan_included(dtype, backward):
    x = uneven(300, 1001, dtype=dtype)
    x[[0, 7, 299], [0, 500, 1000]] = torch.tensor(NOT_FINITE, dtype=dtype)

    def results(x):
        plain = codec.encode(x, backward=backward)
        padded = codec.encode_padded(x, 48, backward=backward)
        options = {"backward": backward, "dtype": dtype}
        values = codec.decode(plain, **options), codec.decode_padded(padded, 48, **options)
        return [plain, padded, *(tensor.view(torch.uint8) for tensor in values)]

    for actual, expected in zip(results(x.cuda()), results(x), strict=True):
        assert_same_bits(actual, expected)
