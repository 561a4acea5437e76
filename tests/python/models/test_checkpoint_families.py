"""Models unlike Llama go through `save`, `octavo quantize` and `load`."""

import re

import pytest
import torch
from typer.testing import CliRunner

import octavo
from checkpoints import KINDS, edit_json, edit_tensors, read_tensors, write_tensors
from checks import assert_same_bits
from decoders import decoder, token_ids
from frozen import assert_same_state, frozen
from mixtures import mixture
from octavo._tools.cli import app
from samples import each

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:octavo.(freeze left|save.*stay in float)")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
ENCODER = SIZES | {"intermediate_size": 48}
SEQUENCES = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 20}
FAMILIES = {
    "BertForMaskedLM": ENCODER,
    # Its parent reads the dtype of one weight.
    "T5ForConditionalGeneration": SIZES | {"d_ff": 48, "d_kv": 16},
    # Its positions are parameters that no file has.
    "MarianMTModel": SEQUENCES | {"vocab_size": 50, "pad_token_id": 1},
    # Its convolution has a weight norm.
    "Wav2Vec2Model": ENCODER | {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [3]},
    # It divides weights deep inside it, in a loop.
    "RwkvForCausalLM": SIZES,
}


def quantize(source, out, *options):
    result = CliRunner().invoke(app, ["quantize", str(source), str(out), "--device=cpu", *options])
    assert result.exit_code == 0, result.output
    return result.stderr


@torch.no_grad()
def output_of(model):
    ids = token_ids()
    more = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", False) else {}
    return model(ids if model.main_input_name == "input_ids" else ids / 50, **more)[0]


@each("name", list(FAMILIES))
def test_both_ways_of_writing_give_the_frozen_model(tmp_path, name):
    kind = getattr(transformers, name)
    plain = kind(kind.config_class(**FAMILIES[name])).eval()
    # Outside the repeated blocks, a checkpoint has float weights.
    model = frozen(plain, filter=lambda _, name: any(map(str.isdigit, name.split("."))))
    octavo.save(model, tmp_path / "saved")
    plain.save_pretrained(tmp_path / "plain")
    quantize(tmp_path / "plain", tmp_path / "converted")
    loaded = [octavo.load(tmp_path / folder) for folder in ("saved", "converted")]
    for other in loaded:
        assert_same_state(other, model)
    for other in loaded:
        assert_same_bits(output_of(other), output_of(model))


@each("is_one_module", [True, False])
def test_layers_that_share_a_weight_share_it_again(tmp_path, monkeypatch, is_one_module):
    kind = transformers.LlamaForCausalLM
    build = kind.post_init

    def tie(model):
        first, second = (layer.mlp for layer in model.model.layers)
        if is_one_module:
            second.down_proj = first.down_proj
        second.down_proj.weight = first.down_proj.weight
        build(model)
        tied, source = (f"model.layers.{number}.mlp.down_proj.weight" for number in (1, 0))
        model.all_tied_weights_keys |= {} if is_one_module else {tied: source}

    monkeypatch.setattr(kind, "post_init", tie)
    model = frozen(decoder(num_hidden_layers=2))
    octavo.save(model, tmp_path)
    loaded = octavo.load(tmp_path)
    # Readers tie a weight but not its scale, so a tied one is written dequantized.
    if not is_one_module:
        octavo.unfreeze(model.model.layers[0].mlp.down_proj)
        octavo.unfreeze(model.model.layers[1].mlp.down_proj)
    assert_same_state(loaded, model)
    assert len({layer.mlp.down_proj.weight for layer in loaded.model.layers}) == 1


def vision_mixture(hidden_size=160):
    """Its published checkpoints have whole stacks, the other way round from the model's."""
    text = SIZES | {"num_hidden_layers": 1, "hidden_size": hidden_size, "num_key_value_heads": 2}
    text |= {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"out_hidden_size": hidden_size}
    )
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


@each("is_transposed", [True, False])
def test_stacks_are_written_the_way_round_that_is_published(tmp_path, is_transposed):
    plain = vision_mixture()
    plain.save_pretrained(tmp_path / "plain")
    stacks = {name: each.data for name, each in plain.named_parameters() if ".experts." in name}
    transposed = {name: each.mT.contiguous() for name, each in stacks.items()}
    edit_tensors(
        tmp_path / "plain", lambda each: each.update(transposed if is_transposed else stacks)
    )
    assert "stay in float" in quantize(tmp_path / "plain", tmp_path / "converted")
    octavo.save(octavo.load(tmp_path / "converted"), tmp_path / "saved")
    for folder in ("converted", "saved"):
        tensors = read_tensors(tmp_path / folder)
        for name, expected in transposed.items():
            assert_same_bits(tensors[name], expected, name)


def test_square_stacks_that_readers_turn_differently_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"down_proj is \[2, 128, 128\].*opposite ways round"):
        octavo.save(vision_mixture(128), tmp_path / "out")
    assert not (tmp_path / "out").exists()


EARLIER = {
    "conv1d": lambda: decoder("gpt2"),
    "whole stacks": lambda: mixture("gpt_oss"),
    "transposed stacks": vision_mixture,
    "short blocks": lambda: decoder(intermediate_size=200),
}


@each("kind", ["channel", "block", "deepseek"])
@each("name", list(EARLIER))
def test_fp8_tensors_that_are_now_written_in_float_are_still_read(tmp_path, name, kind):
    """Release 0.1.0 wrote them so."""
    settings, granularity, scale_name, _ = KINDS[kind]
    plain = EARLIER[name]()
    plain.save_pretrained(tmp_path)
    model, tensors = frozen(plain, granularity), {}
    for key, tensor in model.state_dict().items():
        is_conv1d = re.search(r"\.c_\w+\.weight", key)
        if is_conv1d or (name == "transposed stacks" and ".experts." in key):
            tensor = tensor.mT
        key = re.sub(r"_scale$", scale_name.removeprefix("weight"), key)
        tensors[key] = tensor.contiguous().clone()
    write_tensors(tmp_path, tensors)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    assert_same_state(octavo.load(tmp_path), model)


def test_llama4s_experts_in_fbgemms_layout(tmp_path):
    """Square, so that no shape tells which way round they are."""
    plain = decoder("llama4_text", intermediate_size=64, intermediate_size_mlp=64, pad_token_id=0)
    plain.save_pretrained(tmp_path)
    expected = {}

    def quantize_stacks(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            scale = tensors[name].abs().amax(1, keepdim=True) / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            expected[name] = tensors[name].float() * scale
            tensors[f"{name}_scale"] = scale.mT.contiguous() if "down" in name else scale

    edit_tensors(tmp_path, quantize_stacks)
    edit_json(tmp_path / "config.json", lambda c: c.update(quantization_config=KINDS["fbgemm"][0]))
    with pytest.warns(UserWarning, match="and 1 more had to be dequantized"):
        model = octavo.load(tmp_path)
    for name, values in expected.items():
        assert_same_bits(model.get_parameter(name).data, values)
