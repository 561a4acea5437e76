"""The experts of transformers, beside their own eager loop."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrize

import emulation
import octavo
from checks import assert_same_bits
from decoders import (
    WIDTH,
    assert_as_accurate,
    converted,
    fusions_of,
    recorded_fusions,
    step,
    token_ids,
)
from mixtures import EXPERTS, MIXTURES, experts_of, mixture, recorded_experts, routing, run_experts
from octavo._models.convert import dispatched
from passes import assert_same_results
from samples import each

BOTH_WAYS = ["mixtral", "gpt_oss"]


@pytest.fixture
def moe():
    return pytest.importorskip("transformers.integrations.moe")


def check_beside_float64(plain, device="cpu", recipe="rowwise", **options):
    """Returns how the converted experts ran."""
    x, indices, weights = routing()
    exact = run_experts(copy.deepcopy(plain).double(), (x.double(), indices, weights.double()))
    experts = converted(plain, recipe, **options).to(device)
    with recorded_experts() as calls:
        ours = run_experts(experts, [each.to(device) for each in (x, indices, weights)])
    for name, truth in exact.items():
        # A gradient jumps where FP8's error moves a value across a clamp.
        least = 13 if hasattr(plain, "limit") and name != "y" else 20
        assert emulation.signal_to_noise(ours[name].cpu(), truth) > least, name
    return calls


def ways_of(model):
    with recorded_experts() as calls:
        model(token_ids(next(model.parameters()).device))
    return calls


@each("recipe", ["rowwise", "blockwise"])
@each("family", MIXTURES)
def test_experts_are_within_the_error_of_fp8(device, family, recipe):
    calls = check_beside_float64(experts_of(mixture(family)), device, recipe)
    assert calls == ["unfused" if family == "gpt_oss" else "fused"]


def swapped_gate(_, gate_up):
    up, gate = gate_up.chunk(2, dim=-1)
    return gate.tanh() * up


def made_up_experts(moe, members=None, **options):
    """Experts with any of the decorator's options, whose own forward runs each on every token."""

    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.act_fn = torch.nn.SiLU()
            self.up_name = "gate_up_proj" if options.get("has_gate", True) else "up_proj"
            up_width = 96 if options.get("has_gate", True) else 48
            for name, shape in ((self.up_name, (up_width, WIDTH)), ("down_proj", (WIDTH, 48))):
                stored = shape[::-1] if options.get("is_transposed") else shape
                setattr(self, name, torch.nn.Parameter(torch.randn(EXPERTS, *stored) / 8))
                if options.get("has_bias"):
                    setattr(
                        self, f"{name}_bias", torch.nn.Parameter(torch.randn(EXPERTS, shape[0]))
                    )

        def project(self, name, expert, x):
            weight = getattr(self, name)[expert]
            y = x @ (weight if self.is_transposed else weight.T)
            return y + getattr(self, f"{name}_bias")[expert] if self.has_bias else y

        def _apply_post_expert_norm(self, rows, experts):
            return torch.nn.functional.rms_norm(rows, (WIDTH,), eps=0.1) * (1 + experts[:, None])

        def forward(self, x, indices, weights):
            y = 0
            for expert in range(EXPERTS):
                rows = self.project(self.up_name, expert, x)
                rows = self._apply_gate(rows) if self.has_gate else self.act_fn(rows)
                rows = self.project("down_proj", expert, rows)
                if options.get("has_post_expert_norm"):
                    rows = self._apply_post_expert_norm(rows, torch.full((len(x),), expert))
                y = y + rows * (weights * (indices == expert)).sum(1, keepdim=True)
            return y

    post_norm = {"has_post_expert_norm": options.get("has_post_expert_norm", False)}
    kind = type("Experts", (Experts,), members or {})
    # Early releases lack that option.
    decorate = moe.use_experts_implementation(**{k: options[k] for k in options - post_norm.keys()})
    experts = decorate(kind)(mixture().config)
    vars(experts).update(post_norm)
    return experts


