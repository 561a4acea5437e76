"""Layers of DTensors over several processes, against one process."""

import copy
import itertools

import pytest
import torch
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import octavo
from checks import assert_equal, pattern
from decoders import converted, recorded_fusions
from parallel import (
    assert_all_same_bits,
    assert_within_fp8_error,
    gradients,
    mesh_of_all,
    model_of,
    split,
    whole,
)
from ranks import in_a_group
from samples import RECIPES, each

MLP_PLAN = {
    "gate_proj": ColwiseParallel(),
    "up_proj": ColwiseParallel(),
    "down_proj": RowwiseParallel(),
}


def passes(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    return [whole(each) for each in (y, x.grad, *(p.grad for p in model.parameters()))]


@each("ranks", [2, 3])
@each(
    ("family", "recipe"),
    [*(("qwen2", recipe) for recipe in RECIPES), ("mixtral", "rowwise")],
)
@in_a_group
def test_it_matches_one_process(ranks, family, recipe):
    plain = model_of(family)
    with recorded_fusions() as calls:
        results = gradients(split(converted(plain, recipe), mesh_of_all()), shared=True)
    assert calls == []
    alone = gradients(converted(plain, recipe, fuse=False), shared=True)
    assert_within_fp8_error(results, alone, gradients(plain, shared=True))


@in_a_group
def test_neither_the_order_nor_checkpointing_changes_a_bit():
    plain, mesh = model_of("mistral").train(), mesh_of_all()
    expected = gradients(split(converted(plain), mesh), shared=True)
    late = octavo.convert(split(copy.deepcopy(plain), mesh), force=True)
    recomputing = split(converted(plain), mesh)
    recomputing.gradient_checkpointing_enable()
    for model in (late, recomputing):
        assert_all_same_bits(gradients(model, shared=True), expected)


def _powers_of_two(*shape):
    return 2.0 ** torch.randint(3, shape) * (torch.randint(2, shape) * 2 - 1)


def assert_exact(mesh, out_features, in_features, placements):
    """Of powers of two, no cast loses more than float32 does in the scale of G."""
    shapes = (4, 5, in_features), (out_features, in_features), (out_features,)
    leaves = [_powers_of_two(*shape).requires_grad_() for shape in shapes]
    parts = [
        distribute_tensor(leaf.detach(), mesh, each).requires_grad_()
        for leaf, each in zip(leaves, placements, strict=True)
    ]
    gradient = _powers_of_two(4, 5, out_features)
    y, exact = octavo.linear(*parts).full_tensor(), torch.nn.functional.linear(*leaves)
    y.backward(gradient)
    exact.backward(gradient)
    assert_equal(y, exact.detach(), f"y of {placements}")
    for part, leaf in zip(parts, leaves, strict=True):
        torch.testing.assert_close(whole(part.grad), leaf.grad, rtol=0, atol=1e-4)


@each("ranks", [2, 3])
@each(("out_features", "in_features"), [(6, 12), (16, 7), (2, 1)])
@in_a_group
def test_every_placement_is_exact_with_even_short_and_empty_parts(ranks, out_features, in_features):
    mesh = mesh_of_all()
    for placements in itertools.product(
        [Replicate(), Shard(0), Shard(1), Shard(2)],
        [Replicate(), Shard(0), Shard(1)],
        [Replicate(), Shard(0)],
    ):
        assert_exact(mesh, out_features, in_features, [[each] for each in placements])


@in_a_group
def test_an_infinite_bias_of_a_row_parallel_layer_stays_infinite():
    mesh, bias = mesh_of_all(), torch.tensor([-torch.inf, 3])
    x, weight = (distribute_tensor(torch.ones(2, 4), mesh, [Shard(1)]) for _ in range(2))
    y = octavo.linear(x, weight, distribute_tensor(bias, mesh))
    assert y.full_tensor().tolist() == [[-torch.inf, 7]] * 2


@each("shape", [(2, 1), (1, 2)])
@in_a_group
def test_a_mesh_may_have_several_dimensions(shape):
    mesh = init_device_mesh("cpu", shape)
    for weight in itertools.permutations([Replicate(), Shard(0), Shard(1)], 2):
        assert_exact(mesh, 6, 8, [[Shard(0), Shard(1)], weight, [Replicate()] * 2])


@each("ranks", [3])
@each("hidden_features", [16, 2])
@in_a_group
def test_the_styles_take_a_width_that_the_ranks_do_not_divide(ranks, hidden_features):
    alone, x = octavo.nn.GatedMLP(64, hidden_features, bias=True), torch.randn(200, 64)
    plain = octavo.revert(copy.deepcopy(alone))
    model = parallelize_module(copy.deepcopy(alone), mesh_of_all(), MLP_PLAN)
    alone.up_proj.register_forward_hook(lambda *_: None)
    assert_within_fp8_error(passes(model, x), passes(alone, x), passes(plain, x))


@in_a_group
def test_a_sparse_mlp_reports_the_dropped_share_of_its_own_part():
    alone, x = octavo.nn.SparseMLP(64, 128, sparse=True), torch.randn(50, 64)
    shares = []
    for is_local in True, False:
        up = ColwiseParallel(use_local_output=is_local)
        plan = {"up_proj": up, "down_proj": RowwiseParallel()}
        model = parallelize_module(copy.deepcopy(alone), mesh_of_all(), plan)
        model(x)
        shares.append(model.dropped_share)
    assert shares[0] == shares[1] > 0


@in_a_group
def test_convert_warns_of_layers_that_transformers_has_split():
    styles = pytest.importorskip("transformers.distributed.tensor_parallel")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    styles.ColwiseParallel().install_forward(model[0], mesh_of_all())
    with pytest.warns(UserWarning, match="left 1 layers alone.*use parallelize_module"):
        octavo.convert(model, force=True)
    assert [hasattr(layer, "recipe") for layer in model] == [False, True]


@in_a_group
def test_sequence_parallelism_with_a_sharded_norm():
    plain = torch.nn.Sequential(torch.nn.RMSNorm(32), octavo.revert(octavo.nn.GatedMLP(32, 48)))
    plan = {
        "0": SequenceParallel(),
        "1": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        **{f"1.{name}": style for name, style in MLP_PLAN.items()},
    }
    mesh, x = mesh_of_all(), torch.randn(3, 20, 32)
    model = parallelize_module(converted(plain), mesh, plan)
    results = passes(model, distribute_tensor(x, mesh, [Shard(1)]))
    assert_within_fp8_error(results, passes(converted(plain), x), passes(plain, x))


@each(("ranks", "device"), [(2, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
@in_a_group
def test_compiled_under_autocast_it_has_the_bits_of_eager(ranks, device):
    torch.compiler.reset()
    mlp = octavo.nn.GatedMLP(32, 48, bias=True, device=device)
    model = parallelize_module(mlp, mesh_of_all(device), MLP_PLAN)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for tokens in (16, 17, 33):
        x, results = torch.randn(tokens, 32, device=device), []
        for run in (compiled, model):
            model.zero_grad()
            with torch.autocast(device, torch.bfloat16):
                results.append(passes(run, x))
        assert results[0][0].dtype == torch.bfloat16
        assert_all_same_bits(*results)


@in_a_group
def test_what_is_not_supported_is_refused():
    mesh = mesh_of_all()
    x, weight = (distribute_tensor(torch.ones(rows, 6), mesh) for rows in (4, 5))
    other_mesh = init_device_mesh("cpu", (2, 1))
    with pytest.raises(ValueError, match=pattern("linear: weight has the placement Partial…Shard")):
        octavo.linear(x, DTensor.from_local(torch.ones(5, 6), mesh, [Partial()]))
    with pytest.raises(ValueError, match=pattern("linear: x is on…one mesh")):
        octavo.linear(distribute_tensor(torch.ones(4, 6), other_mesh), weight)
    with pytest.raises(ValueError, match=pattern("linear: x is [6, 4], weight is [5, 6], but")):
        octavo.linear(x.mT, weight)

    stack = distribute_tensor(torch.ones(2, 5, 6), mesh, [Shard(0)])
    with pytest.raises(TypeError, match=pattern("grouped_linear: weight is a DTensor…to_local")):
        octavo.grouped_linear(torch.ones(4, 6), stack, torch.tensor([1, 4]))
    frozen = octavo.freeze(torch.nn.Linear(6, 4))
    parallelize_module(frozen, mesh, ColwiseParallel(), src_data_rank=None)
    with pytest.raises(TypeError, match=pattern("linear: x is a DTensor")):
        frozen(torch.ones(4, 6))
