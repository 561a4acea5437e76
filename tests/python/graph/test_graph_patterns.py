"""The ways of writing an FP8 product that the rewriter finds, and those that just miss."""

import pytest
import torch
from torch.nn import functional

from checks import assert_equal, assert_product, assert_within, rounding_error
from emulation import E4M3, E5M2
from graphs import K, M, N, check, codes, integers, scales
from octavo import graph
from samples import each

LAYOUTS = [(a, b) for a in ("rows", "columns") for b in ("rows", "columns")]


def laid_out(matrix, layout):
    return matrix if layout == "rows" else matrix.mT.contiguous().mT


def assert_rewritten(function, inputs, device, products=1):
    report = check(function, inputs, device)
    assert [row.rewritten for row in report] == [True] * products, report


PRODUCTS = {
    "mm": (torch.mm, (M, K), (K, N)),
    "bmm": (torch.bmm, (3, M, K), (3, K, N)),
    "linear": (functional.linear, (2, 3, M, K), (N, K)),
    "matmul of stacks": (torch.matmul, (2, 3, M, K), (2, 3, K, N)),
    "matmul with one a": (torch.matmul, (M, K), (3, K, N)),
    "einsum": (lambda a, b: torch.einsum("btk,nk->btn", a, b), (2, M, K), (N, K)),
    "einsum of heads": (lambda a, b: torch.einsum("mhk,nhk->hmn", a, b), (M, 3, K), (N, 3, K)),
    "one row": (torch.mm, (1, K), (K, N)),
    "one term": (torch.mm, (M, 1), (1, N)),
    "no rows": (torch.mm, (0, K), (K, N)),
    "transposes": (lambda a, b: a.t() @ b.permute(1, 0), (K, M), (N, K)),
    "reshape": (lambda a, b: a.flatten(1) @ b.view(K, N), (M, 5, 8), (K * N,)),
    "slices": (lambda a, b: a[1:-1, ::2] @ b[-K:], (M, 2 * K), (K + 3, N)),
    "select": (lambda a, b: a[1] @ b[:, -1], (3, M, K), (K, 2, N)),
    "chunk": (lambda a, b: a.unbind()[1] @ b.chunk(3, dim=1)[2], (2, M, K), (K, 3 * N)),
    "broadcast": (lambda a, b: torch.bmm(a, b.expand(3, K, N)), (3, M, K), (K, N)),
    "repeat": (lambda a, b: torch.bmm(a.repeat(3, 1, 2), b), (M, K), (3, 2 * K, N)),
    "negation": (lambda a, b: -a @ b, (M, K), (K, N)),
}


@each("name", PRODUCTS)
def test_each_product_and_each_view_before_it(device, name):
    product, a_shape, b_shape = PRODUCTS[name]

    def function(a, a_scale, b):
        return product(a.float() * a_scale, b.float() * 0.5)

    assert_rewritten(function, (codes(*a_shape), scales(), codes(*b_shape)), device)


@each(("alpha", "beta"), [(1, 1), (0.5, 2), (-2, 0)])
def test_addmm(device, alpha, beta):
    def function(bias, a, b):
        return torch.addmm(bias, a.float() * 2, b.float(), alpha=alpha, beta=beta)

    bias = integers(N) if beta else torch.full((N,), torch.nan)
    (row,) = check(function, (bias, codes(M, K), codes(K, N)), device)
    assert (row.rewritten, row.fusions) == (True, ("bias",) if beta else ())


def spread(scale, rows, columns, shape):
    blocks = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return blocks[: shape[0], : shape[1]]


def by_tiles(a, scale):
    return (a.view(len(a), -1, 128) * scale.unsqueeze(-1)).flatten(1)


def by_blocks(b, scale):
    return (b.view(2, 128, 3, 128) * scale[:, None, :, None]).view(b.shape)


