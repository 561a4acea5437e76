"""What `octavo quantize` reads, what it carries along, and what it and `save` never remove."""

import json
import os
import shutil
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import octavo
from checkpoints import WEIGHT, contents, edit_json, edit_tensors, read_tensors, write_checkpoint
from decoders import decoder
from frozen import assert_same_state, frozen
from mixtures import mixture
from octavo._models.checkpoint import staging
from octavo._tools.cli import app
from samples import each

transformers = pytest.importorskip("transformers")


def run(*arguments):
    arguments = ["quantize", *map(str, arguments), "--device", "cpu"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def convert(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.stderr


def refusal(root, *arguments):
    """Nothing below `root` may change."""
    before, result = contents(root), run(*arguments)
    assert result.exit_code == 1
    assert contents(root) == before
    return result.stderr.splitlines()[-1]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def edit_config(folder, **fields):
    edit_json(folder / "config.json", lambda config: config.update(fields))


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def source(tmp_path):
    decoder().save_pretrained(tmp_path / "in")
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def named_weights(source):
    decoder().save_pretrained(source / "other")
    (source / "other/model.safetensors").rename(source / "best.safetensors")
    edit_config(source, transformers_weights="best.safetensors")


def shards_beside_one_file(source):
    decoder().save_pretrained(source / "other", max_shard_size="30KB")
    shutil.copytree(source / "other", source, dirs_exist_ok=True)


def a_head_that_the_index_omits(source):
    (source / "model.safetensors").unlink()
    decoder().save_pretrained(source, max_shard_size="70KB")
    index = source / "model.safetensors.index.json"
    edit_json(index, lambda index: index["weight_map"].pop("lm_head.weight"))
    edit_config(source, tie_word_embeddings=True)


@each("prepare", [named_weights, shards_beside_one_file, a_head_that_the_index_omits])
def test_the_weights_are_those_that_from_pretrained_takes(source, out, prepare):
    prepare(source)
    convert(source, out)
    expected = frozen(transformers.AutoModelForCausalLM.from_pretrained(source))
    assert_same_state(octavo.load(out), expected)
    assert "transformers_weights" not in config_in(out)


BAD_SOURCES = {
    "adapter_config.json belongs to an adapter": lambda s: write(s, {"adapter_config.json": {}}),
    "belongs to a distributed checkpoint": lambda s: write(
        s, {"shard-00001-model-00001-of-00001.safetensors": ""}
    ),
    "transformers_weights is gone.safetensors, which is missing": lambda s: edit_config(
        s, transformers_weights="gone.safetensors"
    ),
    "but must be a file inside the folder": lambda s: edit_config(
        s, transformers_weights="../in/model.safetensors"
    ),
    "names other configs": lambda s: edit_config(s, configuration_files=["config.4.0.json"]),
    f"has no {WEIGHT}, which": lambda s: edit_tensors(s, lambda t: t.pop(WEIGHT)),
    "has no lm_head.weight, which": lambda s: edit_tensors(s, lambda t: t.pop("lm_head.weight")),
    "has no model.layers.1.": lambda s: edit_config(s, num_hidden_layers=2),
    "lm_head.weight has the shape [50, 64]": lambda s: edit_config(s, vocab_size=60),
    "the model is quantized already": lambda s: write(s, {"hf_quant_config.json": {"a": 1}}),
    "weight is quantized already": lambda s: (
        write_checkpoint(decoder(), s),
        edit_config(s, quantization_config=None),
    ),
    "which is not inside the folder": lambda s: write(s, {"modules.json": [{"path": ".."}]}),
}


@each("message", list(BAD_SOURCES))
def test_a_source_that_would_give_another_model_is_refused(tmp_path, source, out, message):
    BAD_SOURCES[message](source)
    assert message in refusal(tmp_path, source, out)
    assert not out.exists()


def test_a_missing_expert_is_noticed(tmp_path, source, out):
    mixture().save_pretrained(source)
    edit_tensors(source, lambda t: t.pop("model.layers.0.block_sparse_moe.experts.2.w2.weight"))
    assert "expert 2 lacks one" in refusal(tmp_path, source, out)


def test_settings_come_along_and_code_does_not(source, out):
    paths = ("", "1_Pooling", "2_Dense", "3_Dense", "4_Normalize")
    kept = {
        "modules.json": [{"path": each} for each in paths],
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        **dict.fromkeys(("2_Dense/model.safetensors", "3_Dense/pytorch_model.bin"), "weights"),
        **dict.fromkeys(("sentence_bert_config.json", "config_sentence_transformers.json"), "{}"),
        **dict.fromkeys(("qformer_tokenizer/vocab.txt", "dict.txt", "emoji.json"), "words"),
        "preprocessor_config.json": {"auto_map": {"AutoProcessor": "own.OwnProcessor"}},
    }
    left = ("2_Dense/own.py", "2_Dense/pytorch_model.bin", "onnx/config.json", "params.json")
    tokenizer = {"auto_map": {"AutoTokenizer": ["own.Qwen2Tokenizer", None]}, "eos_token": "."}
    write(source, kept | dict.fromkeys(left, "") | {"tokenizer_config.json": tokenizer})
    convert(source, out)
    before, after = ({str(k): v for k, v in contents(each).items()} for each in (source, out))
    assert after.keys() == before.keys() - set(left)
    assert all(after[name] == before[name] for name in kept)
    assert json.loads(after["tokenizer_config.json"]) == {"eos_token": "."}


def test_the_config_names_no_code(source, out, tmp_path):
    edit_config(source, model_type="own", auto_map={"AutoConfig": "own.Config"})
    convert(source, out)
    assert "auto_map" not in config_in(out)
    assert type(transformers.AutoConfig.from_pretrained(out)) is transformers.LlamaConfig
    octavo.save(decoder(auto_map={"AutoConfig": "own.Config"}), tmp_path / "saved")
    assert "auto_map" not in config_in(tmp_path / "saved")


@each("is_command", [True, False])
def test_overwriting_removes_only_the_old_weights(source, out, is_command):
    write(source, {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": "new"})
    decoder().save_pretrained(out, max_shard_size="30KB")
    names = ("word2vec.model", "vocab.txt", "tokenizer.json", "tokenizer_tests.json", "LICENSE")
    names += ("1_Pooling/notes.txt", "my.model/notes", "model.fp16.safetensors")
    mine = dict.fromkeys(names, "mine")
    write(out, mine | {"../.out.partial-notes/a": "mine"})
    if is_command:
        convert(source, out, "--overwrite")
    else:
        octavo.save(decoder(), out, overwrite=True)
    assert {name: (out / name).read_text() for name in mine} == mine
    assert (out / "../.out.partial-notes/a").exists()
    assert not list(out.glob("model-*"))
    # Without an index, vLLM would read the other safetensors file too.
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {"model.safetensors"}


def test_saving_a_model_that_does_not_generate_keeps_generation_settings(out):
    write(out, {"generation_config.json": "{}"})
    octavo.save(decoder().model, out, overwrite=True)
    assert (out / "generation_config.json").exists()


def test_a_file_that_appears_during_the_exchange_stays(source, out, monkeypatch):
    convert(source, out)
    exchange = staging._exchange
    monkeypatch.setattr(
        staging, "_exchange", lambda *paths: write(out, {"log": "late"}) or exchange(*paths)
    )
    convert(source, out, "--overwrite")
    assert (out / "log").read_text() == "late"


def test_a_folder_is_never_replaced_by_a_file(tmp_path, source, out):
    write(source, {"LICENSE": "theirs"})
    write(out, {"LICENSE/mine.txt": "mine"})
    assert "LICENSE: The checkpoint needs its name" in refusal(tmp_path, source, out, "--overwrite")


def test_another_models_settings_are_neither_removed_nor_mixed_in(tmp_path, source, out):
    write(source, {"tokenizer_config.json": {"eos_token": "a"}})
    convert(source, out)
    write(out, {"chat_template.jinja": "mine", "modules.json": []})
    convert(source, out, "--overwrite")
    write(source, {"tokenizer_config.json": {"eos_token": "b"}})
    edit_config(source, rms_norm_eps=0.1)
    message = refusal(tmp_path, source, out, "--overwrite")
    assert "another model's chat_template.jinja, modules.json" in message


def test_no_checkpoint_is_written_beside_an_adapter(tmp_path, source, out):
    write(out, {"adapter_config.json": {}})
    assert "belongs to an adapter" in refusal(tmp_path, source, out, "--overwrite")


def view_of(folder, view, link=os.symlink):
    view.mkdir(parents=True)
    for path in folder.iterdir():
        link(path, view / path.name)
    return view


def only_the_weights(source, out):
    shutil.copytree(source, out)
    (out / "model.safetensors").unlink()
    (out / "model.safetensors").symlink_to(source / "model.safetensors")
    return out, source


def weights_in_a_subfolder(source, _):
    files = dict.fromkeys(read_tensors(source), "inner/model.safetensors")
    write(source, {"model.safetensors.index.json": {"weight_map": files}, "inner/notes": ""})
    (source / "model.safetensors").rename(source / "inner/model.safetensors")
    return source, source / "inner"


def a_modules_folder(source, _):
    write(source, {"modules.json": [{"path": "2_Dense"}], "2_Dense/model.safetensors": "dense"})
    return source, source / "2_Dense"


PATHS_TO_THE_SOURCE = {
    "a link to the folder": lambda source, out: (source, out.symlink_to(source) or out),
    "links from MODEL": lambda source, out: (view_of(source, out), source),
    "links from OUT": lambda source, out: (source, view_of(source, out)),
    "hard links": lambda source, out: (source, view_of(source, out, os.link)),
    "only the weights": only_the_weights,
    "weights in a subfolder": weights_in_a_subfolder,
    "a module's folder": a_modules_folder,
}


@each("way", list(PATHS_TO_THE_SOURCE))
def test_the_source_is_never_the_target(tmp_path, source, out, way):
    paths = PATHS_TO_THE_SOURCE[way](source, out)
    assert "the original would be lost" in refusal(tmp_path, *paths, "--overwrite")


def test_the_hubs_cache_of_the_source_is_never_the_target(tmp_path, source):
    snapshot = view_of(source, tmp_path / "snapshots/abc123")
    with mock.patch("huggingface_hub.snapshot_download", return_value=snapshot):
        assert "would be lost" in refusal(tmp_path, "someone/a-model", snapshot, "--overwrite")


def test_a_source_inside_the_target_stays(tmp_path, source):
    before = contents(source)
    convert(source, tmp_path, "--overwrite")
    assert contents(source) == before


def test_save_never_replaces_the_float_weights_that_the_model_came_from(source, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(view_of(source, out))
    before = contents(source)
    with pytest.raises(ValueError, match="the original would be lost"):
        octavo.save(model, source, overwrite=True)
    assert contents(source) == before
    octavo.save(model, source / "fp8")
    octavo.save(octavo.load(source / "fp8"), source / "fp8", overwrite=True)


def test_flan_t5_translates_as_before(out):
    name = "google/flan-t5-small"
    try:
        plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from the model hub: {error}")
    convert(name, out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    before, after = (
        tokenizer.decode(model.generate(**prompt, max_new_tokens=12)[0], skip_special_tokens=True)
        for model in (plain, octavo.load(out))
    )
    assert after == before
    assert "Haus" in after
    assert any(each.dtype == torch.float8_e4m3fn for each in read_tensors(out).values())
