"""`load` gives the model that `from_pretrained` gives, from whoever wrote the checkpoint."""

import json
import shutil

import pytest
import torch

import emulation
import octavo
from checkpoints import (
    WEIGHT,
    compressed,
    edit_json,
    edit_tensors,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from checks import assert_same_bits, pattern
from decoders import config_of, decoder, step, token_ids
from emulation import real_values
from frozen import BLOCK, assert_near, assert_same_state, frozen_names, is_frozen, rounded
from mixtures import mixture
from octavo._models import transformers_version
from samples import each

transformers = pytest.importorskip("transformers")

SEQ2SEQ = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
EMBEDDINGS = ("shared", "encoder.embed_tokens", "decoder.embed_tokens", "lm_head")


def edit_config(folder, **fields):
    edit_json(folder / "config.json", lambda config: config.update(fields))


def first_equal(model):
    """For each parameter, the first name of the same object."""
    names = {}
    parameters = model.named_parameters(remove_duplicate=False)
    return {name: names.setdefault(id(each), name) for name, each in parameters}


@each(
    "family, seeds",
    [
        *((family, (1, None, None, 2)) for family in ("t5", "mt5", "umt5", "longt5")),
        ("t5", (1, None, None, None)),
        ("t5", (1, 1, 1, 2)),
        ("t5", (1, 3, None, 2)),
        ("t5", (None, 1, None, None)),
        ("t5", (None, None, None, 2)),
    ],
)
def test_weights_are_tied_as_transformers_ties_them(tmp_path, family, seeds):
    config = transformers.AutoConfig.for_model(family, **SEQ2SEQ)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    tensors = read_tensors(tmp_path)
    for name, seed in zip(EMBEDDINGS, seeds, strict=True):
        tensors.pop(f"{name}.weight", None)
        if seed is not None:
            generator = torch.Generator().manual_seed(seed)
            tensors[f"{name}.weight"] = torch.randn(50, 32, generator=generator)
    write_tensors(tmp_path, tensors)
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=compressed("channel"))
    model = octavo.load(tmp_path)
    assert_same_state(model, expected)
    assert first_equal(model) == first_equal(expected)


def test_a_float_layer_that_is_tied_to_a_frozen_one_gets_its_values(tmp_path):
    if "neomme" not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers has no NeoMME")
    plain = transformers.AutoModelForMaskedLM.from_config(config_of("neomme", embedding_rank=32))
    name = "model.embed_tokens.embedding_projection.weight"
    cast = write_checkpoint(plain, tmp_path, chooses=name.__eq__)[name]
    with pytest.warns(UserWarning, match="had to be dequantized"):
        model = octavo.load(tmp_path)
    assert_same_bits(model.unembedding_projection.weight, real_values(cast).float())


def test_a_head_that_is_stored_in_fp8(tmp_path):
    config = config_of("llama", pad_token_id=0)
    plain = transformers.AutoModelForSequenceClassification.from_config(config)
    cast = write_checkpoint(plain, tmp_path, chooses="score.weight".__eq__)["score.weight"]
    with pytest.warns(UserWarning, match="had to be dequantized"):
        assert_same_bits(octavo.load(tmp_path).score.weight, real_values(cast).float())


def test_a_class_that_transformers_does_not_export(tmp_path):
    if "dia_encoder" not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers has no model type for Dia's encoder")
    from transformers.models.dia.modeling_dia import DiaEncoder

    plain = DiaEncoder(
        transformers.DiaEncoderConfig(hidden_size=64, intermediate_size=96, num_hidden_layers=1)
    )
    write_checkpoint(plain, tmp_path)
    assert type(octavo.load(tmp_path)) is DiaEncoder


MODELOPT = {
    "FP8": ("static", lambda scale: scale),
    "FP8_PER_CHANNEL_PER_TOKEN": ("channel", torch.flatten),
    "FP8_PB_WO": ("block", lambda scale: scale[:, None, :, None].clone()),
}


@each("has_own_file", [False, True])
@each("algorithm", list(MODELOPT))
def test_modelopt(tmp_path, algorithm, has_own_file):
    kind, reshaped = MODELOPT[algorithm]
    write_checkpoint(decoder(intermediate_size=200), tmp_path, kind)
    expected = octavo.load(tmp_path)
    tensors = {
        name: reshaped(each) if name.endswith("weight_scale") else each
        for name, each in read_tensors(tmp_path).items()
    }
    cache_scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    write_tensors(tmp_path, tensors | cache_scale)
    settings = {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}
    if has_own_file:
        edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
        document = {"producer": {"name": "modelopt"}, "quantization": settings}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(document))
    else:
        edit_config(tmp_path, quantization_config=settings | {"quant_method": "modelopt"})
    assert_same_state(octavo.load(tmp_path), expected)


def test_an_unknown_model_type_goes_by_its_architecture(tmp_path):
    write_checkpoint(mixture("deepseek_v3"), tmp_path, "deepseek")
    expected = octavo.load(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2", auto_map={"AutoConfig": "own.Config"})
    model = octavo.load(tmp_path)
    assert type(model) is type(expected)
    assert_same_state(model, expected)


def test_a_mistral_with_layer_types_is_the_class_that_transformers_takes(tmp_path):
    write_checkpoint(decoder("mistral", sliding_window=4), tmp_path)
    edit_config(tmp_path, layer_types=["full_attention"])
    assert type(octavo.load(tmp_path).config) is type(
        transformers.AutoConfig.from_pretrained(tmp_path)
    )


def llama4():
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 96, "intermediate_size": 48}
    return decoder("llama4_text", **sizes), "model.layers.0.feed_forward.experts"


