"""convert on the models and layers of transformers, built small and with random weights."""

import copy
import pickle

import pytest
import torch

import octavo
from checks import assert_same_bits
from passes import assert_same_results, run_model
from samples import RECIPES, each


@pytest.fixture
def transformers():
    """Imported here, because it takes seconds that a run of other tests need not spend."""
    return pytest.importorskip("transformers")


@pytest.fixture
def conv1d(transformers):
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(nf=17, nx=24)
    torch.nn.init.normal_(layer.bias)
    return layer


def language_model(transformers, kind, **options):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def converted(model):
    return {name.rpartition(".")[2] for name, m in model.named_modules() if hasattr(m, "recipe")}


@each("recipe", RECIPES)
def test_conv1d_is_a_linear_layer_with_its_weight_transposed(conv1d, recipe):
    linear = octavo.nn.Linear(24, 17, recipe=recipe)
    linear.load_state_dict({"weight": conv1d.weight.T, "bias": conv1d.bias})
    x = torch.randn(3, 7, 24, requires_grad=True)
    expected = run_model(linear, x)
    results = run_model(octavo.convert(conv1d, recipe, force=True), x)
    assert_same_results(results, {**expected, "weight": expected["weight"].T})


def test_conv1d_can_be_copied_compiled_and_reverted(conv1d):
    kind, x = type(conv1d), torch.randn(5, 24)
    plain = conv1d(x)
    fp8 = octavo.convert(conv1d, force=True)(x)
    assert isinstance(conv1d, kind)
    assert repr(conv1d) == "Conv1D(nf=17, nx=24, recipe='rowwise')"
    assert_same_bits(copy.deepcopy(conv1d)(x), fp8)
    assert_same_bits(pickle.loads(pickle.dumps(conv1d))(x), fp8)
    assert_same_bits(torch.compile(conv1d, fullgraph=True, backend="aot_eager")(x), fp8)
    assert type(octavo.revert(conv1d)) is kind
    assert_same_bits(conv1d(x), plain)


ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
SMALL = {"intermediate_size": 48, "num_key_value_heads": 2}
SMALL_EXPERTS = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16, **SMALL}
MODELS = {
    "gpt2": ({}, {"c_attn", "c_proj", "c_fc"}),
    "llama": (SMALL, ATTENTION | MLP),
    "gpt_neox": (
        {"intermediate_size": 48},
        {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"},
    ),
    "qwen2_moe": (SMALL_EXPERTS, ATTENTION | MLP | {"experts"}),
}


@each("kind", MODELS)
def test_all_but_heads_and_routers_are_taken_and_every_parameter_trains(transformers, kind):
    options, names = MODELS[kind]
    model = octavo.convert(language_model(transformers, kind, **options), force=True)
    assert converted(model) == names
    tokens = torch.randint(50, (2, 9))
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_converted_model_saves_an_ordinary_checkpoint(transformers, tmp_path):
    model, tokens = language_model(transformers, "gpt2"), torch.randint(50, (2, 9))
    expected = model(tokens).logits
    octavo.convert(model, force=True).save_pretrained(tmp_path)
    assert model.lm_head.weight is model.transformer.wte.weight
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_bits(loaded(tokens).logits, expected)


@each("convert_first", [False, True])
def test_lora_trains_in_its_own_precision_around_an_fp8_layer(transformers, convert_first):
    peft = pytest.importorskip("peft")
    model = language_model(transformers, "llama", **SMALL)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    if convert_first:
        model = peft.get_peft_model(octavo.convert(model, force=True), config)
    else:
        model = octavo.convert(peft.get_peft_model(model, config), force=True)
    assert converted(model) == (ATTENTION | MLP | {"base_layer"}) - {"q_proj"}
    tokens = torch.randint(50, (2, 9))
    model(tokens, labels=tokens).loss.backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None) == ("lora_" in name), name