@each(
    ("options", "way"),
    [
        ({}, "fused"),
        ({"is_transposed": True}, "fused"),
        ({"has_bias": True}, "unfused"),
        ({"has_gate": False}, "unfused"),
        ({"has_gate": False, "has_bias": True, "is_transposed": True}, "unfused"),
        ({"has_post_expert_norm": True}, "unfused"),
        ({"members": {"_apply_gate": swapped_gate}}, "unfused"),
    ],
)
def test_only_the_stock_gate_is_fused_and_all_else_is_right_unfused(moe, device, options, way):
    experts = made_up_experts(moe, **options)
    assert check_beside_float64(experts, device) == [way]
    (row,) = octavo.advise(experts)
    assert (row.experts, row.in_features, row.out_features) == (EXPERTS, WIDTH, 48)


@each(
    "change",
    [
        lambda experts: experts.act_fn.register_forward_hook(lambda _, __, y: -y),
        lambda experts: setattr(experts, "act_fn", torch.nn.Tanh()),
        lambda experts: setattr(experts, "_apply_gate", lambda both: swapped_gate(None, both)),
    ],
)
def test_a_changed_gate_is_called(moe, change):
    experts = made_up_experts(moe)
    change(experts)
    assert check_beside_float64(experts) == ["unfused"]


@each("family", BOTH_WAYS)
def test_an_expert_on_another_rank_adds_nothing(device, family):
    experts, (x, indices, weights) = converted(experts_of(mixture(family, device))), routing(device)
    indices[::2] = EXPERTS
    results = run_experts(experts, (x, indices, weights))
    assert all(result.isfinite().all() for result in results.values())
    for name in ("y", "argument 0", "argument 2"):
        assert not results[name][::2].any()
        assert results[name][1::2].any(1).all()


@each("family", BOTH_WAYS)
def test_under_autocast_the_result_has_the_dtype_that_transformers_gives(device, family):
    plain, arguments = experts_of(mixture(family, device)), routing(device)
    with torch.autocast(device, torch.bfloat16):
        assert converted(plain)(*arguments).dtype == plain(*arguments).dtype


@each(
    ("family", "fusions"),
    [
        ("mixtral", ["norm+qkv"]),
        ("qwen2_moe", ["norm+qkv", "mlp"]),
        ("qwen3_moe", ["norm+qkv"]),
        ("deepseek_v3", ["mlp"]),
        ("gpt_oss", ["norm+qkv"]),
    ],
)
def test_a_whole_model_is_as_accurate_fused_as_unfused(device, family, fusions):
    # With every expert chosen, no rounding can change a token's route.
    plain = mixture(family, device, num_experts_per_tok=EXPERTS, swiglu_limit=99.0)
    model = converted(plain)
    with recorded_fusions() as calls:
        assert_as_accurate(step(model), step(converted(plain, fuse=False)), step(plain))
    assert calls == fusions
    for name, module in model.named_modules():
        if name.endswith(("gate", "router", "experts", "proj")) and not name.endswith("d_experts"):
            assert hasattr(module, "recipe") != name.endswith(("gate", "router")), name


@each(
    ("family", "options", "fusions"),
    [
        ("qwen3_moe", {"mlp_only_layers": [0]}, ["norm+qkv", "norm+mlp"]),
        ("deepseek_v3", {"first_k_dense_replace": 1, "q_lora_rank": None}, ["norm+mlp"]),
    ],
)
def test_a_dense_layer_of_a_mixture_fuses_as_llamas(family, options, fusions):
    plain = mixture(family, **options)
    assert_as_accurate(step(converted(plain)), step(converted(plain, fuse=False)), step(plain))
    assert fusions_of(converted(plain)) == fusions


def test_the_choice_is_each_modules_own_and_the_config_stays_as_it_is():
    model = mixture(num_hidden_layers=2)
    sibling, config = type(model)(model.config), copy.deepcopy(vars(model.config))
    octavo.convert(model, force=True, filter=lambda _, name: name.endswith("1.mlp.experts"))
    assert (ways_of(model), ways_of(sibling)) == (["fused"], [])
    assert not hasattr(experts_of(model), "recipe")
    assert vars(model.config) == config


def test_converting_again_switches_and_revert_leaves_no_trace():
    plain = mixture()
    model = converted(plain)
    assert repr(experts_of(model)).startswith("MixtralExperts(\n  recipe='rowwise'")
    assert ways_of(octavo.convert(model, "blockwise", fuse=False)) == ["unfused"]
    assert experts_of(model).recipe == "blockwise"
    assert ways_of(octavo.convert(model, "tensorwise")) == ["fused"]
    assert experts_of(model).recipe == "rowwise"
    assert ways_of(octavo.convert(model, fuse=False, filter=lambda _, n: "q_" in n)) == ["unfused"]
    assert_same_results(model.state_dict(), plain.state_dict())
    for module, original in zip(octavo.revert(model).modules(), plain.modules(), strict=True):
        assert type(module) is type(original)
        assert vars(module).keys() == vars(original).keys()
    assert_same_results(step(model), step(plain))


