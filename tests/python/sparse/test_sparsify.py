"""`sparsify` has the bits of a stable sort and a plain cast."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checks import assert_equal, assert_same_bits
from octavo.sparse import sparsify
from pruning import ACTIVATIONS, KEEPS, NIBBLES, assert_pruned_as, assert_same_sparse, prune
from samples import FLOAT_DTYPES, NOT_FINITE, each, uneven
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def check(x, device, scale=None, **options):
    """Against the reference, and a GPU's opaque parts against the CPU's."""
    sparse = sparsify(x.to(device), scale=None if scale is None else scale.to(device), **options)
    assert_pruned_as(sparse, prune(x, scale=scale, **options))
    if device != "cpu":
        assert_same_sparse(sparse, sparsify(x, scale=scale, **options))
    return sparse


@each("dtype", FLOAT_DTYPES)
@each("keep", KEEPS)
@each("activation", ACTIVATIONS)
def test_each_option(device, activation, keep, dtype):
    for shape in [(130, 512), (2, 3, 17, 1370)]:
        x = uneven(*shape, dtype=dtype)
        check(x, device, activation=activation, keep=keep)
        check(x, device, torch.rand(*shape[:-1], 1) + 0.01, activation=activation, keep=keep)


@each("columns", [1, 2, 3, 5, 7, 31, 64, 255, 257, 1368, 4096, 16384, 50257, 131072, 300001])
@each("dtype", [torch.float32, torch.bfloat16])
def test_any_width(device, dtype, columns):
    # What is negative must still beat the places past the end of a row.
    x = uneven(3, columns, dtype=dtype)
    check(x, device, keep="value")
    check(x[:1], device, activation="relu2")


@each("shape", [(0, 8), (5, 0), (0, 0), (0, 3, 8), (2, 0, 5), (2, 3, 0)])
def test_empty(device, shape):
    check(torch.empty(shape), device)
    check(torch.empty(shape), device, torch.tensor(2.0))


@each("dtype", FLOAT_DTYPES)
@each("keep", KEEPS)
@each("activation", ACTIVATIONS)
def test_every_order_and_every_tie(device, activation, keep, dtype):
    groups = torch.tensor(list(itertools.product([-2, -1, -0.0, 0.0, 1, 2], repeat=4)))
    check(groups.to(dtype).view(-1, 48), device, activation=activation, keep=keep)


@each(
    "group, places",
    [
        ((1, 1, 1, 1), (0, 1)),
        ((1, -2, 2, 2), (1, 2)),
        ((1, 3, 1, 1), (0, 1)),
        ((0, 0, 0, 1), (0, 3)),
        ((0, 0, 1, 0), (0, 2)),
        ((0, 0, 0, 0), (0, 1)),
    ],
)
def test_the_lower_index_wins_a_tie(device, group, places):
    sparse = check(torch.tensor([group], dtype=torch.bfloat16), device)
    assert sparse.metadata[0].item() & 15 == NIBBLES[places]


@each("view", VIEWS)
@each("dtype", [torch.float32, torch.bfloat16])
def test_a_view_gives_the_bits_of_a_copy(device, dtype, view):
    for shape in [(2, 33, 131), (17, 1024)]:
        x = uneven(*shape, dtype=dtype).to(device)
        assert_same_sparse(sparsify(view(x)), sparsify(x))


def test_leading_dimensions_that_are_uneven_or_repeated(device):
    x = uneven(3, 4, 5, 22).to(device)
    for view in (x.transpose(0, 1), x[:, 1:3], x[:1, :1, :1].expand(3, 4, 5, 22)):
        assert_same_sparse(sparsify(view), sparsify(view.contiguous()))


@each("value", NOT_FINITE)
@each("keep", KEEPS)
@each("dtype", FLOAT_DTYPES)
def test_what_is_not_finite_is_never_pruned_and_stays_in_its_row(device, dtype, keep, value):
    x = uneven(9, 262, dtype=dtype)
    clean = sparsify(x.to(device), keep=keep).dequantize()
    rows, columns = torch.arange(6), torch.tensor([0, 1, 2, 3, 260, 261])
    x[rows, columns] = value
    found = check(x, device, keep=keep)
    assert found.scale[:6].isnan().all() and found.dequantize().cpu()[rows, columns].isnan().all()
    assert_same_bits(found.dequantize()[6:], clean[6:])
    with_scale = check(x, device, torch.tensor(0.5), keep=keep).dequantize()
    assert torch.equal(with_scale.isnan().cpu(), ~x.isfinite())
    check(x, device, keep=keep, activation="relu2")


def test_a_square_beyond_float32_is_not_finite(device):
    x = torch.tensor([[1e20, 1, 2, 3], [-1e20, 1, 2, 3]])
    assert check(x, device, activation="relu2").scale.isnan().flatten().tolist() == [True, False]


@each("activation", ACTIVATIONS)
def test_zeros_and_the_ends_of_float16(device, activation):
    x = uneven(4, 40, dtype=torch.float32)
    x = x / x.abs().amax(1, keepdim=True) * torch.tensor([[0], [1e-3], [65504], [1e-7]])
    assert check(x.half(), device, activation=activation).scale.isfinite().all()


def test_a_given_scale_saturates_and_is_copied(device):
    x, scale = torch.tensor([[500.0, 1, 2, -10000]], device=device), torch.ones((), device=device)
    results = sparsify(x, scale=scale), sparsify(x, scale=1)
    scale.zero_()
    for sparse in results:
        assert_equal(sparse.dequantize(), torch.tensor([[448.0, 0, 0, -448]]))


@each("dtype", FLOAT_DTYPES)
def test_dequantize_and_transpose(device, dtype):
    x = uneven(2, 5, 70, dtype=torch.float32)
    x[0, 0, 0] = 1e6
    sparse, largest = sparsify(x.to(device).requires_grad_()), torch.finfo(dtype).max
    expected = prune(x).values.float().clamp(-largest, largest).to(dtype)
    assert_same_bits(sparse.dequantize(dtype), expected)
    assert (sparse.mT.shape, sparse.mT.scale.shape) == ((2, 70, 5), (2, 1, 5))
    assert_same_bits(sparse.mT.dequantize(dtype), expected.mT)
    assert_same_sparse(sparse.mT.mT, sparse)
    assert not sparse.dequantize(dtype).requires_grad


def test_other_scales_may_be_put_in_with_any_strides(device):
    sparse = sparsify(uneven(2, 5, 70).to(device), scale=1)
    doubled = dataclasses.replace(sparse, scale=sparse.scale.new_full((), 2).expand(2, 5, 1))
    assert_same_bits(doubled.dequantize(), 2 * sparse.dequantize())


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(0, 40), st.integers(0, 600)),
    dtype=st.sampled_from(FLOAT_DTYPES),
    view=st.sampled_from(VIEWS),
    activation=st.sampled_from(ACTIVATIONS),
    keep=st.sampled_from(KEEPS),
    levels=st.sampled_from([1, 3, 1000]),
    size=st.sampled_from([1e-20, 1e-3, 1, 50]),
    seed=st.integers(0, 2**16),
)
def test_any_input(device, shape, dtype, view, activation, keep, levels, size, seed):
    torch.manual_seed(seed)
    x = (torch.randint(-levels, levels + 1, shape) * size).to(dtype)
    x = x.masked_fill(torch.rand(shape) < 1e-3, NOT_FINITE[seed % 3]).to(device)
    sparse = sparsify(view(x) if x.numel() else x, activation=activation, keep=keep)
    assert_pruned_as(sparse, prune(x, activation, keep))
