"""Small ragged shapes for compute-sanitizer, with every tensor in an allocation of its exact size.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \\
        python -m pytest -m gpu tests/python/layers/test_bounds.py

The caching allocator would put tensors inside large blocks, where a stray access goes unseen.
References are computed on the CPU, which keeps the run short.
"""

import pytest
import torch

import emulation
import expert_passes
import octavo
from blocks import (
    EPSILON,
    LAYER_NORM,
    Block,
    assert_close,
    assert_rounded_once,
    both_passes,
    in_float64,
    plain_gate,
    plain_norm,
)
from checks import assert_product_of, assert_same_bits, assert_same_cast
from expert_passes import (
    assert_groups_match_emulation,
    block_tensors,
    expert_by_expert,
    grouped_inputs,
    grouped_layer,
    placed,
    run_grouped,
)
from heads import assert_right_head, head_tensors
from octavo import codec
from octavo._layers import fused
from octavo.sparse import sparsify
from passes import Inputs, assert_matches_emulation, run, run_function
from pruning import assert_pruned_as, assert_sparse_product, prune
from samples import A_GRANULARITIES, B_GRANULARITIES, GRANULARITIES, RECIPES, each, on, uneven
from squared_relu import assert_emulated, emulate, leaves_of, mlp_tensors, run_mlp

# K = 48 has aligned rows, so the product reads those operands in place, up to their last byte.
SIZES = [(1, 1, 1), (17, 48, 144), (129, 131, 67)]


@each("shape", [(1, 1), (17, 144), (2, 129, 131)])
@each("dtype", [torch.float32, torch.bfloat16])
@each("granularity", GRANULARITIES)
def test_quantize_and_dequantize(device, granularity, dtype, shape):
    x = uneven(*shape, dtype=dtype)
    expected = emulation.quantize(x, granularity)
    assert_same_cast(octavo.quantize(x.to(device), granularity), expected)
    transposing = octavo.quantize(x.to(device).mT, granularity)
    assert_same_cast(transposing, emulation.quantize(x.mT, granularity))
    values = emulation.real_values(expected).float().to(dtype)
    assert_same_bits(on(device, expected).dequantize(dtype), values)


@each("m, k, n", SIZES)
@each("b_granularity", B_GRANULARITIES)
@each("a_granularity", A_GRANULARITIES)
def test_matmul(device, a_granularity, b_granularity, m, k, n):
    a = emulation.quantize(torch.randn(m, k), a_granularity)
    b = emulation.quantize(torch.randn(k, n), b_granularity)
    bias = torch.randn(n, dtype=torch.bfloat16)
    for data, out_dtype in [(b.data, torch.float32), (b.data.mT.contiguous().mT, torch.bfloat16)]:
        operands = on(device, a), on(device, b._replace(data=data))
        actual = octavo.matmul(*operands, bias.to(device), out_dtype=out_dtype)
        assert_product_of(actual, a, b, bias)


def test_a_stack_with_more_tiles_than_the_gpu_has_multiprocessors(device):
    a = emulation.quantize(torch.randn(140, 17, 144), (1, 128))
    b = emulation.quantize(torch.randn(140, 144, 9), "column")
    assert_product_of(octavo.matmul(on(device, a), on(device, b)), a, b)


@each("m, k, n", SIZES)
@each("dtype", [torch.float32, torch.bfloat16])
@each("recipe", RECIPES)
def test_linear(device, recipe, dtype, m, k, n):
    inputs = Inputs.normal(m, k, n, dtype)
    assert_matches_emulation(run(inputs.to(device), recipe), inputs, recipe)


def test_outliers_at_the_edges(device):
    inputs = Inputs.normal(131, 131, 67, torch.float32)
    inputs.x[[0, 127, 130], [130, 0, 130]] = 1e7
    assert_matches_emulation(run(inputs.to(device)), inputs, "rowwise")
    sizes = [17, 0, 131]
    inputs = grouped_inputs(sizes, 48, 131, torch.float32, rest=3)
    inputs.x[[16, 147, 150], 47] = 1e7
    assert_groups_match_emulation(run_grouped(inputs.to(device), sizes), inputs, sizes, "rowwise")


def placed_on(device, tensors):
    return {name: t.detach().to(device).requires_grad_() for name, t in tensors.items()}


