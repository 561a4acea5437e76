"""Whatever changes a module after `convert` takes effect, and unfuses only what it must."""

import copy
import functools
import types

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.modules import module as global_hooks
from torch.nn.utils import parametrize
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import octavo
from decoders import (
    ALL_FUSED,
    assert_as_accurate,
    converted,
    decoder,
    fusions_of,
    recorded_fusions,
    step,
    token_ids,
)
from passes import assert_same_results
from samples import each

# What is still fused when that module of the layer is not to be bypassed.
LEFT_FUSED = {
    "input_layernorm": ["qkv", "norm+mlp"],
    "self_attn": ["qkv", "norm+mlp"],
    "self_attn.k_proj": ["norm+mlp"],
    "self_attn.o_proj": ALL_FUSED,
    "post_attention_layernorm": ["norm+qkv", "mlp"],
    "mlp": ["norm+qkv", "mlp"],
    "mlp.act_fn": ["norm+qkv"],
    "mlp.down_proj": ["norm+qkv"],
}


def doubled(value):
    """The first tensor in `value`, which fails on a stand-in for one."""
    if isinstance(value, tuple):
        return (doubled(value[0]), *value[1:]) if value else value
    return None if value is None else 2 * value


def on_doubled_input(forward):
    @functools.wraps(forward)
    def patch(module, *args, **kwargs):
        if "hidden_states" in kwargs:
            kwargs["hidden_states"] = doubled(kwargs["hidden_states"])
        return forward(module, *doubled(args), **kwargs)

    return patch


def forward_hook(module):
    module.register_forward_hook(lambda _, __, output: doubled(output))


def pre_hook(module):
    hook = on_doubled_input(lambda _, *args, **kwargs: (args, kwargs))
    module.register_forward_pre_hook(lambda m, args, kw: hook(m, *args, **kw), with_kwargs=True)


def backward_hook(module):
    module.register_full_backward_hook(lambda _, gradients, __: doubled(gradients))


def backward_pre_hook(module):
    module.register_full_backward_pre_hook(lambda _, gradients: doubled(gradients))


def instance_forward(module):
    module.forward = types.MethodType(on_doubled_input(type(module).forward), module)


def subclass(module):
    kind = type(module)
    module.__class__ = type(kind.__name__, (kind,), {"forward": on_doubled_input(kind.forward)})


def layer_of(model):
    return model.model.layers[0]


def check(change, fusions):
    """`change` gets the decoder layer of a plain, an unfused and a fused model."""
    plain = decoder()
    unfused, fused = converted(plain, fuse=False), converted(plain)
    for model in (plain, unfused, fused):
        change(layer_of(model))
    with recorded_fusions() as calls:
        results = step(fused)
    assert calls == fusions
    assert_as_accurate(results, step(unfused), step(plain))


@each("name", LEFT_FUSED)
@each("change", [forward_hook, pre_hook, backward_hook, backward_pre_hook, instance_forward])
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_a_change_to_one_module(change, name):
    check(lambda layer: change(layer.get_submodule(name)), LEFT_FUSED[name])


@each("name", LEFT_FUSED)
def test_a_subclass_of_one_module(name):
    fusions = ALL_FUSED if name.endswith("norm") else LEFT_FUSED[name]
    check(lambda layer: subclass(layer.get_submodule(name)), fusions)


@each("change", [forward_hook, pre_hook, instance_forward, subclass])
def test_a_change_around_the_whole_layer_costs_no_fusion(change):
    check(change, ALL_FUSED)


@each("name", ["input_layernorm", "self_attn.k_proj", "mlp.down_proj"])
def test_a_parametrization(name):
    def change(layer):
        parametrize.register_parametrization(layer.get_submodule(name), "weight", torch.nn.ReLU())

    check(change, LEFT_FUSED[name] if name == "input_layernorm" else ALL_FUSED)


@each("name", ["input_layernorm", "self_attn.k_proj", "mlp"])
def test_a_checkpoint_wrapper_on_a_child(name):
    def change(layer):
        layer.set_submodule(name, checkpoint_wrapper(layer.get_submodule(name)))

    check(change, LEFT_FUSED[name] + ["mlp"] * (name == "mlp"))


def test_an_unknown_activation():
    check(lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()), ["norm+qkv"])


def test_an_unconverted_projection():
    check(lambda layer: octavo.revert(layer.self_attn.v_proj), ["norm+mlp"])


def test_mixed_recipes():
    check(lambda layer: setattr(layer.mlp.up_proj, "recipe", "tensorwise"), ["norm+qkv"])


