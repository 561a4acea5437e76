"""What transformers or vLLM would misread stays in float, or the write is refused."""

import json
import re

import pytest
import torch
from packaging.version import Version
from typer.testing import CliRunner

import octavo
from checkpoints import WIDE, fp8_layers, read_tensors, write_checkpoint
from checks import assert_same_bits, pattern
from decoders import converted, decoder
from frozen import BLOCK, assert_same_state, dequantized_twin, frozen
from mixtures import EXPERTS, mixture
from octavo._tools.cli import app
from samples import each

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")

pytestmark = pytest.mark.filterwarnings("ignore:octavo.save.*stay in float")

needs_published_names = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.17"),
    reason="transformers 5.4 doesn't give a multimodal model's published names back",
)

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
CT = "compressed-tensors"
# The model, its granularity and format, the reason that is given, and the layers that are FP8.
CASES = {
    "conv1d": (lambda: decoder("gpt2"), "row", CT, "no FP8 Conv1D", set()),
    "whole stacks": (lambda: mixture("gpt_oss"), "row", CT, "in one piece", ATTENTION),
    "whole stacks by blocks": (
        lambda: mixture("gpt_oss", **WIDE),
        *(BLOCK, "fp8", "in one piece", ATTENTION),
    ),
    "short blocks": (
        lambda: decoder(**WIDE | {"intermediate_size": 192}),
        *(BLOCK, "fp8", "whole blocks", ATTENTION),
    ),
    "few rows": (
        lambda: decoder(**WIDE, num_key_value_heads=1),
        *(BLOCK, "fp8", "q_proj stay in float: vLLM joins", {"o_proj", *MLP}),
    ),
    "few rows in one weight": (
        lambda: decoder("phi3", **WIDE, num_key_value_heads=1, pad_token_id=0),
        *(BLOCK, "fp8", "qkv_proj stay in float", {"o_proj", "gate_up_proj", "down_proj"}),
    ),
    "experts by blocks": (lambda: mixture(**WIDE), BLOCK, CT, "only in the format", ATTENTION),
}


def quantize(model, folder, *options):
    model.save_pretrained(folder / "plain")
    paths = str(folder / "plain"), str(folder / "converted")
    result = CliRunner().invoke(app, ["quantize", *paths, "--device=cpu", *options])
    assert result.exit_code == 0, result.output
    return " ".join(result.stderr.split())


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def is_ignored(name, folder):
    entries = settings_of(folder)["ignore"]
    return any(each == name or (each[:3] == "re:" and re.match(each[3:], name)) for each in entries)


@each("case", list(CASES))
def test_a_frozen_weight_that_would_be_misread_is_written_dequantized(device, tmp_path, case):
    build, granularity, format, reason, layers = CASES[case]
    plain = build()
    with pytest.warns(UserWarning) as warnings:
        octavo.save(frozen(plain, granularity).to(device), tmp_path, format=format)
    assert any(reason in str(each.message) for each in warnings)
    assert fp8_layers(tmp_path) == layers
    expected = dequantized_twin(plain, granularity).state_dict()
    for name, tensor in octavo.load(tmp_path).state_dict().items():
        if name in expected and tensor.itemsize > 1:
            assert_same_bits(tensor, expected[name], name)


@each("case", list(CASES))
def test_the_command_leaves_the_same_weights_in_float_and_says_so(tmp_path, case):
    build, granularity, format, reason, layers = CASES[case]
    option = f"--granularity={'block' if granularity == BLOCK else granularity}"
    assert reason in quantize(build(), tmp_path, f"--format={format}", option)
    assert fp8_layers(tmp_path / "converted") == layers


def test_a_converted_weight_that_stays_in_float_is_written_as_it_trained(tmp_path):
    model = converted(decoder("gpt2"))
    octavo.save(model, tmp_path)
    assert_same_state(octavo.load(tmp_path), octavo.unfreeze(octavo.freeze(model)))


def test_skipping_a_layer_skips_those_that_vllm_joins_with_it(tmp_path):
    notes = quantize(decoder(), tmp_path, "--skip=*.k_proj", "--skip=*.up_proj")
    assert all(name in notes for name in ("q_proj", "v_proj", "gate_proj"))
    assert fp8_layers(tmp_path / "converted") == {"o_proj", "down_proj"}


def test_layers_that_vllm_joins_must_be_scaled_alike(tmp_path):
    model = frozen(decoder(), "tensor", filter=lambda _, name: name.endswith("q_proj"))
    octavo.save(octavo.freeze(model, "row", filter=lambda _, name: "q_proj" not in name), tmp_path)
    assert fp8_layers(tmp_path) == {"o_proj", *MLP}