def from_meta(model):
    empty = octavo.convert(octavo.revert(copy.deepcopy(model)).to("meta"), force=True)
    assert experts_of(empty)(*routing("meta")).shape == (50, WIDTH)
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    empty.model.rotary_emb = model.model.rotary_emb
    return empty


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


@each("family", BOTH_WAYS)
@each("remake", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), from_meta, checkpointed])
def test_a_copied_materialized_or_checkpointed_model_gives_the_same_bits(family, remake):
    model = converted(mixture(family))
    expected = step(model)
    assert_same_results(step(remake(model)), expected)


def test_a_hook_that_goes_before_the_backward_pass_breaks_no_checkpoint():
    model = checkpointed(converted(mixture()))
    with recorded_experts() as calls:
        with experts_of(model).act_fn.register_forward_hook(lambda *_: None):
            logits = model(token_ids(), use_cache=False).logits
        logits.sum().backward()
    assert calls == ["unfused", "unfused"]


@each("family", BOTH_WAYS)
def test_experts_compile_to_the_bits_of_eager_mode(device, family):
    experts, arguments = converted(experts_of(mixture(family, device))), routing(device)
    expected = run_experts(experts, arguments)
    experts.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(run_experts(experts, arguments), expected)


def test_a_whole_model_compiles_to_one_graph():
    model = converted(mixture())
    expected = step(model)
    model.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(model), expected)


def test_hooks_and_the_balancing_loss_see_what_they_did():
    model, seen = mixture(), []
    experts_of(model).register_forward_hook(
        lambda _, inputs, y: seen.append((len(inputs), y.shape))
    )
    plain, fp8 = (m(token_ids(), output_router_logits=True) for m in (model, converted(model)))
    assert seen == [(3, (38, WIDTH))] * 2
    torch.testing.assert_close(fp8.aux_loss, plain.aux_loss, rtol=0.05, atol=0)


@each("convert_first", [False, True])
def test_a_parametrized_weight_is_the_one_that_runs(convert_first):
    experts, arguments = experts_of(mixture()), routing()
    expected = converted(experts)
    expected.down_proj.data.tanh_()
    if convert_first:
        octavo.convert(experts, force=True)
    parametrize.register_parametrization(experts, "down_proj", torch.nn.Tanh())
    assert_same_bits(octavo.convert(experts, force=True)(*arguments), expected(*arguments))
    parametrize.remove_parametrizations(octavo.revert(experts), "down_proj")
    assert type(experts) is type(octavo.revert(expected))


def test_transformers_selects_it_by_name_and_saves_no_trace(moe, monkeypatch, tmp_path):
    pytest.importorskip("transformers", "5.7")
    monkeypatch.setattr(moe.ExpertsInterface, "_global_mapping", dict(moe.ALL_EXPERTS_FUNCTIONS))
    plain, ids = mixture(), token_ids()
    expected = converted(plain, filter=lambda _, name: name.endswith("experts"))
    expected.save_pretrained(tmp_path / "converted")
    octavo.register_experts()
    model = type(plain).from_pretrained(tmp_path / "converted", experts_implementation="octavo")
    assert_same_bits(model(ids).logits, expected(ids).logits)
    experts, arguments = experts_of(model), routing()
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments), experts(*arguments))
    model.save_pretrained(tmp_path / "selected")
    assert not any("octavo" in file.read_text() for file in tmp_path.glob("*/*.json"))

    plain.set_experts_implementation("octavo")
    assert ways_of(plain) == ["fused"]
    assert [row.reason for row in octavo.advise(plain) if row.experts] == ["in FP8 already"]
    assert experts_of(octavo.convert(plain, "blockwise")).recipe == "blockwise"
    sharing = type(plain)(plain.config)
    reverted = octavo.revert(plain)(ids).logits
    assert (ways_of(plain), ways_of(sharing)) == ([], ["fused"])
    plain.set_experts_implementation("grouped_mm")
    assert_same_bits(reverted, plain(ids).logits)


