"""A block of experts against float64, and against its experts' own dense layers."""

import itertools
from unittest import mock

import pytest
import torch

from blocks import ACTIVATIONS, assert_close, both_passes
from checks import assert_same_bits
from expert_passes import (
    RECIPES,
    TRAINED,
    assert_zero,
    block,
    block_tensors,
    exact_block,
    expert_by_expert,
    placed,
)
from octavo._layers.moe.block import _Experts
from passes import OperatorLog, assert_same_results
from samples import FLOAT_DTYPES, each
from views import VIEWS, every_second_column, transposed

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# Tokens, features and hidden features. The fused kernels take the first, and not the second.
FUSED, COMPOSED = (300, 136, 200), (300, 131, 67)
# Gate and up are one layer if they are whole tiles wide.
JOINED = 300, 136, 256
# Each result has been through up to four products of 28.5 dB.
OF_FLOAT64 = 21
# The same roundings, but for the few that fall the other way.
OF_DENSE_LAYERS = 31
SUBSETS = [names for count in (1, 2, 3) for names in itertools.combinations(TRAINED, count)]


def run(tensors, device, *options):
    return both_passes(block, placed(tensors, device), *options)


@each("sizes", [FUSED, COMPOSED])
@each("activation", ACTIVATIONS)
@each("recipe", RECIPES)
def test_all_five_results_are_close_to_float64(device, recipe, activation, sizes):
    tensors = block_tensors(*sizes)
    results = run(tensors, device, recipe, activation)
    assert_close(results, exact_block(tensors, activation), OF_FLOAT64)


@each("tokens", [20, 300])
@each("recipe", RECIPES)
def test_a_joined_gate_and_up_round_as_dense_layers_would(device, recipe, tokens):
    # With few tokens, all the scratch memory before dW fits in dW itself.
    tensors = block_tensors(tokens, *JOINED[1:])
    results = run(tensors, device, recipe)
    assert_close(results, both_passes(expert_by_expert, tensors, recipe), OF_DENSE_LAYERS)


@each("activation", ["relu", "relu2"])
def test_rectifiers_round_as_dense_layers_would(device, activation):
    tensors = block_tensors(*FUSED)
    expected = both_passes(expert_by_expert, tensors, "rowwise", activation)
    assert_close(run(tensors, device, "rowwise", activation), expected, OF_DENSE_LAYERS)


@each("experts, per_token", [(1, 1), (5, 3), (40, 8)])
@each("dtype", FLOAT_DTYPES)
@each("recipe", RECIPES)
def test_it_rounds_as_dense_layers_would(device, recipe, dtype, experts, per_token):
    tensors = block_tensors(*FUSED, experts, per_token, dtype)
    results = run(tensors, device, recipe)
    assert {result.dtype for result in results.values()} == {dtype}
    assert_close(results, both_passes(expert_by_expert, tensors, recipe), OF_DENSE_LAYERS)


@pytest.mark.gpu
@each("recipe", RECIPES)
def test_a_large_block_with_skewed_choices(recipe):
    tensors = block_tensors(5000, 1032, 1416, experts=9, per_token=3)
    tensors["indices"] = (torch.rand(5000, 3).pow(3) * 10).long()
    tensors = placed(tensors, "cuda")
    results = both_passes(block, tensors, recipe)
    assert_close(results, both_passes(expert_by_expert, tensors, recipe), OF_DENSE_LAYERS)
    for _ in range(20):
        assert_same_results(both_passes(block, tensors, recipe), results)


@each("recipe", RECIPES)
def test_4096_experts(device, recipe):
    tensors = block_tensors(200, 16, 8, experts=3)
    expected = run(tensors, device, recipe)
    places = torch.tensor([0, 2049, 4095])
    tensors["indices"] = places[tensors["indices"]]
    for name in ("gate_up", "down"):
        shape = 4096, *tensors[name].shape[1:]
        tensors[name] = tensors[name].new_ones(shape).index_copy(0, places, tensors[name])
        expected[name] = (
            expected[name].new_zeros(shape).index_copy(0, places.to(device), expected[name])
        )
    assert_close(run(tensors, device, recipe), expected, decibels=60)


