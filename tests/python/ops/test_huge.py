"""Sizes at which a 32-bit offset or a grid dimension runs out. Everything stays on the GPU.

A test takes up to 16 GB, so the cases are loops: parallel workers then can't run many at once.
"""

import pytest
import torch

import emulation
import expert_passes
import octavo
from blocks import assert_close, both_passes
from checks import assert_product, assert_product_of, assert_same_bits, assert_same_cast, bits
from heads import run_head
from octavo._layers import fused
from octavo.sparse import sparsify
from passes import Inputs, Results, assert_matches_emulation, run
from pruning import prune
from samples import GRANULARITIES, RECIPES, each, uneven
from squared_relu import emulate, leaves_of, mlp_tensors, run_mlp

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_memory")]

# The last 128 rows lie beyond element 2^31.
ROWS, COLUMNS, TAIL = 2**19 + 128, 4096, 128


@pytest.fixture(autouse=True)
def _give_memory_back():
    yield
    torch.cuda.empty_cache()


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def with_the_largest_values_last(x):
    """The last rows alone then get the scales that they get as a part of `x`."""
    x[-1] = 8 + x[-1].abs()
    return x


def last_rows(quantized):
    scale = quantized.scale
    if quantized.granularity != "tensor":
        scale = scale[-TAIL:] if len(scale) == ROWS else scale[-1:]
    return octavo.Quantized(quantized.data[-TAIL:], scale, quantized.granularity)


def test_quantize_and_dequantize_beyond_2_to_the_31_elements():
    x = with_the_largest_values_last(normal(ROWS, COLUMNS))
    for granularity in GRANULARITIES:
        alone = octavo.quantize(x[-TAIL:].clone(), granularity)
        whole = octavo.quantize(x, granularity)
        assert_same_cast(last_rows(whole), alone, f"the cast by {granularity}")
        assert torch.equal(whole.dequantize(x.dtype)[-TAIL:], alone.dequantize(x.dtype)), (
            granularity
        )
        whole = octavo.quantize(x.mT, alone.mT.granularity).mT
        assert_same_cast(last_rows(whole), alone, f"the transposing cast by {granularity}")


def test_a_product_with_an_output_or_an_operand_beyond_2_to_the_31_elements():
    for k, n in [(144, COLUMNS), (COLUMNS, 72)]:
        large, small = octavo.quantize(normal(ROWS, k)), octavo.quantize(normal(n, k))
        tail = last_rows(large)
        assert_product_of(octavo.matmul(large, small.mT)[-TAIL:], tail, small.mT)
        assert_product_of(octavo.matmul(small, large.mT)[:, -TAIL:], small, tail.mT)


def test_linear_with_an_output_or_an_input_beyond_2_to_the_31_elements():
    for k, n in [(72, COLUMNS), (COLUMNS, 72)]:
        inputs = Inputs.normal(ROWS, k, n, device="cuda")._replace(bias=None)
        with_the_largest_values_last(inputs.x)
        # This makes dW that of the last rows alone.
        inputs.gradient[:-TAIL] = 0
        tail = Inputs(inputs.x[-TAIL:], inputs.weight, None, inputs.gradient[-TAIL:])
        for recipe in RECIPES:
            y, dx, dw, _ = run(inputs, recipe)
            assert_matches_emulation(Results(y[-TAIL:], dx[-TAIL:], dw), tail, recipe)
            del y, dx


def test_an_adapter_and_a_16_bit_product_beyond_2_to_the_31_elements():
    def both_passes_of(x, gradient, weight, factors):
        adapted = fused.Adapted(weight, *factors, scale=0.25)
        (y,) = fused.project(x.requires_grad_(), [adapted], [None], recipe="backward")
        dx, first, second = torch.autograd.grad(y, [x, *factors], gradient)
        return {"y": y.detach()[-TAIL:].clone(), "x": dx[-TAIL:].clone(), "A": first, "B": second}

    for k, n in [(72, COLUMNS), (COLUMNS, 72)]:
        x, gradient = normal(ROWS, k), normal(ROWS, n)
        # This makes the factors' gradients those of the last rows alone.
        gradient[:-TAIL] = 0
        layer = normal(n, k), [normal(16, k).requires_grad_(), normal(n, 16).requires_grad_()]
        alone = both_passes_of(x[-TAIL:].clone(), gradient[-TAIL:], *layer)
        assert_close(both_passes_of(x, gradient, *layer), alone, decibels=40)


