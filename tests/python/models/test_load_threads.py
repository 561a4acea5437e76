"""`load` changes nothing that another thread sees."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import octavo
from checkpoints import write_checkpoint
from decoders import decoder
from fresh_process import output_of
from frozen import assert_same_state

transformers = pytest.importorskip("transformers")


def global_state():
    from huggingface_hub import constants

    return {
        "dtype of a new layer": torch.nn.LayerNorm(1).weight.dtype,
        "device": torch.empty(0).device,
        "logging": logging.root.manager.disable,
        "warnings": list(warnings.filters),
        "offline": bool(constants.HF_HUB_OFFLINE),
        "initializer": torch.nn.init.normal_,
    }


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(decoder(num_hidden_layers=4).bfloat16(), tmp_path)
    octavo.load(tmp_path)
    return tmp_path


def test_two_loads_at_once(folder):
    expected, before = octavo.load(folder), global_state()
    with ThreadPoolExecutor(2) as pool:
        for model in pool.map(octavo.load, [folder] * 8):
            assert_same_state(model, expected)
    assert global_state() == before


def test_two_loads_that_are_the_first_to_import_transformers(folder):
    program = f"""
        import octavo
        from concurrent.futures import ThreadPoolExecutor
        for model in ThreadPoolExecutor(2).map(octavo.load, [{str(folder)!r}] * 2):
            print(type(model).__name__)
    """
    assert output_of(program) == ["LlamaForCausalLM"] * 2


@pytest.mark.parametrize("stage", ["post_init", "_init_weights"])
def test_another_thread_sees_no_change_while_a_model_is_built(folder, monkeypatch, stage):
    before, method = global_state(), getattr(transformers.LlamaModel, stage)
    seen, drawn = [], []

    def look():
        seen.append(global_state())
        drawn.append(torch.rand(1))

    def watched(*arguments):
        pool.submit(look).result()
        torch.randn(3, device="cpu")
        return method(*arguments)

    monkeypatch.setattr(transformers.LlamaModel, stage, watched)
    torch.manual_seed(1)
    with ThreadPoolExecutor(1) as pool:
        octavo.load(folder)
    assert seen == [before] * len(seen) != []
    drawn.append(torch.rand(1))
    torch.manual_seed(1)
    assert drawn == [torch.rand(1) for _ in drawn]


def test_what_a_config_names_is_not_fetched(folder, monkeypatch):
    method, seen = transformers.LlamaModel.post_init, []
    monkeypatch.setattr(
        transformers.LlamaModel,
        "post_init",
        lambda model: (seen.append(global_state()["offline"]), method(model)),
    )
    octavo.load(folder)
    assert seen == [True]
