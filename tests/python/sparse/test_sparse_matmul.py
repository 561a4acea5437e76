"""The sparse product, in both orientations, against float64 on the dequantized operands."""

import pytest
import torch

import emulation
import octavo
from checks import assert_equal, assert_product, assert_same_bits
from emulation import E5M2
from octavo.sparse import sparsify
from pruning import NIBBLES, assert_sparse_product, prune
from samples import B_GRANULARITIES, FLOAT_DTYPES, NOT_FINITE, each, on, small_integers, uneven
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")

both_orientations = each("is_transposed", [False, True])


def product(sparse, dense, bias=None, is_transposed=False, **options):
    """`sparse @ dense`, or its transpose with `sparse` as the weight."""
    operands = (dense.mT, sparse.mT) if is_transposed else (sparse, dense)
    return octavo.matmul(*operands, bias, **{"out_dtype": torch.float32} | options)


def check(device, x, dense, is_transposed, bias_dtype=torch.float32, **options):
    bias = None
    if bias_dtype is not None:
        features = x.shape[-2] if is_transposed else dense.data.shape[-1]
        bias = torch.randn(features, dtype=bias_dtype, device=device)
    actual = product(sparsify(x.to(device)), on(device, dense), bias, is_transposed, **options)
    assert_sparse_product(actual, prune(x), dense, bias, is_transposed)


@each("is_fast", [False, True])
@each("width", [8, 128, 520])
@both_orientations
def test_all_six_patterns_in_every_position_of_a_tile(device, is_transposed, width, is_fast):
    masks = torch.tensor([[place in kept for place in range(4)] for kept in NIBBLES])
    # Each of six tiles has the next pattern in each position, and neighbours differ at random.
    patterns = (torch.randint(6, (128, 128)) + torch.arange(6).view(6, 1, 1)) % 6
    values = torch.randint(1, 5, (768, 512)) * (2 * torch.randint(2, (768, 512)) - 1)
    x = values * masks[patterns].view(768, 512).float()
    dense = small_integers((512, width), "column")
    sparse = sparsify(x.to(device), scale=1)
    actual = product(sparse, on(device, dense), None, is_transposed, fast_accumulation=is_fast)
    assert_equal(actual.mT if is_transposed else actual, x.double() @ emulation.real_values(dense))


@each("m, k, n", [(1, 1, 1), (17, 131, 144), (130, 1368, 257), (256, 384, 256), (5, 8200, 40)])
@each("granularity", B_GRANULARITIES)
@both_orientations
def test_shapes_and_scales(device, is_transposed, granularity, m, k, n):
    check(device, uneven(m, k), emulation.quantize(uneven(k, n), granularity), is_transposed)


@each("bias_dtype", [None, *FLOAT_DTYPES])
@each("out_dtype", FLOAT_DTYPES)
@both_orientations
def test_dtypes(device, is_transposed, out_dtype, bias_dtype):
    for m, n in [(136, 264), (131, 67)]:
        dense = emulation.quantize(torch.randn(300, n), "column")
        check(device, uneven(m, 300), dense, is_transposed, bias_dtype, out_dtype=out_dtype)


@each("granularity", B_GRANULARITIES)
@both_orientations
def test_e5m2(device, is_transposed, granularity):
    dense = emulation.quantize(uneven(600, 72), granularity, dtype=E5M2)
    check(device, uneven(33, 600), dense, is_transposed)


@each("granularity", B_GRANULARITIES)
@both_orientations
def test_stacks(device, is_transposed, granularity):
    single = emulation.quantize(uneven(300, 140), granularity)
    stack = emulation.quantize(uneven(2, 3, 300, 140), granularity)
    check(device, uneven(2, 3, 131, 300), stack, is_transposed)
    if is_transposed:
        check(device, uneven(131, 300), stack, is_transposed)
    else:
        check(device, uneven(2, 3, 131, 300), single, is_transposed)


@each("m, k, n", [(0, 8, 5), (5, 0, 3), (5, 8, 0)])
@both_orientations
def test_empty(device, is_transposed, m, k, n):
    check(device, torch.randn(m, k), emulation.quantize(torch.randn(k, n), "column"), is_transposed)


@both_orientations
def test_any_layout_of_the_dense_operand_gives_the_same_bits(device, is_transposed):
    sparse = sparsify(uneven(33, 300).to(device))
    dense = octavo.quantize(uneven(72, 300).to(device)).mT
    expected = product(sparse, dense, None, is_transposed)
    for view in VIEWS:
        moved = octavo.Quantized(view(dense.data), view(dense.scale), dense.granularity)
        assert_same_bits(product(sparse, moved, None, is_transposed), expected, view.__name__)


@each("value", NOT_FINITE)
@both_orientations
def test_what_is_not_finite_spoils_its_own_row_alone(device, is_transposed, value):
    x, dense = uneven(17, 300).to(device), octavo.quantize(uneven(24, 300).to(device)).mT
    clean = product(sparsify(x), dense, None, is_transposed)
    x[0, 6] = x[1, 299] = value
    for scale in (None, 1):
        spoiled = product(sparsify(x, scale=scale), dense, None, is_transposed)
        assert not (spoiled.mT if is_transposed else spoiled)[:2].isfinite().any()
    spoiled = product(sparsify(x), dense, None, is_transposed)
    rest = (slice(None), slice(2, None)) if is_transposed else slice(2, None)
    assert_same_bits(spoiled[rest], clean[rest])


@each("granularity", ["column", (128, 128)])
@both_orientations
def test_a_long_sum_of_positive_terms(device, is_transposed, granularity):
    # On a GPU, enough tiles that K isn't split, which would shorten the sums.
    m, n = (1536, 2816) if device == "cuda" else (8, 8)
    sparse = sparsify(torch.rand(m, 65536, dtype=torch.bfloat16, device=device))
    weight = torch.rand(n, 65536, dtype=torch.bfloat16, device=device)
    dense = octavo.quantize(weight.mT, granularity)
    actual = product(sparse, dense, None, is_transposed)
    exact = sparse.dequantize().double() @ dense.dequantize().double()
    assert ((actual.mT if is_transposed else actual) - exact).norm() / exact.norm() < 2e-3


@pytest.mark.gpu
@each("granularity", ["column", (128, 128)])
@both_orientations
def test_several_waves_repeat_their_bits(is_transposed, granularity):
    sparse = sparsify(torch.randn(4200, 1100, device="cuda"))
    dense = octavo.quantize(torch.randn(1100, 2056, device="cuda"), granularity)
    first, *others = (
        product(sparse, dense, None, is_transposed, out_dtype=torch.bfloat16) for _ in range(5)
    )
    operands = sparse.dequantize().double(), emulation.real_values(dense)
    assert_product(first.mT if is_transposed else first, *operands)
    for again in others:
        assert_same_bits(again, first)