def test_a_head_with_a_weight_beyond_2_to_the_31_elements():
    weight, bias = normal(ROWS, COLUMNS).div_(32), normal(ROWS)
    # This leaves only the last classes.
    bias[:-TAIL] = -torch.inf
    x, target = normal(300, COLUMNS).requires_grad_(), torch.randint(TAIL, (300,), device="cuda")

    def results_from(first):
        classes = {"weight": weight[first:].requires_grad_(), "bias": bias[first:]}
        results = run_head({"x": x, "target": target + ROWS - TAIL - first, **classes})
        return results | {"weight": results["weight"][-TAIL:].clone()}

    assert_close(results_from(0), results_from(ROWS - TAIL), decibels=35)


@each("rows", [2**16, 2**23])
def test_every_row_of_a_tall_matrix_is_written(rows):
    period = uneven(256, 128)
    x = period.cuda().repeat(rows // len(period), 1)
    for granularity in GRANULARITIES:
        expected = emulation.quantize(period, granularity)
        codes, scale = bits(expected.data).cuda(), expected.scale.cuda()
        plain = octavo.quantize(x, granularity)
        for actual in (plain, octavo.quantize(x.mT, plain.mT.granularity).mT):
            assert (bits(actual.data).unflatten(0, (-1, 256)) == codes).all(), granularity
            assert (actual.scale.reshape((-1, *scale.shape)) == scale).all(), granularity


def test_sparse_operands_and_outputs_beyond_2_to_the_31_elements():
    # Twice as wide, so that the kept codes are that many too.
    for k, n in [(144, COLUMNS), (2 * COLUMNS, 72)]:
        x, dense = normal(ROWS, k), octavo.quantize(normal(n, k))
        sparse, tail = sparsify(x), prune(x[-TAIL:]).values
        del x
        assert_same_bits(sparse.dequantize(torch.bfloat16)[-TAIL:], tail.float().bfloat16())
        operands = tail.cuda(), emulation.real_values(dense).mT
        assert_product(octavo.matmul(sparse, dense.mT)[-TAIL:], *operands)
        assert_product(octavo.matmul(dense, sparse.mT)[:, -TAIL:].mT, *operands)
        del sparse


def test_every_row_of_a_tall_matrix_is_pruned():
    period = uneven(256, 128)
    values = sparsify(period.cuda().repeat(2**15, 1)).dequantize().unflatten(0, (-1, 256))
    assert (values == prune(period).values.float().cuda()).all()


def test_a_sparse_mlp_with_an_activation_beyond_2_to_the_31_elements():
    tail = mlp_tensors(TAIL, 72, COLUMNS)
    del tail["b0"]
    tensors = tail | {
        name: torch.nn.functional.pad(tail[name].cuda(), (0, 0, ROWS - TAIL, 0))
        for name in ("x", "gradient")
    }
    results = run_mlp(leaves_of(tensors, "cuda"), sparse=True)
    results |= {name: results[name][-TAIL:] for name in ("y", "counts", "x")}
    # With three times as many zeros before them, each of these tokens is alone in its group too.
    padded = {name: tensors[name][-4 * TAIL :].cpu() for name in ("x", "gradient")}
    expected = emulate(tail | padded, sparse=True)
    expected |= {name: expected[name][-TAIL:] for name in ("y", "counts", "x")}
    assert_close(results, expected, decibels=30)


def test_grouped_rows_beyond_2_to_the_31_elements():
    x, gradient = normal(ROWS, COLUMNS), normal(ROWS, 128)
    inputs, sizes = Inputs(x, normal(2, 128, COLUMNS), None, gradient), (ROWS - TAIL, TAIL)
    for recipe in expert_passes.RECIPES:
        results = expert_passes.run_grouped(inputs, sizes, recipe)
        last_inputs, last = list(expert_passes.each_group(sizes, inputs, results))[-1]
        assert_matches_emulation(last, last_inputs, recipe)
        del results, last


def test_experts_weights_beyond_2_to_the_31_elements():
    experts, features, hidden = 257, 4096, 1024
    tensors = {
        "x": normal(300, features),
        "gate_up": normal(experts, 2 * hidden, features).div_(64),
        "down": normal(1, features, hidden).div_(32).expand(experts, -1, -1),
        "weights": normal(300, 1),
        "indices": torch.full((300, 1), experts - 1, device="cuda"),
    }
    alone = {name: tensors[name][-1:] for name in ("gate_up", "down")}
    alone["indices"] = torch.zeros_like(tensors["indices"])
    for recipe in expert_passes.RECIPES:
        results, expected = (
            both_passes(expert_passes.block, expert_passes.placed(case, "cuda"), recipe)
            for case in (tensors, tensors | alone)
        )
        results |= {name: results[name][-1:].clone() for name in ("gate_up", "down")}
        assert_close(results, expected, decibels=60)
