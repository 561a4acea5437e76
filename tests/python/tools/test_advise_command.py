"""`octavo advise`, on local files and a stand-in for the hub."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import octavo
from octavo._models.checkpoint import config, isolation
from octavo._tools.cli import app
from samples import each

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """No test reaches the real one."""
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=OSError("404")) as download:
        yield download


def advise(*arguments):
    return CliRunner().invoke(app, ["advise", *map(str, arguments)], catch_exceptions=False)


def answer(*arguments):
    result = advise(*arguments, "--json")
    assert (result.exit_code, result.stderr) == (0, "")
    return json.loads(result.stdout)


def refusal(*arguments):
    result = advise(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("octavo advise: ")
    return line


def written(content):
    path = Path("config.json")
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def test_a_shape_gets_the_advice_for_such_a_layer():
    layer = torch.nn.Linear(4096, 14336, False, "meta", torch.bfloat16)
    expected = octavo.advise(layer, "blockwise", tokens=16384)
    arguments = "--shape", 16384, 4096, 14336, "--recipe", "blockwise"
    assert advise(*arguments).stdout == f"{expected}\n"
    document = answer(*arguments)
    assert document["layers"] == [vars(expected[0])]
    assert document["cards"] == list(expected.cards)
    assert document["speedup"] == pytest.approx(expected[0].speedup)


def test_a_file_its_folder_and_a_hub_name_get_one_answer(hub):
    document = answer(written(LLAMA), "--tokens", 4096)
    widths = [(row["in_features"], row["out_features"]) for row in document["layers"]]
    attention = [(4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096)]
    mlp = [(4096, 14336), (4096, 14336), (14336, 4096)]
    assert (document["tokens"], widths) == (4096, [*(attention + mlp) * 2, (4096, 32000)])
    assert answer(".", "--tokens", 4096) == document
    hub.assert_not_called()
    hub.side_effect = lambda *_: "config.json"
    assert answer("some/model", "--tokens", 4096) == document
    hub.assert_called_once_with("some/model", "config.json")


def test_the_options_say_how_the_model_is_trained():
    pytest.importorskip("peft")

    def peak(*options):
        return answer(written(LLAMA), *options)["steps"]["torch"]["peak"]

    weights = 2 * (2 * 32000 * 4096 + 2 * 4096 * (2 * 5120 + 3 * 14336) + 5 * 4096)
    plain, adapted = peak(), peak("--lora", 8)
    assert (plain["weights"], plain["optimizer_state"]) == (weights, 2 * weights)
    assert plain["total"] == sum(plain.values()) / 2
    assert peak("--dtype", "float32")["weights"] == 2 * weights
    assert adapted["optimizer_state"] == 2 * (adapted["weights"] - weights) > 0
    assert peak("--lora", 8, "--frozen")["weights"] < 0.75 * weights
    assert peak("--checkpointing")["total"] < plain["total"]
    short, long = (answer(written(LLAMA), "--length", n) for n in (512, 10**6))
    assert (short["length"], long["length"]) == (512, 8192)
    assert short["steps"]["torch"]["speedup"] > long["steps"]["torch"]["speedup"] > 1


@each("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_config_is_read_however_it_was_saved(encoding):
    expected = answer(written(LLAMA))
    text = json.dumps(LLAMA, indent=2).replace("\n", "\r\n")
    assert answer(written(text.encode(encoding))) == expected


@each(("kind", "name"), [("gpt2", "c_attn"), ("bert", "query"), ("qwen3", "q_proj")])
def test_other_models_are_built_without_an_architecture_named(kind, name):
    document = answer(written({"model_type": kind, "num_hidden_layers": 1}))
    assert document["layers"][0]["name"].endswith(name)


def test_no_code_that_a_config_names_is_run():
    expected = answer(written(LLAMA))
    Path("own.py").write_text("open('ran', 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert answer(written(LLAMA | own | {"attn_implementation": "some/kernel"})) == expected
    assert "own code is never run" in refusal(written(own | {"model_type": "own"}))
    assert not Path("ran").exists()


BAD_CONFIGS = {
    "empty": (b"", "not valid JSON"),
    "cut short": (b'{"model_type": "lla', "not valid JSON"),
    "binary": (bytes(range(128, 256)), "not valid JSON"),
    "deep": (b"[" * 100_000, "nested more than 64 deep"),
    "huge": (b" " * (config.MAX_BYTES + 1), "larger than 4 MiB"),
    "a list": ([LLAMA], 'no "model_type"'),
    "no type": ({"hidden_size": 8}, 'no "model_type"'),
    "control characters": ({"model_type": "a\n\x1b[2J"}, r"no model type 'a\n\x1b[2J'"),
    "a million layers": (LLAMA | {"num_hidden_layers": 10**6}, "must be at most 1024"),
    "nested layers": ({"model_type": "llava", "text_config": {"n_layer": 10**6}}, "at most 1024"),
    "negative layers": (LLAMA | {"num_hidden_layers": -1}, "must be at least 1"),
    "labels": (LLAMA | {"num_labels": 10**9}, "num_labels is 1000000000"),
    "wide": (LLAMA | {"hidden_size": 2**40}, "must be at most 16777216"),
    "vocabulary": (LLAMA | {"vocab_size": 2**40}, "must be at most 16777216"),
    "no width": (LLAMA | {"intermediate_size": 0}, "gate_proj a width of 0"),
    "a word for a width": (LLAMA | {"hidden_size": "wide"}, "hidden_size"),
    "an unknown activation": (LLAMA | {"hidden_act": "best"}, "can't build it ('best' is unknown)"),
}


@each("name", BAD_CONFIGS)
def test_a_bad_config_gets_one_line(name):
    content, message = BAD_CONFIGS[name]
    assert message in refusal(written(content))


def test_building_stops_at_too_many_tensors(monkeypatch):
    monkeypatch.setattr(isolation, "MAX_TENSORS", 20)
    assert "more than 20 tensors" in refusal(written(LLAMA))


def test_the_names_of_labels_are_not_sizes():
    names = ["hidden_size", "attn_implementation", *map(str, range(1100)), "record_player", "layer"]
    labels = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
    classifier = LLAMA | labels | {"architectures": ["LlamaForSequenceClassification"]}
    assert answer(written(classifier))["layers"][-1]["out_features"] == len(names)


@each(
    ("arguments", "message"),
    [
        ([], "give either"),
        ([""], "give either"),
        (["config.json", "--shape", 1, 1, 1], "give either"),
        (["--shape", 8, 8, 8, "--tokens", 8], "leave out --tokens"),
        (["--shape", 0, 8, 8], "TOKENS is 0"),
        (["--shape", 8, 8, 10**30], "OUT is 1000"),
        (["config.json", "--tokens", -1], "--tokens is -1"),
        (["config.json", "--recipe", "best"], "--recipe is 'best'"),
        (["config.json", "--length", 0], "--length is 0"),
        (["config.json", "--dtype", "int8"], "--dtype is 'int8'"),
        (["config.json", "--lora", 0], "--lora is 0"),
        (["config.json", "--frozen"], "add --lora"),
        (["--shape", 8, 8, 8, "--checkpointing"], "need a model"),
        (["config.json"], "no such file"),
        (["./missing"], "no such file"),
        (["x" * 5000], "can't be read"),
        (["."], "has no config.json"),
        ([os.devnull], "device or a pipe"),
    ],
)
def test_a_bad_argument_gets_one_line_and_is_not_sent_to_the_hub(hub, arguments, message):
    assert message in refusal(*arguments)
    hub.assert_not_called()


def test_a_hub_that_refuses_or_is_unreachable_gets_one_line(hub):
    from huggingface_hub.errors import LocalEntryNotFoundError

    assert "the hub gave no config.json for it (404)" in refusal("some/model")
    hub.side_effect = LocalEntryNotFoundError("no route")
    assert "the hub can't be reached" in refusal("some/model")


def test_without_transformers_only_a_shape_can_be_asked_about(uninstall):
    uninstall("transformers")
    assert "needs transformers" in refusal(written(LLAMA))
    assert len(answer("--shape", 8, 8, 8)["layers"]) == 1