@each("early", [False, True])
@each(
    ("name", "fusions"),
    [
        ("", ALL_FUSED),
        ("input_layernorm", ALL_FUSED),
        ("self_attn", ["qkv", "norm+mlp"]),
        ("mlp", ["norm+qkv", "mlp"]),
        ("mlp.act_fn", ["norm+qkv"]),
    ],
)
def test_a_patched_class_before_or_after_convert(monkeypatch, name, fusions, early):
    plain = decoder()
    kind = type(layer_of(plain).get_submodule(name))
    fused = None if early else converted(plain)
    monkeypatch.setattr(kind, "forward", on_doubled_input(kind.forward))
    fused = fused or converted(plain)
    assert fusions_of(fused) == fusions
    assert_as_accurate(step(fused), step(converted(plain, fuse=False)), step(plain))


@each(
    "register",
    [
        global_hooks.register_module_forward_hook,
        global_hooks.register_module_forward_pre_hook,
        global_hooks.register_module_full_backward_hook,
        global_hooks.register_module_full_backward_pre_hook,
    ],
)
@pytest.mark.filterwarnings("ignore:.*backward hook")
def test_a_global_hook_sees_every_module_until_it_is_removed(monkeypatch, register):
    # PyTorch would remember for good which kind of backward hook was registered.
    monkeypatch.setattr(global_hooks, "_global_is_full_backward_hook", None)
    plain, seen = decoder(), set()
    model = converted(plain)
    with register(lambda module, *_: seen.add(module)):
        assert_same_results(step(model), step(converted(plain, fuse=False)))
    assert seen >= {layer_of(model).get_submodule(name) for name in LEFT_FUSED}
    assert fusions_of(model) == ALL_FUSED


@each("name", LEFT_FUSED)
def test_a_hook_may_go_before_the_backward_pass_of_a_checkpoint(device, name):
    model = converted(decoder("llama", device)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids, parameters = token_ids(device), list(model.parameters())
    with layer_of(model).get_submodule(name).register_forward_hook(lambda *_: None):
        expected = torch.autograd.grad(model(ids).logits.sum(), parameters)
        loss = model(ids).logits.sum()
    with torch.no_grad():
        assert fusions_of(model) == ALL_FUSED
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), expected)
    with recorded_fusions() as calls:
        step(model)
    assert calls == 2 * ALL_FUSED


def test_so_may_a_hook_in_a_gated_mlp(device):
    mlp = octavo.nn.GatedMLP(32, 48, device=device)
    x = torch.randn(5, 32, device=device, requires_grad=True)
    with mlp.up_proj.register_forward_hook(lambda *_: None):
        expected = torch.autograd.grad(mlp(x).sum(), x)
        loss = checkpoint(mlp, x, use_reentrant=False).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


def test_a_norm_in_another_dtype_than_its_input_is_fused():
    check(lambda layer: layer.input_layernorm.bfloat16(), ALL_FUSED)


def test_a_weight_that_wraps_other_tensors_gets_the_error_of_a_lone_layer():
    model = converted(decoder())
    projection = layer_of(model).mlp.up_proj
    weight = projection.weight.detach()
    projection.weight = torch.nn.Parameter(TwoTensor(weight, weight.clone()))
    with pytest.raises(TypeError, match=r"octavo\.linear: weight is a TwoTensor"):
        step(model)


def test_the_hooks_of_offloading_still_fetch_the_weights():
    accelerate = pytest.importorskip("accelerate")
    model = converted(decoder())
    unfused = octavo.convert(copy.deepcopy(model), fuse=False)
    accelerate.cpu_offload(layer_of(model), torch.device("cpu"))
    assert layer_of(model).mlp.up_proj.weight.is_meta
    assert fusions_of(model) == []
    assert torch.equal(step(model)["logits"], step(unfused)["logits"])


@pytest.fixture
def one_rank(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield torch.distributed.init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@each("name", ["", "input_layernorm", "mlp", "self_attn.k_proj"])
def test_a_sharded_layer_stays_fused_and_a_sharded_child_is_called(one_rank, name):
    from torch.distributed.fsdp import fully_shard

    plain = decoder()
    model = converted(plain)
    for module in (layer_of(model).get_submodule(name), model):
        fully_shard(module, mesh=one_rank)
    with recorded_fusions() as calls:
        results = {key: getattr(t, "full_tensor", t.clone)() for key, t in step(model).items()}
    assert calls == LEFT_FUSED.get(name, ALL_FUSED)
    assert_as_accurate(results, step(converted(plain, fuse=False)), step(plain))
    assert fusions_of(octavo.convert(model, fuse=False)) == []