def test_float_experts_are_ignored_under_the_names_that_vllm_looks_up(tmp_path):
    quantize(mixture("qwen2_moe"), tmp_path, "--skip=*.experts")
    octavo.save(mixture("gpt_oss"), tmp_path / "stacks")
    for folder in (tmp_path / "converted", tmp_path / "stacks"):
        assert is_ignored("model.layers.0.mlp.experts.0.gate_proj", folder)
        assert not is_ignored("model.layers.0.mlp.shared_expert.gate_proj", folder)


def test_float_layers_are_also_listed_under_vllms_own_names(tmp_path):
    octavo.save(tiny_models.tiny_model("paligemma").model, tmp_path, format="fp8")
    assert "model.layers.0.self_attn.k_proj" in settings_of(tmp_path)["ignored_layers"]


def test_llama4s_experts_are_written_apart_as_transformers_wants_them(tmp_path):
    model = decoder("llama4_text", intermediate_size_mlp=64, pad_token_id=0, num_local_experts=2)
    octavo.save(model, tmp_path)
    stack = "model.layers.0.feed_forward.experts"
    up = model.get_parameter(f"{stack}.gate_up_proj").data[1, :, 96:].T
    assert_same_bits(read_tensors(tmp_path)[f"{stack}.1.up_proj.weight"], up)
    assert is_ignored(f"{stack}.0.gate_proj", tmp_path)


def test_experts_with_one_scale_each_have_it_repeated_by_channel(tmp_path):
    plain = mixture()
    octavo.save(frozen(plain, "tensor"), tmp_path)
    (group,) = settings_of(tmp_path)["config_groups"].values()
    assert group["weights"]["strategy"] == "channel"
    scale = read_tensors(tmp_path)[
        f"model.layers.0.block_sparse_moe.experts.{EXPERTS - 1}.w2.weight_scale"
    ]
    assert scale.shape == (64, 1)
    assert_same_state(octavo.unfreeze(octavo.load(tmp_path)), dequantized_twin(plain, "tensor"))


@needs_published_names
@each("model_type", ["gemma3", "paligemma", "mistral3"])
def test_a_multimodal_model_has_fp8_in_its_language_model_and_keeps_its_names(tmp_path, model_type):
    model = tiny_models.tiny_model(model_type).model
    assert "only in the language model" in quantize(model, tmp_path)
    octavo.save(octavo.load(tmp_path / "converted"), tmp_path / "saved")
    before, after = (read_tensors(tmp_path / each) for each in ("converted", "saved"))
    assert after.keys() == before.keys()
    parts = {name.split(".")[0] for name, each in after.items() if each.itemsize == 1}
    assert parts == {"language_model"}


@needs_published_names
def test_a_tower_has_the_prefix_of_published_checkpoints(tmp_path):
    octavo.save(tiny_models.tiny_model("gemma3").model, tmp_path / "first")
    octavo.save(octavo.load(tmp_path / "first"), tmp_path / "second")
    for folder in ("first", "second"):
        assert "vision_tower.vision_model.post_layernorm.weight" in read_tensors(tmp_path / folder)


def test_poolers_and_classifiers_stay_in_float(tmp_path):
    config = transformers.BertConfig.from_dict(next(tiny_models.tiny_configs("bert")))
    octavo.save(transformers.BertForSequenceClassification(config), tmp_path)
    names = [name for name, each in read_tensors(tmp_path).items() if each.itemsize == 1]
    assert len(names) == 12
    assert all(name.startswith("bert.encoder.layer.") for name in names)


def test_a_model_that_transformers_cannot_open_in_fp8_is_refused(tmp_path):
    if "qianfan_ocr" not in tiny_models.model_types():
        pytest.skip("needs a model whose stored weight transformers splits")
    with pytest.raises(ValueError, match=pattern("save: transformers splits…octavo.freeze")):
        octavo.save(tiny_models.tiny_model("qianfan_ocr").model, tmp_path / "out", format="fp8")
    assert not (tmp_path / "out").exists()


def test_a_parameter_that_transformers_would_take_for_a_scale_is_refused(tmp_path):
    model = decoder(**WIDE)
    model.model.norm.scale = torch.nn.Parameter(model.model.norm.weight * 2)
    with pytest.raises(ValueError, match=pattern("save: …takes model.norm.scale for a weight's")):
        octavo.save(model, tmp_path / "out", format="fp8")


def test_a_bound_on_inputs_is_refused_until_the_model_is_unfrozen(tmp_path):
    write_checkpoint(decoder(), tmp_path / "in", "fbgemm")
    model = octavo.load(tmp_path / "in")
    with pytest.raises(ValueError, match=pattern("save: …FBGEMM's bound of 1200…octavo.unfreeze")):
        octavo.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    octavo.save(octavo.unfreeze(model), tmp_path / "out")
    assert fp8_layers(tmp_path / "out") == ATTENTION | MLP
