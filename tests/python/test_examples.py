"""The examples that take a model from the hub run as programs, on a tiny one. None is left out."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import octavo
from decoders import decoder
from samples import each

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path.name for path in (ROOT / "examples").glob("[a-z]*"))
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_model(folder, family):
    """With a tokenizer of letters."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    decoder(family).save_pretrained(folder)
    letters = {letter: index for index, letter in enumerate("?abcdefghijklmnopqrstuvwxyz ")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In a folder of its own. Gives the example's decimal numbers, but for percentages."""
    monkeypatch.chdir(tmp_path)
    # The package need not be installed.
    folders = [str(Path(octavo.__file__).parents[1]), *sys.path]
    monkeypatch.setenv("PYTHONPATH", ":".join(folders))

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [
            float(number) for number in re.findall(r"\d+\.\d+(?![\d%])", capsys.readouterr().out)
        ]

    return run_example


def test_gpt2_accuracy(run):
    # transformers takes a folder before a repository of the same name.
    write_model("openai-community/gpt2", "gpt2")
    plain, ours, emulated, *_ = run("gpt2_accuracy.py", "--held-out", "2", "--steps", "1")
    assert ours == pytest.approx(emulated, rel=0.005)
    assert ours == pytest.approx(plain, rel=0.05)


def test_checkpoint_accuracy(run):
    write_model("plain", "llama")
    plain, ours, emulated, *_ = run("checkpoint_accuracy.py", "plain", "--sequences", "2")
    assert ours == pytest.approx(emulated, rel=0.005)
    assert ours == pytest.approx(plain, rel=0.05)


def test_lora_on_fp8(run):
    pytest.importorskip("peft")
    write_model("fp8", "llama")
    octavo.save(decoder(), "fp8", overwrite=True)
    before, after = run("lora_on_fp8.py", "fp8", "--steps", "5", "--out", "lora")
    assert after < before
    assert Path("lora/adapter_model.safetensors").is_file()


def test_backward_accuracy(run):
    write_model(SMOL_LM, "llama")
    dx, dw, bf16, backward, backward_loss, ln2, rowwise, *_ = run("backward_accuracy.py")
    assert min(dx, dw) > 25
    assert backward <= 1.2 * bf16 < rowwise
    assert backward_loss == pytest.approx(ln2, abs=0.02)


def test_lora_accuracy(run):
    pytest.importorskip("peft")
    write_model(SMOL_LM, "llama")
    bf16, *ours = run("lora_accuracy.py", "--steps", "2")
    assert ours == pytest.approx([bf16] * 2, rel=0.01)


def test_optimizer_accuracy(run):
    sizes = "--width 64 --layers 1 --steps 40 --batch 2 --context 16 --seeds 1"
    losses = run("optimizer_accuracy.py", "--data", str(ROOT / "LICENSE"), *sizes.split())
    for exact, _, ours in (losses[:3], losses[3:]):
        assert ours == pytest.approx(exact, rel=0.02)


@each("name", EXAMPLES)
def test_a_test_or_ci_runs_each_example(name):
    """By its path, or by importing it."""
    stem = re.escape(Path(name).stem)
    use = re.compile(rf'^import {stem}$|examples/{stem}\b|"{stem}\.py"', re.MULTILINE)
    runners = [*ROOT.glob("tests/python/**/test_*.py"), *ROOT.glob(".ci/*")]
    assert any(use.search(runner.read_text()) for runner in runners if runner.is_file())
