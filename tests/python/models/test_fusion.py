"""A fused model gives the unfused one's results, and works wherever that does."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import emulation
import octavo
from checks import assert_same_bits
from decoders import (
    ALL_FUSED,
    FAMILIES,
    WIDTH,
    assert_as_accurate,
    converted,
    decoder,
    fusions_of,
    recorded_fusions,
    step,
    token_ids,
)
from octavo._layers import fused
from passes import assert_same_results
from samples import RECIPES, each


def check_beside_float32(model, recipe="rowwise", dtype=torch.float32, autocast=None):
    exact = step(copy.deepcopy(model.to(dtype)).float())
    with recorded_fusions() as calls:
        unfused = step(converted(model, recipe, fuse=False), autocast)
        fused = step(converted(model, recipe), autocast)
    assert_as_accurate(fused, unfused, exact)
    return calls


@each("dtype", [torch.float32, torch.bfloat16])
@each("family", FAMILIES)
def test_every_family_is_as_accurate_fused_as_unfused(device, family, dtype):
    assert check_beside_float32(decoder(family, device), dtype=dtype) == ALL_FUSED


@each("recipe", RECIPES)
def test_every_recipe_fuses_with_biases(device, recipe):
    model = decoder("llama", device, attention_bias=True, mlp_bias=True)
    assert check_beside_float32(model, recipe) == ALL_FUSED


@each("autocast", [torch.bfloat16, torch.float16])
def test_float32_parameters_fuse_under_autocast(device, autocast):
    assert check_beside_float32(decoder("gemma", device), autocast=autocast) == ALL_FUSED


def test_a_width_that_the_fused_norm_does_not_take_leaves_the_norms_apart(device):
    model = decoder("llama", device, hidden_size=60)
    assert check_beside_float32(model) == ["qkv", "mlp"]


def test_a_hidden_width_that_the_fused_gate_does_not_take_leaves_the_mlp_apart(device):
    assert check_beside_float32(decoder("llama", device, intermediate_size=77)) == ["norm+qkv"]


@each("name", ["silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new"])
def test_the_fused_activation_is_the_models_own(name):
    """FP8's error would hide the difference between the two forms of GELU."""
    model = converted(decoder("gemma", hidden_act=name))
    with mock.patch.object(fused, "mlp", wraps=fused.mlp) as fused_mlp:
        model(token_ids())
    x = torch.linspace(-4, 4, 99)
    meanings = {
        "silu": x * x.sigmoid(),
        "gelu": x * torch.special.ndtr(x),
        "gelu_tanh": torch.nn.functional.gelu(x, approximate="tanh"),
    }
    own = model.model.layers[0].mlp.act_fn(x)
    torch.testing.assert_close(meanings[fused_mlp.call_args.kwargs["activation"]], own)


def test_submodules_called_alone_take_and_give_tensors():
    plain = decoder().model.layers[0]
    layer, x = converted(plain), torch.randn(2, 5, WIDTH, requires_grad=True)
    angles = torch.randn(2, 5, 16)
    rotation = angles.cos(), angles.sin()
    assert_same_bits(layer.input_layernorm(x), plain.input_layernorm(x))
    assert_same_bits(layer.self_attn.q_proj(x), octavo.linear(x, plain.self_attn.q_proj.weight))
    with recorded_fusions() as calls:
        assert emulation.signal_to_noise(layer.mlp(x=x), plain.mlp(x)) > 20
        attended = [each.self_attn(x, rotation, None)[0] for each in (layer, plain)]
    assert emulation.signal_to_noise(*attended) > 20
    assert calls == ["mlp", "qkv"]


def test_names_signatures_and_state_stay_and_revert_leaves_no_trace():
    plain = decoder()
    model = octavo.convert(converted(plain), "tensorwise")
    for module, original in zip(model.modules(), plain.modules(), strict=True):
        assert isinstance(module, type(original))
        assert type(module).__name__ == type(original).__name__
        signatures = (inspect.signature(each.forward) for each in (module, original))
        assert list(next(signatures).parameters) == list(next(signatures).parameters)
    assert_same_results(model.state_dict(), plain.state_dict())
    assert fusions_of(model) == ALL_FUSED

    for module, original in zip(octavo.revert(model).modules(), plain.modules(), strict=True):
        assert type(module) is type(original)
        assert vars(module).keys() == vars(original).keys()
    assert_same_results(step(model), step(plain))