@each("sizes", [FUSED, JOINED, COMPOSED])
@each("dtype", [torch.int32, torch.int64])
@each("recipe", RECIPES)
def test_an_absent_expert_adds_nothing_whatever_its_weight(device, recipe, dtype, sizes):
    tensors = placed(block_tensors(*sizes, per_token=3), "cpu", trained=[])
    limits = torch.iinfo(dtype)
    # Cut to 32 bits, the least int64 would be expert 0.
    choices = torch.tensor([0, 1, 1, 3, 3, -1, 4, limits.min, limits.max], dtype=dtype)
    indices = tensors["indices"] = choices[torch.randint(len(choices), (sizes[0], 3))]
    indices[5] = 4
    absent = (indices < 0) | (indices > 3)
    expected = exact_block(tensors)
    tensors["weights"][absent] = tensors["x"][5] = torch.nan
    tensors["gate_up"][2] = tensors["down"][2] = torch.nan

    results = run(tensors, device, recipe)
    assert_close(results, expected, OF_FLOAT64)
    assert_zero(results["weights"].cpu()[absent])
    for name, place in [("y0", 5), ("x", 5), ("gate_up", 2), ("down", 2)]:
        assert_zero(results[name][place], name)


@each("widths", [(16, 8), (16, 128), (5, 3)])
@each("tokens, per_token", [(0, 2), (7, 0), (7, 2)])
@each("recipe", RECIPES)
def test_no_choice_of_any_expert_gives_zeros(device, recipe, tokens, per_token, widths):
    tensors = block_tensors(tokens, *widths, per_token=per_token)
    tensors["indices"].fill_(-1)
    for name, result in run(tensors, device, recipe).items():
        assert result.shape == tensors.get(name, tensors["x"]).shape
        assert_zero(result, name)


@each("recipe", RECIPES)
def test_a_routing_weight_of_zero_has_its_gradient(device, recipe):
    tensors = block_tensors(*FUSED)
    tensors["weights"].detach()[:, 1] = 0
    assert_close(run(tensors, device, recipe), exact_block(tensors), OF_FLOAT64)


@each("recipe", RECIPES)
def test_tiny_gradients_are_as_accurate(device, recipe):
    tensors = placed(block_tensors(*FUSED), device)
    results = both_passes(lambda t: (block(t, recipe)[0] * 2.0**-53,), tensors)
    assert_close(
        {name: r * 2.0**53 for name, r in results.items()}, exact_block(tensors), OF_FLOAT64
    )


@each("sizes", [FUSED, COMPOSED])
@each("recipe", RECIPES)
def test_a_bad_token_spoils_only_itself_and_its_experts(device, recipe, sizes):
    tensors = block_tensors(*sizes)
    tensors["indices"][9] = torch.tensor([0, 3])
    expected = run(tensors, device, recipe)
    tensors["x"].detach()[9, 7] = torch.inf
    results = run(tensors, device, recipe)
    for name in ("y0", "x", "weights"):
        expected[name][9] = torch.nan
        assert_same_bits(results[name], expected[name], name)
    for name in ("gate_up", "down"):
        assert_same_bits(results[name][1:3], expected[name][1:3], name)
        assert results[name][::3].isnan().all()


@each("view", VIEWS)
@each("recipe", RECIPES)
def test_views_give_the_same_bits(device, recipe, view):
    tensors = placed(block_tensors(70, 136, 72), device, trained=[])
    views = {name: view(tensor) for name, tensor in tensors.items()}
    assert_same_results(run(views, device, recipe), run(tensors, device, recipe))