# How a and b are scaled, then the shapes of a, its scale, b and its scale.
SCALINGS = {
    "divided": (torch.div, torch.div, (M, K), (), (K, N), (1,)),
    "by a reciprocal": (lambda a, s: a * (1 / s), lambda b, s: s * b, (M, K), (), (K, N), (1, 1)),
    "twice": (lambda a, s: a * s / 4, lambda b, s: b * s * s, (M, K), (M, 1), (K, N), ()),
    "rows and columns": (torch.mul, torch.div, (M, K), (M, 1), (K, N), (N,)),
    "a weight's rows": (torch.mul, lambda w, s: (w * s).T, (M, K), (M, 1), (N, K), (N, 1)),
    "viewed as blocks": (by_tiles, by_blocks, (M, 256), (M, 2), (256, 384), (2, 3)),
    "repeated": (lambda a, s: a * s.repeat(1, K), torch.mul, (M, K), (M, 1), (K, N), ()),
    "partial blocks": (
        lambda a, s: a * spread(s, 1, 128, a.shape),
        lambda w, s: (w * spread(s, 128, 128, w.shape)).T,
        *((M, 200), (M, 2), (130, 200), (2, 2)),
    ),
}


@each("name", SCALINGS)
def test_each_way_of_scaling(device, name):
    scale_a, scale_b, *shapes = SCALINGS[name]

    def function(a, a_scale, b, b_scale):
        return scale_a(a.float(), a_scale) @ scale_b(b.float(), b_scale)

    makers = codes, scales, codes, scales
    assert_rewritten(function, [make(*of) for make, of in zip(makers, shapes, strict=True)], device)


@each("dtype", [torch.float64, torch.int32])
def test_a_scale_of_another_dtype(device, dtype):
    def function(a, b, scale):
        return (a.float() * scale) @ (b.float() / scale / 2)

    assert_rewritten(function, (codes(M, K), codes(K, N), torch.tensor(4, dtype=dtype)), device)


def test_a_number_that_changes_from_call_to_call(device):
    def function(x, weight, scale):
        return graph.fake_quantize(x, scale) @ (weight.float() * scale)

    inputs = integers(M, K).to(device), codes(K, N).to(device)
    rewritten = graph.rewrite(function, (*inputs, 1.0), strict=True)
    for stance, numbers in [("default", [1.0, 0.5]), ("fail_on_recompile", [0.25, 0.125])]:
        for scale in numbers:
            with torch.compiler.set_stance(stance):
                assert_equal(rewritten(*inputs, scale), function(*inputs, scale))


@each(
    ("a_dtype", "b_dtype", "dtype"),
    [(E4M3, E5M2, torch.bfloat16), (E5M2, E4M3, torch.float16), (E4M3, E4M3, torch.bfloat16)],
)
def test_each_dtype(device, a_dtype, b_dtype, dtype):
    def function(a, b, scale):
        return (a.to(dtype) * scale.to(dtype)) @ (b.float() * scale).to(dtype)

    inputs = codes(M, K, dtype=a_dtype), codes(K, N, dtype=b_dtype), scales()
    assert_rewritten(function, inputs, device)


def scaled_product(a, b):
    return (a.bfloat16() * 0.956) @ b.bfloat16()


def assert_equal_within_rounding(shape, layouts, device):
    m, k, n = shape
    a = laid_out(torch.randn(m, k, device=device).to(E4M3), layouts[0])
    b = laid_out(torch.randn(k, n, device=device).to(E4M3), layouts[1])
    rewritten = graph.rewrite(scaled_product, (a, b), strict=True)
    assert [row.rewritten for row in rewritten.report] == [True]
    actual, plain = rewritten(a, b), scaled_product(a, b)

    rows = torch.linspace(0, m - 1, min(m, 256), device=device).long()
    assert_product(actual[rows], a.float()[rows].double() * 0.956, b.double())
    # Three roundings to bf16 lie between them: of the plain graph's operand, and of each result.
    # Row by row, so that one stray tile shows.
    distances = (actual.float() - plain.float()).norm(dim=1)
    bound = 3 * rounding_error(plain.float().norm(dim=1), torch.bfloat16)
    assert_within(distances, torch.zeros_like(bound), bound, "the distance of each row")