def test_converting_again_turns_fusion_off_and_on():
    plain = decoder()
    model = octavo.convert(converted(plain), fuse=False)
    assert fusions_of(model) == []
    assert type(model.model.layers[0]) is type(plain.model.layers[0])
    assert_same_results(step(model), step(converted(plain, fuse=False)))
    assert fusions_of(octavo.convert(model)) == ALL_FUSED


@each("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_independent(duplicate):
    model = converted(decoder())
    other, expected = duplicate(model), step(model)
    octavo.revert(model)
    assert fusions_of(other) == ALL_FUSED
    assert_same_results(step(other), expected)


def test_a_model_fused_on_the_meta_device_runs_there_and_once_it_has_weights():
    plain = decoder()
    model = octavo.convert(copy.deepcopy(plain).to("meta"), force=True)
    assert model.model.layers[0].mlp(torch.empty(3, WIDTH, device="meta")).shape == (3, WIDTH)
    model.to_empty(device="cpu").load_state_dict(plain.state_dict())
    model.model.rotary_emb = plain.model.rotary_emb
    assert_same_results(step(model), step(converted(plain)))


def test_hidden_states_and_attentions_are_recorded_without_costing_the_fusion():
    plain = decoder(num_hidden_layers=2)
    plain.set_attn_implementation("eager")
    with recorded_fusions() as calls:
        ours, exact = (
            model(token_ids(), output_hidden_states=True, output_attentions=True)
            for model in (converted(plain), plain)
        )
    assert calls == 2 * ALL_FUSED
    assert (len(ours.hidden_states), len(ours.attentions)) == (3, 2)
    for field in ("hidden_states", "attentions"):
        assert emulation.signal_to_noise(torch.stack(ours[field]), torch.stack(exact[field])) > 20


@each("reentrant", [False, True])
def test_gradient_checkpointing_runs_each_fusion_twice_for_the_same_bits(reentrant):
    model = converted(decoder()).train()
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with recorded_fusions() as calls:
        assert_same_results(step(model), expected)
    assert calls == 2 * ALL_FUSED


def test_generate_with_its_cache_gives_the_logits_of_one_whole_pass(device):
    model = converted(decoder("qwen3", device)).eval()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with recorded_fusions() as calls:
        generated = model.generate(token_ids(device), do_sample=False, **options)
    assert calls == 4 * ALL_FUSED
    whole = model(generated.sequences[:, :-1]).logits[:, -4:]
    assert emulation.signal_to_noise(torch.stack(generated.logits, 1), whole) > 25


@each("case", ["plain", "checkpointed", "hooked"])
def test_it_compiles_into_one_graph_with_the_fusions_of_eager_mode(device, case):
    model = converted(decoder("gemma" if case == "plain" else "llama", device)).train()
    if case == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case == "hooked":
        model.model.layers[0].input_layernorm.register_forward_hook(lambda _, __, y: 2 * y)
        model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, y: -y)
    expected = step(model)
    torch.compiler.reset()
    calls = []

    def record(graph, _inputs):
        for node in graph.graph.nodes:
            name = getattr(node.target, "_opname", "")
            if name.endswith("_forward") and node.target.namespace == "octavo":
                calls.append((name, name != "linear_forward" and node.args[1] is not None))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record, bw_compiler=lambda graph, _: make_boxed_func(graph))
    model.compile(fullgraph=True, backend=backend)
    # What the `kernels` package adds to an attention is a side effect.
    allowing_them = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    with allowing_them:
        results = step(model)
    with_norms = [name for name, has_norm in calls if has_norm]
    assert with_norms == ([] if case == "hooked" else ["projections_forward", "mlp_forward"])
    assert len(calls) == (5 if case == "hooked" else 3)
    for name, result in results.items():
        assert emulation.signal_to_noise(result, expected[name]) > 25, name


def test_layers_compiled_one_by_one_share_a_graph():
    model, graphs = converted(decoder(num_hidden_layers=3)), []
    expected = step(model)
    torch.compiler.reset()

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert_same_bits(step(model)["logits"], expected["logits"])
    assert len(graphs) == 1


def test_lora_leaves_the_layers_under_it_fused():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain = decoder()
    exact, unfused = (
        step(adapted(copy.deepcopy(plain))),
        step(adapted(converted(plain, fuse=False))),
    )
    for model in (adapted(converted(plain)), converted(adapted(copy.deepcopy(plain)))):
        assert fusions_of(model) == ALL_FUSED
        assert_as_accurate(step(model), unfused, exact)
    assert fusions_of(adapted(converted(plain)).merge_and_unload()) == ALL_FUSED
