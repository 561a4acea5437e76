"""The examples on FP8 checkpoints, on a tiny random model."""

import importlib

import pytest
import torch

import octavo
from checkpoints import WIDE
from checks import assert_same_bits
from decoders import decoder
from samples import each

pytest.importorskip("transformers")
# Counting upwards, which a few steps can teach.
TEXT = (torch.arange(48)[:, None] * 7 + torch.arange(32)) % 50


@each("granularity, format", [("row", "compressed-tensors"), ("block", "fp8")])
def test_a_loaded_model_has_its_emulations_perplexity(tmp_path, granularity, format):
    example, plain = importlib.import_module("checkpoint_accuracy"), decoder(**WIDE)
    plain.save_pretrained(tmp_path / "plain")
    octavo.save(plain, tmp_path / "fp8", format=format)
    result = example.compare(tmp_path / "plain", tmp_path / "fp8", granularity, TEXT)
    assert result.octavo != result.plain
    assert result.gap <= 1e-4


def test_adapters_train_on_a_checkpoint_and_come_back(tmp_path):
    peft = pytest.importorskip("peft")
    example = importlib.import_module("lora_on_fp8")
    octavo.save(decoder(), tmp_path / "fp8")
    model = example.with_adapters(octavo.load(tmp_path / "fp8"))
    before = example.perplexity(model, TEXT[:8])
    example.train(model, TEXT[8:], learning_rate=2e-2)
    assert example.perplexity(model, TEXT[:8]) < before / 2

    model.save_pretrained(tmp_path / "lora")
    again = peft.PeftModel.from_pretrained(octavo.load(tmp_path / "fp8"), tmp_path / "lora")
    assert_same_bits(again(TEXT[:2]).logits, model(TEXT[:2]).logits)
    with pytest.raises(TypeError, match="has adapters"):
        octavo.save(model, tmp_path / "both")
