"""`unfreeze` gives a plain model with the frozen weights' values."""

import copy

import pytest
import torch
from torch.nn import Linear, Sequential

import octavo
from checks import assert_same_bits, pattern
from decoders import decoder, step
from frozen import GRANULARITIES, assert_near, dequantized_twin, frozen, frozen_names
from mixtures import mixture
from samples import each

MODELS = {
    "qwen2": lambda device: decoder("qwen2", device),
    "gpt2": lambda device: decoder("gpt2", device, n_inner=96).eval(),
    "mixtral": lambda device: mixture("mixtral", device),
    "gpt_oss": lambda device: mixture("gpt_oss", device),
}


@each("granularity", GRANULARITIES)
@each("name", list(MODELS))
def test_it_is_the_plain_model_with_rounded_weights(device, name, granularity):
    plain = MODELS[name](device)
    model, twin = octavo.unfreeze(frozen(plain, granularity)), dequantized_twin(plain, granularity)
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    assert list(model.state_dict()) == list(plain.state_dict())
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert ours.is_contiguous()
        assert_same_bits(ours, theirs)
    actual, exact = step(model), step(twin)
    assert actual.keys() == exact.keys()
    assert_near(actual["logits"], exact["logits"], 100)


def test_ties_are_kept():
    model = Sequential(Linear(16, 16), Linear(16, 16), Linear(16, 16))
    model[2].weight = model[0].weight
    octavo.unfreeze(octavo.freeze(model))
    assert model[2].weight is model[0].weight is not model[1].weight


@each("dtype", [None, torch.float32])
def test_the_dtype_is_the_models_own_unless_given(dtype):
    model = octavo.unfreeze(frozen(decoder("qwen2").bfloat16()), dtype)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype or torch.bfloat16}


def test_a_published_model_can_be_trained_and_saved_in_float(tmp_path):
    plain = decoder()
    octavo.save(plain, tmp_path / "fp8")
    model = octavo.convert(octavo.unfreeze(octavo.load(tmp_path / "fp8")), force=True)
    assert step(model).keys() == step(plain).keys()
    octavo.revert(model).save_pretrained(tmp_path / "float")
    again = type(plain).from_pretrained(tmp_path / "float")
    assert_same_bits(step(again)["logits"], step(model)["logits"])


def test_pytorchs_encoder_gets_its_fast_path_back():
    plain = torch.nn.TransformerEncoderLayer(16, 2, 32)
    assert vars(octavo.unfreeze(frozen(plain))).keys() == vars(plain).keys()
    assert vars(octavo.unfreeze(frozen(plain.linear1))).keys() == vars(plain.linear1).keys()


def test_errors_leave_the_model_as_it_was():
    model = frozen(Sequential(Linear(16, 16), Linear(16, 16)))
    with pytest.raises(TypeError, match=pattern("unfreeze: dtype is torch.int8, but must be")):
        octavo.unfreeze(model, torch.int8)
    model[1].forward = copy.copy(model[1].forward)
    with pytest.raises(ValueError, match=pattern("unfreeze: 1 has its class or forward wrapped")):
        octavo.unfreeze(model)
    assert frozen_names(model) == ["0", "1"]
