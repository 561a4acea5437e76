"""DDP and FSDP2 over several processes, against one process that takes the whole batch."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import octavo
from checks import pattern
from decoders import ALL_FUSED, converted, recorded_fusions
from parallel import (
    BF16,
    assert_all_same_bits,
    assert_within_fp8_error,
    gradients,
    mesh_of_all,
    model_of,
    shard,
)
from ranks import in_a_group
from samples import each

ENGINES = {"ddp": DistributedDataParallel, "fsdp": shard}


@each("ranks", [2, 3])
@each("engine", ENGINES)
@each(
    ("family", "recipe", "fuse"),
    [
        ("mistral", "rowwise", True),
        ("mistral", "rowwise", False),
        ("mistral", "tensorwise", True),
        ("mistral", "blockwise", True),
        ("mixtral", "rowwise", True),
        ("mixtral", "rowwise", False),
    ],
)
@in_a_group
def test_it_matches_one_process(ranks, engine, family, recipe, fuse):
    plain = model_of(family)
    alone = converted(plain, recipe, fuse=fuse)
    assert_within_fp8_error(
        gradients(ENGINES[engine](copy.deepcopy(alone)), shared=False),
        gradients(alone, shared=True),
        gradients(plain, shared=True),
    )


@each("engine", ENGINES)
@each("family", ["mistral", "mixtral"])
@in_a_group
def test_converting_and_reverting_may_come_after(engine, family):
    plain, wrap = model_of(family), ENGINES[engine]
    late = octavo.convert(wrap(copy.deepcopy(plain)), force=True)
    with recorded_fusions() as calls:
        results = gradients(late, shared=False)
    assert calls == 2 * (ALL_FUSED if family == "mistral" else ["norm+qkv"])
    assert_all_same_bits(results, gradients(wrap(converted(plain)), shared=False))
    reverted = gradients(octavo.revert(late), shared=False)
    assert_all_same_bits(reverted, gradients(wrap(plain), shared=False))


@each("convert_first", [False, True])
@each(
    ("name", "fusions"),
    [
        ("input_layernorm", ["qkv", "norm+mlp"]),
        ("self_attn", ["qkv", "norm+mlp"]),
        ("self_attn.k_proj", ["norm+mlp"]),
        ("mlp.down_proj", ["norm+qkv"]),
    ],
)
@in_a_group
def test_a_child_that_is_sharded_apart_is_called(name, fusions, convert_first):
    plain = model_of("mistral", num_hidden_layers=1)
    model = converted(plain) if convert_first else copy.deepcopy(plain)
    child = fully_shard(model.model.layers[0].get_submodule(name), mesh=mesh_of_all())
    octavo.convert(shard(model), force=True)
    with recorded_fusions() as calls:
        results = gradients(model, shared=False)
    assert calls == fusions
    exact = gradients(plain, shared=True)
    assert_within_fp8_error(results, gradients(converted(plain), shared=True), exact)
    octavo.revert(model)
    assert isinstance(child, FSDPModule)
    torch.testing.assert_close(gradients(model, shared=False), exact)


@each("engine", ENGINES)
@each("manner", ["reentrant", "non-reentrant", "wrapper"])
@in_a_group
def test_gradient_checkpointing_changes_no_bit(engine, manner):
    usual = converted(model_of("mixtral")).train()
    model = copy.deepcopy(usual)
    if manner == "wrapper":
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    else:
        model.gradient_checkpointing_enable({"use_reentrant": manner == "reentrant"})
    assert_all_same_bits(*(gradients(ENGINES[engine](m), shared=False) for m in (model, usual)))


@in_a_group
def test_a_frozen_layer_is_sharded_as_it_is_whatever_the_param_dtype():
    layer = octavo.freeze(torch.nn.Linear(32, 5, dtype=torch.bfloat16))
    x = torch.randn(4, 32, dtype=torch.bfloat16, requires_grad=True)
    expected = layer(x), *torch.autograd.grad(layer(x).sum(), x)
    for options in {}, {"mp_policy": BF16}:
        sharded = fully_shard(copy.deepcopy(layer).float(), mesh=mesh_of_all(), **options)
        sharded.load_state_dict(sharded.state_dict())
        for _ in range(2):
            x.grad, y = None, sharded(x)
            y.sum().backward()
            assert_all_same_bits([y, x.grad], expected)
        assert type(sharded.state_dict()["weight"].to_local()) is torch.Tensor
        with pytest.raises(RuntimeError, match=pattern("freeze: a cast…octavo.unfreeze")):
            sharded.weight.float()
        with pytest.raises(ValueError, match=pattern("unfreeze: the layer is sharded")):
            octavo.unfreeze(sharded)


@in_a_group
def test_ddp_sends_the_first_ranks_frozen_weights():
    models = [torch.nn.Sequential(torch.nn.Linear(20, 5), torch.nn.Linear(5, 7)) for _ in range(2)]
    first, own = (
        octavo.freeze(copy.deepcopy(models[i])) for i in (0, torch.distributed.get_rank())
    )
    x = torch.randn(4, 20)
    assert_all_same_bits([DistributedDataParallel(own)(x)], [first(x)])


@in_a_group
def test_ddp_compiles_with_its_graph_cut_at_each_bucket():
    torch.compiler.reset()
    # Each weight fills a bucket.
    layers = [
        kind(512, 512) for kind in (octavo.nn.GatedMLP, octavo.nn.Linear, octavo.nn.SparseMLP)
    ]
    models = [
        DistributedDataParallel(copy.deepcopy(torch.nn.Sequential(*layers)), bucket_cap_mb=1)
        for _ in range(2)
    ]
    x = torch.randn(2, 9, 512)[torch.distributed.get_rank()]
    for run in (torch.compile(models[0], backend="aot_eager"), models[1]):
        run(x).square().sum().backward()
    assert_all_same_bits(*([p.grad for p in model.parameters()] for model in models))