def test_by_name_it_reaches_experts_that_a_device_map_offloads(moe, monkeypatch, tmp_path):
    pytest.importorskip("transformers", "5.7")
    pytest.importorskip("accelerate")
    monkeypatch.setattr(moe.ExpertsInterface, "_global_mapping", dict(moe.ALL_EXPERTS_FUNCTIONS))
    plain, ids = mixture(), token_ids()
    plain.save_pretrained(tmp_path)
    octavo.register_experts()
    places = dict.fromkeys(
        ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu"
    )
    model = type(plain).from_pretrained(
        tmp_path,
        experts_implementation="octavo",
        device_map=places | {"model.layers": "disk"},
        offload_folder=tmp_path / "offloaded",
    )
    assert octavo.advise(experts_of(model))[0].reason == "with a forward of its own"
    expected = converted(plain, filter=lambda _, name: name.endswith("experts"))
    assert_same_bits(model(ids).logits, expected(ids).logits)


def test_an_option_of_a_later_release_is_refused(moe, monkeypatch):
    experts = experts_of(mixture())
    monkeypatch.setattr(moe.ExpertsInterface, "_global_mapping", dict(moe.ALL_EXPERTS_FUNCTIONS))
    monkeypatch.setattr(moe, "use_experts_implementation", lambda has_pre_norm=False: None)
    monkeypatch.setattr(dispatched, "_UNKNOWN_OPTIONS", {})
    octavo.register_experts()
    experts.config._experts_implementation = "octavo"
    experts.has_pre_norm = False
    assert octavo.advise(experts)[0].convert
    experts.has_pre_norm = True
    assert octavo.advise(experts)[0].reason == "with the unknown option has_pre_norm"
    with pytest.raises(ValueError, match="MixtralExperts sets has_pre_norm"):
        experts(*routing())


def with_own_forward(experts):
    experts.__class__ = type("Experts", (type(experts),), {"forward": lambda self, x: x})


def with_weights(*shape):
    def replace(experts):
        experts.gate_up_proj = experts.down_proj = torch.nn.Parameter(torch.empty(shape))

    return replace


@each(
    ("change", "reason"),
    [
        (with_own_forward, "with a forward of its own"),
        (lambda experts: setattr(experts, "forward", experts.forward), "with a forward of its own"),
        (torch.nn.Module.double, "not in float32, float16 or bfloat16"),
        (with_weights(4097, 2, 2), "with more than 4096 experts"),
        (with_weights(0), "without whole stacks of weights"),
        (with_weights(4, 0, 8), "without whole stacks of weights"),
    ],
)
def test_other_experts_are_left_alone_with_a_reason(change, reason):
    experts = experts_of(mixture())
    change(experts)
    kind = type(experts)
    with pytest.warns(UserWarning, match=f"1 {reason}"):
        assert type(octavo.convert(experts, force=True)) is kind
    advice = octavo.advise(experts)
    assert f"no: {reason}" in str(advice)
    assert 0 < advice[0].speedup < 9


def test_experts_of_another_registry_are_left_alone(moe):
    experts = made_up_experts(moe, experts_interface=moe.ExpertsInterface())
    assert octavo.advise(experts)[0].reason == "with a forward of its own"


def test_the_warning_counts_experts_apart_from_linear_layers():
    model = torch.nn.ModuleList([torch.nn.Linear(16, 16), octavo.nn.GroupedLinear(2, 16, 16)])
    octavo.revert(model)
    with pytest.warns(UserWarning, match=r"linear layers: 1 .*\. Of its stacks of experts: 1 too"):
        octavo.convert(model)


@each("family", ["mixtral", "gpt_oss"])
def test_experts_that_zero_3_has_emptied_are_converted(family):
    """DeepSpeed leaves each parameter without elements, and fills it in around each call."""
    model = mixture(family)
    expected = converted(model)
    speedups = [row.speedup for row in octavo.advise(model) if row.experts]
    values = {parameter: parameter.data for parameter in model.parameters()}
    for parameter in values:
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    assert [row.speedup for row in octavo.advise(model) if row.experts] == speedups
    octavo.convert(model, force=True)
    for parameter, whole in values.items():
        parameter.data = whole
    assert_same_bits(model(token_ids()).logits, expected(token_ids()).logits)