@each("tokens, features, hidden", [(1, 8, 8), (17, 48, 144), (129, 136, 72)])
@each("activation", [None, "silu"])
@each("recipe", RECIPES)
def test_fused_blocks(device, recipe, activation, tokens, features, hidden):
    block = Block((hidden, hidden, 67), activation)
    tensors = block.tensors(tokens, features)
    moved = placed_on(device, tensors)
    expected = both_passes(block.unfused, tensors, recipe)
    # Among so few values, one that rounds the other way in FP8 counts for much.
    assert_close(both_passes(block.fused, moved, recipe), expected, decibels=15)


@each("tokens, features, hidden", [(1, 8, 8), (17, 48, 128), (129, 136, 72)])
@each("recipe", RECIPES)
def test_layer_norms_residuals_and_other_mlps(device, recipe, tokens, features, hidden):
    for block in (
        Block((hidden, 67), passes_input=True, **LAYER_NORM),
        Block((67,), normalized=False, residual="r", multiplier=0.5, input_is_kept=True),
        Block((hidden, features), "gelu", form="plain", residual="x", **LAYER_NORM),
        Block((2 * hidden, features), "silu", form="gate_up", residual="x"),
    ):
        tensors = block.tensors(tokens, features)
        expected = both_passes(block.unfused, tensors, recipe)
        assert_close(both_passes(block.fused, placed_on(device, tensors), recipe), expected, 15)


@pytest.mark.gpu
@each("tokens, features, width, rank", [(1, 8, 1, 1), (17, 48, 144, 8), (129, 136, 67, 65)])
@each("recipe", ["rowwise", "backward"])
def test_two_adapted_layers_with_dropout(recipe, tokens, features, width, rank):
    def layers(t):
        seed = torch.ones(1, dtype=torch.int32, device=t["x"].device)
        adapted = fused.Adapted(t["weight"], t["first"], t["second"], 0.5, 0.25, seed)
        return fused.project(t["x"], [adapted] * 2, [None] * 2, recipe=recipe)

    shapes = {"x": (tokens, features), "weight": (width, features)}
    shapes |= {"first": (rank, features), "second": (width, rank)}
    tensors = {name: torch.randn(each).bfloat16().requires_grad_() for name, each in shapes.items()}
    results = both_passes(layers, placed_on("cuda", tensors))
    assert_close(results, both_passes(layers, tensors), decibels=15)


@each("shape", [(1, 16), (17, 144), (131, 1168)])
@each("is_centered", [False, True])
def test_a_norm_and_a_gate_on_their_own(device, is_centered, shape):
    def norm_of(t):
        return fused.Norm(t["weight"], EPSILON, 0.0, t.get("bias"), is_centered)

    def ours(t):
        (y,) = fused.normalize(t["x"], norm_of(t), residual=fused.Residual(t["residual"]))
        return y, fused.activate(t["joined"], None, "silu", form="gate_up")

    def plain(t):
        y = t["residual"] + plain_norm(t["x"], norm_of(t))
        return y, plain_gate([t["joined"]], "silu", "gate_up")

    shapes = {"x": shape, "residual": shape, "joined": shape, "weight": shape[1:]}
    if is_centered:
        shapes["bias"] = shape[1:]
    tensors = {name: torch.randn(each).bfloat16().requires_grad_() for name, each in shapes.items()}
    results = both_passes(ours, placed_on(device, tensors))
    assert_rounded_once(results, both_passes(plain, in_float64(tensors)))


@each(
    "sizes, rest, k, n",
    [((1,), 0, 1, 1), ((0, 0), 0, 5, 3), ((20, 0, 12), 32, 48, 144), ((162, 0, 83, 0), 0, 131, 67)],
)
@each("is_transposed", [False, True])
@each("recipe", expert_passes.RECIPES)
def test_grouped_linear(device, recipe, is_transposed, sizes, rest, k, n):
    inputs = grouped_inputs(sizes, k, n, rest=rest)
    if is_transposed:
        inputs = inputs._replace(weight=inputs.weight.mT.contiguous().mT)
    results = run_grouped(inputs.to(device), sizes, recipe)
    assert_groups_match_emulation(results, inputs, sizes, recipe)