def qwen3_vl_moe():
    text = config_of("qwen3_vl_moe_text", num_experts=4, moe_intermediate_size=48).to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    return model, "model.language_model.layers.0.mlp.experts"


@pytest.mark.filterwarnings("ignore:octavo.load")
@each("is_fp8", [True, False])
@each("make", [llama4, qwen3_vl_moe])
def test_experts_stored_one_by_one_for_a_model_that_reads_only_stacks(tmp_path, make, is_fp8):
    plain, path = make()
    write_checkpoint(plain, tmp_path, chooses=lambda _: False)
    tensors, stacks = read_tensors(tmp_path), {}
    for stack, parts in [("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))]:
        del tensors[f"{path}.{stack}"]
        values = plain.get_parameter(f"{path}.{stack}").detach()
        values = values.mT if make is llama4 else values
        stacks[stack] = rounded(values, "row") if is_fp8 else values
        for expert, matrix in enumerate(values):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                name, cast = f"{path}.{expert}.{part}.weight", emulation.quantize(rows, "row")
                tensors[name] = (cast.data if is_fp8 else rows).contiguous().clone()
                tensors |= {f"{name}_scale": cast.scale} if is_fp8 else {}
    write_tensors(tmp_path, tensors)
    experts = octavo.load(tmp_path).get_submodule(path)
    assert is_frozen(experts) == (is_fp8 and make is qwen3_vl_moe)
    state = experts.state_dict()
    for stack, expected in stacks.items():
        values = state[stack].float() * state.get(f"{stack}_scale", 1)
        torch.testing.assert_close(values.mT if make is llama4 else values, expected)


@each("kind, scale", [("channel", 0.0), ("channel", -1.0), ("block", 0.0)])
def test_codes_of_zero_may_have_any_scale(device, tmp_path, kind, scale):
    plain = decoder(intermediate_size=200)
    plain.get_parameter(WEIGHT).data[: BLOCK[0]] = 0
    write_checkpoint(plain, tmp_path, kind)
    expected = step(octavo.load(tmp_path, device=device))
    edit_tensors(tmp_path, lambda tensors: tensors[f"{WEIGHT}_scale"][0].fill_(scale))
    for name, result in step(octavo.load(tmp_path, device=device)).items():
        assert_near(result, expected[name], 40)


def test_generation_settings_in_an_old_config(tmp_path):
    write_checkpoint(decoder(), tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_config(tmp_path, num_beams=3, no_repeat_ngram_size=2)
    settings = octavo.load(tmp_path).generation_config
    assert (settings.num_beams, settings.no_repeat_ngram_size) == (3, 2)


def test_the_weights_file_that_the_config_names_comes_first(tmp_path):
    write_checkpoint(decoder(), tmp_path)
    expected = octavo.load(tmp_path)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "best.weights")
    write_checkpoint(decoder(), tmp_path)
    edit_config(tmp_path, transformers_weights="best.safetensors")
    assert frozen_names(octavo.load(tmp_path))
    (tmp_path / "best.weights").rename(tmp_path / "best.safetensors")
    assert_same_state(octavo.load(tmp_path), expected)


def test_the_attention_implementation_is_passed_on(tmp_path):
    write_checkpoint(decoder(), tmp_path)
    model = octavo.load(tmp_path, attn_implementation="eager")
    assert model(token_ids(), output_attentions=True).attentions[0].shape == (2, 4, 19, 19)
    with pytest.raises(ValueError, match=pattern("load: …with attn_implementation='best'")):
        octavo.load(tmp_path, attn_implementation="best")


DTYPES = {
    "xglm": {"ffn_dim": 64},
    "imagegpt": {"n_embd": 64, "n_layer": 1},
    "mamba": {},
    "gemma3_text": {},
}


@each("family", list(DTYPES))
def test_every_tensor_has_the_dtype_that_transformers_gives_it(tmp_path, family):
    config = config_of(family, **DTYPES[family])
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    expected = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    edit_config(tmp_path, quantization_config=compressed("channel"))
    model = octavo.load(tmp_path, dtype=torch.bfloat16)
    assert model.config.dtype == torch.bfloat16
    assert_same_state(model, expected)
    for name, buffer in expected.named_buffers():
        assert_same_bits(model.get_buffer(name), buffer)


def test_an_old_transformers_is_refused(tmp_path, monkeypatch):
    model = mixture()
    write_checkpoint(model, tmp_path / "in")
    monkeypatch.setattr("transformers.__version__", "5.3.0")
    for call in (
        lambda: octavo.load(tmp_path / "in"),
        lambda: octavo.save(model, tmp_path / "out"),
        lambda: octavo.convert(model, force=True),
        lambda: octavo.freeze(model),
        octavo.register_experts,
    ):
        with pytest.raises(ImportError, match=r"^octavo.*is 5\.3\.0, but must be 5\.4 or later"):
            call()


def test_the_oldest_transformers_is_the_one_that_pip_asks_for(pytestconfig):
    project = (pytestconfig.rootpath / "pyproject.toml").read_text()
    assert project.count(f'"transformers>={transformers_version.OLDEST}"') == 2