@each("layouts", LAYOUTS)
def test_each_layout(device, layouts):
    assert_equal_within_rounding((96, 200, 136), layouts, device)


@pytest.mark.gpu
@each("layouts", LAYOUTS)
def test_each_layout_of_a_large_product(layouts):
    assert_equal_within_rounding((12288, 4096, 16384), layouts, "cuda")


def test_a_dequantized_tensor_that_is_read_elsewhere_too(device):
    def function(a, b):
        x = a.float() * 2
        return x.T @ b.float(), x.T, x.sum(0)

    assert_rewritten(function, (codes(K, M), codes(K, N)), device)


def test_products_that_share_an_operand_and_feed_one_another(device):
    def function(a, b, c):
        x = a.float() * 0.25
        hidden = graph.fake_quantize(x @ b.float(), 4.0)
        return hidden @ c.float(), x @ c.float().T

    assert_rewritten(function, (codes(M, K), codes(K, N), codes(N, K)), device, products=3)


@pytest.mark.gpu
def test_a_scale_on_the_cpu_scales_codes_on_a_gpu():
    def function(a, b, scale):
        return (a.float() * scale) @ b.float()

    inputs = codes(M, K).cuda(), codes(K, N).cuda(), torch.tensor(0.5)
    assert torch.equal(graph.rewrite(function, inputs, strict=True)(*inputs), function(*inputs))


# The product of dequantized a and b with a vector v of length K, and a word of the reason.
NEAR_MISSES = {
    "a scale along the sum": (lambda a, b, v: (a * v) @ b, "scale"),
    "a zero point": (lambda a, b, v: (a + 1) @ b, "add"),
    "an operator between": (lambda a, b, v: a.flip(0) @ b, "flip"),
    "an activation between": (lambda a, b, v: a.relu() @ b, "activation"),
    "one wide operand": (lambda a, b, v: a @ v.expand(N, K).T, "FP8"),
    "e5m2 on both sides": (lambda a, b, v: a.to(E5M2).float() @ b.to(E5M2).float(), "e5m2"),
    "float64": (lambda a, b, v: a.double() @ b.double(), "float64"),
    "a vector": (lambda a, b, v: a @ b[:, 0], "vector"),
}


@each("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone_with_a_reason(device, name):
    product, word = NEAR_MISSES[name]

    def function(a, b, v):
        return product(a.float() * 2, b.float(), v)

    (row,) = check(function, (codes(M, K), codes(K, N), scales(K)), device)
    assert not row.rewritten
    assert row.has_fp8_operand
    assert word in row.reason


def test_a_format_that_the_kernel_lacks_is_not_passed_over():
    def function(a, b):
        return a.float() @ b.float()

    inputs = [codes(*shape, dtype=torch.float8_e4m3fnuz) for shape in [(M, K), (K, N)]]
    (row,) = check(function, inputs, "cpu")
    assert (row.rewritten, row.has_fp8_operand) == (False, True)
    assert "comes from torch.float8_e4m3fnuz" in row.reason


def test_a_grouped_product_is_not_passed_over():
    def function(a, b, ends):
        return torch._grouped_mm(a.bfloat16(), b.bfloat16().mT, ends)

    inputs = codes(32, 16), codes(2, 16, 16), torch.tensor([16, 32], dtype=torch.int32)
    (row,) = graph.rewrite(function, inputs).report
    assert (row.rewritten, row.has_fp8_operand) == (False, True)
    assert "octavo.grouped_linear" in row.reason


def test_a_near_miss_beside_a_match(device):
    def function(a, b, bias):
        x, w = a.float() * 2, b.float()
        return torch.addmm(bias, x + 1, w, alpha=2) * (x @ w)

    report = check(function, (codes(M, K), codes(K, N), integers(N)), device)
    assert [row.rewritten for row in report] == [False, True]