@pytest.mark.gpu
@each(
    "offsets, sizes",
    [
        ((30, 10, 140), (30, 0, 110)),
        ((-5, -(2**40), 17), (0, 0, 17)),
        ((17, 2**32 + 20, 25), (17, 133, 0)),
        ((151, 2**31 - 1, 2**62), (150, 0, 0)),
    ],
)
@each("recipe", expert_passes.RECIPES)
def test_a_gpu_clamps_bad_offsets(recipe, offsets, sizes):
    inputs = grouped_inputs(sizes, 48, 67, rest=150 - sum(sizes))
    layer = grouped_layer(torch.tensor(offsets, device="cuda"), recipe)
    assert_groups_match_emulation(run_function(layer, inputs.to("cuda")), inputs, sizes, recipe)


@each("tokens, features, hidden", [(2, 8, 8), (17, 48, 144), (200, 136, 72)])
@each("recipe", expert_passes.RECIPES)
def test_a_block_of_experts(device, recipe, tokens, features, hidden):
    tensors = block_tensors(tokens, features, hidden, experts=3)
    tensors["indices"][::3, 1] = 3
    results = both_passes(expert_passes.block, placed(tensors, device), recipe)
    assert_close(results, both_passes(expert_by_expert, tensors, recipe), decibels=15)


@each("shape", [(1, 1), (17, 144), (2, 129, 131), (3, 4005), (3, 40001)])
@each("dtype", [torch.float32, torch.bfloat16])
def test_sparsify_and_dequantize(device, dtype, shape):
    x = uneven(*shape, dtype=dtype)
    assert_pruned_as(sparsify(x.to(device)), prune(x))
    turned = sparsify(x.mT.contiguous().to(device).mT, activation="relu2", scale=0.5)
    assert_pruned_as(turned, prune(x, "relu2", scale=torch.tensor(0.5)))


@each("m, k, n", [*SIZES, (3, 4100, 5)])
@each("granularity", B_GRANULARITIES)
def test_sparse_matmul(device, granularity, m, k, n):
    x, b = torch.randn(m, k), emulation.quantize(torch.randn(n, k).mT, granularity)
    sparse, dense = sparsify(x.to(device)), on(device, b)
    bias, row_bias = torch.randn(n), torch.randn(m, dtype=torch.bfloat16)
    assert_sparse_product(octavo.matmul(sparse, dense, bias.to(device)), prune(x), b, bias)
    transposed = octavo.matmul(dense.mT, sparse.mT, row_bias.to(device), out_dtype=torch.float32)
    assert_sparse_product(transposed, prune(x), b, row_bias, is_transposed=True)


@each("tokens, features, hidden", [(1, 1, 1), (17, 48, 144), (261, 67, 131), (129, 136, 264)])
@each("sparse", [False, True])
def test_the_squared_relu_mlp(device, sparse, tokens, features, hidden):
    tensors = mlp_tensors(tokens, features, hidden)
    assert_emulated(run_mlp(leaves_of(tensors, device), sparse), emulate(tensors, sparse))


# A warp shares the first, a block holds the second, and a cluster the third.
@each("columns", [37, 4005, 40001])
@each("dtype", [torch.float32, torch.bfloat16])
def test_rows_of_odd_width(device, dtype, columns):
    x = uneven(3, columns, dtype=dtype)
    assert_same_cast(octavo.quantize(x.to(device)), emulation.quantize(x, "row"))
    for encode, decode, *row_dim in [
        (codec.encode, codec.decode),
        (codec.encode_padded, codec.decode_padded, 12),
    ]:
        payload = encode(x.to(device), *row_dim)
        assert torch.equal(payload.cpu(), encode(x, *row_dim))
        expected = decode(payload.cpu(), *row_dim, dtype=dtype)
        assert_same_bits(decode(payload, *row_dim, dtype=dtype), expected)


@each("sizes", [(17, 48, 144), (129, 131, 67), (3300, 9, 131)])
@each("dtype", [torch.float32, torch.bfloat16])
@each("reduction", ["mean", "none"])
def test_linear_cross_entropy(device, reduction, dtype, sizes):
    assert_right_head(head_tensors(*sizes, dtype, device), decibels=25, reduction=reduction)
