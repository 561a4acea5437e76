"""A sample of `make sweep`, which takes every model type through a checkpoint and back."""

import random

import pytest
import torch

from checkpoints import WEIGHT, edit_tensors
from samples import each

pytest.importorskip("compressed_tensors")
sweep = pytest.importorskip("sweep_checkpoints")

pytestmark = pytest.mark.filterwarnings("ignore")

# One of each kind of input and of storage, and a seeded draw from the rest.
KINDS = ["gpt2", "gpt_oss", "llama4_text", "mixtral", "t5", "vit", "whisper", "llava"]
DRAWN = random.Random(0).sample(sorted(set(sweep.model_types()) - set(KINDS)), 5)


@each("model_type", KINDS + DRAWN)
def test_a_model_comes_back_right_or_is_refused(tmp_path, model_type):
    result = sweep.check(model_type, tmp_path)
    assert not [outcome for outcome in result.values() if outcome.startswith("wrong")]
    if model_type in KINDS:
        assert result["float"] == "built and run"
        assert all(result[format].startswith("right") for format in sweep.FORMATS), result


@each("format", sweep.FORMATS)
def test_the_sweep_notices_a_misplaced_scale(tmp_path, monkeypatch, format):
    save = sweep.octavo.save

    def misplace(tensors):
        for name in [name for name in tensors if name.startswith(f"{WEIGHT}_scale")]:
            tensors[name] = torch.flip(tensors[name], [0])

    def faulty_save(model, folder, **options):
        save(model, folder, **options)
        edit_tensors(folder, misplace)

    monkeypatch.setattr(sweep.octavo, "save", faulty_save)
    assert "up_proj.weight has other values" in sweep.check("llama", tmp_path)[format]
