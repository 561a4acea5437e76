"""A kernel may start before the one ahead of it ends, but may touch none of its data until then.

The producer is Octavo's own product, because only a kernel that allows it is overtaken. With few
tiles and a very long sum, it leaves the GPU nearly idle and writes at its very end. It is a stack,
whose sum is never split.
"""

import pytest
import torch

import octavo
from checks import bits
from samples import RECIPES, each

pytestmark = pytest.mark.gpu

SIDE, DEPTH, REPEATS = 128, 2**18, 300
# A prime, so that memory which the allocator reuses in a short cycle holds another case's values.
CASES = 7


def quantize_by_rows(late, _ready):
    return octavo.quantize(late).data


def quantize_transposed(late, _ready):
    return octavo.quantize(late.mT, (128, 1)).data


def dequantize_with_late_scales(late, ready):
    return octavo.Quantized(ready.data, late[:, :1], "row").dequantize()


def matmul_with_late_scales_and_bias(late, ready):
    a = octavo.Quantized(ready.data, late[:, :1], (1, 128))
    b = octavo.Quantized(ready.data.mT, late[:1], "column")
    return octavo.matmul(a, b, late[1])


def matmul_with_late_codes(late, ready):
    codes = late.view(ready.data.dtype)[:, :SIDE]
    return octavo.matmul(octavo.Quantized(codes, ready.scale, "row"), ready.mT)


def matmul_of_few_tokens_with_a_late_weight(late, ready):
    codes = late.view(ready.data.dtype)[:, :SIDE]
    tokens = octavo.Quantized(ready.data[:3], ready.scale[:3], "row")
    return octavo.matmul(tokens, octavo.Quantized(codes, late[:, :1], "row").mT)


def linear_with_all_late(late, _ready):
    return octavo.linear(late, late, late[0])


def producer():
    a, b = (octavo.quantize(torch.randn(2, SIDE, DEPTH, device="cuda")) for _ in range(2))
    # Each case scales the result's columns differently, which changes every row's codes too.
    cases = [octavo.Quantized(b.data, torch.rand_like(b.scale), "row").mT for _ in range(CASES)]
    return lambda case: octavo.matmul(a, cases[case], out_dtype=torch.float32)[0]


def assert_waits_for_its_producer(consume):
    produce = producer()
    expected = []
    for case in range(CASES):
        late = produce(case)
        torch.cuda.synchronize()
        expected.append(bits(consume(late)))
    assert not torch.equal(expected[0], expected[1])

    # Counted on the GPU, so that nothing makes the host wait.
    wrong = torch.zeros_like(expected[0], dtype=torch.bool)
    for repeat in range(REPEATS):
        wrong |= bits(consume(produce(repeat % CASES))) != expected[repeat % CASES]
    assert not wrong.any(), f"{wrong.sum()} elements were wrong at least once"


@each(
    "consume",
    [
        quantize_by_rows,
        quantize_transposed,
        dequantize_with_late_scales,
        matmul_with_late_scales_and_bias,
        matmul_with_late_codes,
        matmul_of_few_tokens_with_a_late_weight,
        linear_with_all_late,
    ],
)
def test_an_operation(consume):
    ready = octavo.quantize(torch.randn(SIDE, SIDE, device="cuda"))
    assert_waits_for_its_producer(lambda late: consume(late, ready))


def test_a_sparse_product_with_late_codes():
    ready = octavo.sparse.sparsify(torch.randn(SIDE, SIDE, device="cuda"))

    def consume(late):
        codes = late.view(torch.float8_e4m3fn)[:, :SIDE]
        return octavo.matmul(ready, octavo.Quantized(codes, ready.scale, "row").mT)

    assert_waits_for_its_producer(consume)


@each("recipe", RECIPES)
def test_both_passes_of_linear(recipe):
    x, weight = (torch.randn(SIDE, SIDE, device="cuda", requires_grad=True) for _ in range(2))
    bias = torch.randn(SIDE, device="cuda", requires_grad=True)
    y = octavo.linear(x, weight, bias, recipe=recipe)

    def consume(late):
        dx, dw, db = torch.autograd.grad(y, (x, weight, bias), late, retain_graph=True)
        forward = octavo.linear(dx, dw, db, recipe=recipe)
        return torch.cat([dx, dw, forward])

    assert_waits_for_its_producer(consume)
