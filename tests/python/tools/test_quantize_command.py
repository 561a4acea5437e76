"""`octavo quantize`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import octavo
from checkpoints import WEIGHT, contents, edit_tensors
from decoders import decoder
from frozen import BLOCK, assert_same_state, frozen, frozen_names
from mixtures import mixture
from octavo._tools.cli import app
from samples import each

WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
MODELS = {"llama": lambda: decoder(**WIDE), "mixtral": lambda: mixture(**WIDE)}
OPTIONS = {"": "row", "--granularity=tensor": "tensor", "--format=fp8": BLOCK}


def run(*arguments, device="cpu"):
    return CliRunner().invoke(
        app, ["quantize", *filter(None, map(str, arguments)), "--device", device]
    )


@pytest.fixture
def source(tmp_path):
    decoder().save_pretrained(tmp_path / "in")
    return tmp_path / "in"


@each("option", list(OPTIONS))
@each("name", list(MODELS))
def test_the_result_is_the_frozen_model(device, tmp_path, name, option):
    plain = MODELS[name]().bfloat16()
    plain.save_pretrained(tmp_path / "in", max_shard_size="300KB")
    result = run(tmp_path / "in", tmp_path / "out", option, device=device)
    assert result.exit_code == 0, result.output
    assert "100%" in result.stderr
    counts = [len(list((tmp_path / each).glob("*.safetensors"))) for each in ("in", "out")]
    assert counts[0] == counts[1] > 1
    loaded, expected = octavo.load(tmp_path / "out"), frozen(plain, OPTIONS[option])
    # One scale of an expert is written once for each of its rows.
    if (name, OPTIONS[option]) == ("mixtral", "tensor"):
        loaded, expected = map(octavo.unfreeze, (loaded, expected))
    assert_same_state(loaded, expected)


def test_the_tokenizer_comes_along_and_code_does_not(source, tmp_path):
    for name in ("tokenizer.json", "merges.txt", "chat_template.jinja", "modeling.py", "old.bin"):
        (source / name).write_text(name)
    assert run(source, tmp_path / "out").exit_code == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "merges.txt", "chat_template.jinja"),
    }
    before, after = (
        json.loads((tmp_path / each / "config.json").read_text()) for each in ("in", "out")
    )
    assert after.pop("quantization_config")["ignore"] == ["lm_head"]
    assert after == before


def test_skipping_and_overwriting(source, tmp_path):
    out = tmp_path / "out"
    assert run(source, out).exit_code == 0
    before = contents(out)
    assert "--overwrite" in run(source, out, "--skip", "*.mlp.*").stderr
    assert contents(out) == before
    assert run(source, out, "--skip", "*.mlp.*", "--overwrite").exit_code == 0
    assert [name[-6:] for name in frozen_names(octavo.load(out))] == [
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
    ]


@each(
    "options, message",
    [
        ("--format=gguf", "--format is 'gguf'"),
        ("--granularity=column", "--granularity is 'column'"),
        ("--format=fp8 --granularity=row", "holds only blocks"),
        ("--skip=[red]vision", "'[red]vision' matches no layer"),
    ],
)
def test_bad_options(source, tmp_path, options, message):
    result = run(source, tmp_path / "out", *options.split())
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_bad_sources(source, tmp_path):
    assert "the original would be lost" in run(source, source, "--overwrite").stderr
    assert "does not exist" in run(tmp_path / "nothing", tmp_path / "out").stderr
    octavo.save(decoder(), tmp_path / "done")
    assert "quantized already" in run(tmp_path / "done", tmp_path / "out").stderr
    edit_tensors(source, lambda tensors: tensors[WEIGHT][0].fill_(torch.inf))
    assert (
        f"model.safetensors: {WEIGHT} has a NaN or an infinity"
        in run(source, tmp_path / "out").stderr
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["done", "in"]


_MEASURE = """
import re, sys
from octavo._tools.cli import app

def peak_after(source, out):
    app(["quantize", source, out, "--device", "cpu"], standalone_mode=False)
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

imports = peak_after(*sys.argv[1:3])
print(peak_after(*sys.argv[3:5]) - imports)
"""


def test_it_needs_no_more_memory_than_twice_the_largest_shard(source, tmp_path):
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this system doesn't report a process's peak memory")
    with torch.device("meta"):
        model = decoder(
            device="meta", hidden_size=1024, intermediate_size=4096, num_hidden_layers=8
        )
    model.bfloat16().to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(1)
    model.save_pretrained(tmp_path / "large", max_shard_size="60MB")
    sizes = [path.stat().st_size for path in (tmp_path / "large").glob("*.safetensors")]
    paths = source, tmp_path / "a", tmp_path / "large", tmp_path / "b"
    run = subprocess.run(
        [sys.executable, "-c", _MEASURE, *paths], capture_output=True, text=True, check=True
    )
    assert len(sizes) > 3
    assert max(sizes) / 2 < int(run.stdout) <= 2 * max(sizes)