@each("recipe", RECIPES)
def test_a_later_call_of_the_same_shapes_reads_its_own_tensors(device, recipe):
    """It repeats the first call's work without its Python. Strided choices take the long way."""
    run(block_tensors(*JOINED), device, recipe)
    tensors = placed(block_tensors(*JOINED), device, trained=[])
    strided = {name: every_second_column(tensors[name]) for name in ("indices", "weights")}
    expected = run(tensors | strided, device, recipe)
    with mock.patch.multiple(_Experts, forward=None, backward=None):
        assert_same_results(run(tensors, device, recipe), expected)


@each("sizes", [FUSED, COMPOSED])
def test_transposed_weights_get_gradients_in_their_layout(device, sizes):
    tensors = placed(block_tensors(*sizes), device, trained=[])
    stored = {name: transposed(tensors[name]) for name in ("gate_up", "down")}
    results = run(tensors | stored, device)
    for name, weight in stored.items():
        assert results[name].stride() == weight.stride()
    assert_same_results(results, run(tensors, device))


def test_an_expanded_gradient(device):
    tensors = placed(block_tensors(70, 136, 72), device)
    (y,), leaves = block(tensors), [tensors[name] for name in TRAINED]
    expected = torch.autograd.grad(y, leaves, torch.ones_like(y), retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(y.sum(), leaves), expected))


@each("sizes", [FUSED, COMPOSED])
@each("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype, sizes):
    tensors = block_tensors(*sizes, dtype=torch.float32)
    results = both_passes(torch.autocast(device, dtype)(block), placed(tensors, device))
    assert [result.dtype for result in results.values()] == [dtype, *[torch.float32] * 4]
    assert_close(results, exact_block(tensors), OF_FLOAT64)


@each("sizes", [FUSED, COMPOSED])
def test_routing_weights_may_have_another_dtype(device, sizes):
    tensors = block_tensors(*sizes)
    tensors["weights"] = tensors["weights"].float()
    results = run(tensors, device)
    assert (results["y0"].dtype, results["weights"].dtype) == (torch.bfloat16, torch.float32)
    assert_close(results, exact_block(tensors), OF_FLOAT64)


@each("names", SUBSETS)
@each("recipe", RECIPES)
def test_only_the_needed_gradients_are_computed(device, recipe, names):
    tensors = block_tensors(70, 136, 72)
    expected = run(tensors, device, recipe)
    with OperatorLog() as log:
        frozen = both_passes(block, placed(tensors, device, names), recipe)
        leaves = placed(tensors, device)
        torch.autograd.grad(block(leaves, recipe)[0].sum(), [leaves[name] for name in names])
    assert_same_results(frozen, {name: expected[name] for name in ("y0", *names)})
    computed = [
        [gradient is not None for gradient in outputs]
        for outputs in log.outputs[torch.ops.octavo.experts_backward.default]
    ]
    assert computed == [[name in names for name in TRAINED]] * 2


@each("names", [*SUBSETS, tuple(TRAINED)])
def test_saved_bytes(device, names):
    tokens, features, hidden, experts, per_token = sizes = 70, 144, 72, 4, 2
    tensors, saved = placed(block_tensors(*sizes), device, names), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        block(tensors)
    inputs = {tensor.data_ptr() for tensor in tensors.values()}
    assert (tensors["x"].data_ptr() in {t.data_ptr() for t in saved}) == ("gate_up" in names)
    rows = tokens * per_token
    gate_and_up = 2 * rows * hidden * 2
    scales = rows * (1 + ("gate_up" in names)) + experts * (2 * hidden + features)
    held = sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in inputs)
    assert held == gate_and_up + 4 * scales


@each("recipe", RECIPES)
def test_saved_tensors_may_come_back_in_another_layout(device, recipe):
    tensors = block_tensors(70, 136, 72)
    hooks = (lambda t: t.detach().cpu()), (lambda t: every_second_column(t.to(device)))
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        results = run(tensors, device, recipe)
    assert_same_results(results, run(tensors, device, recipe))
