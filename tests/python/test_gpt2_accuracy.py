"""The checks of examples/gpt2_accuracy.py, on a tiny random GPT-2 and on the real one."""

import contextlib
import copy
import importlib

import pytest
import torch

import emulation
import octavo
from checks import assert_product


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def example(transformers):
    return importlib.import_module("gpt2_accuracy")


def test_a_tiny_random_model(transformers, example):
    config = transformers.GPT2Config(vocab_size=64, n_positions=64, n_embd=64, n_layer=2, n_head=2)
    plain = transformers.GPT2LMHeadModel(config).eval()
    converted = octavo.convert(copy.deepcopy(plain), force=True)
    # Counting upwards, which a few steps can teach.
    held_out, training = ((torch.randint(64, (44, 1)) + torch.arange(48)) % 64).split([4, 40])

    before = example.perplexities(plain, converted, held_out)
    assert before.octavo != before.plain
    assert before.gap <= 0.005

    layers = example.decibels_by_layer(plain, held_out)
    assert len(layers) == 8
    assert all(row.lag <= 2 for row in layers.values()), layers

    for model in (plain, converted):
        example.fine_tune(model, training, learning_rate=3e-3)
    after = example.perplexities(plain, converted, held_out)
    assert after.gap <= 0.005
    assert after.octavo < before.octavo / 5
    assert after.octavo == pytest.approx(after.plain, rel=0.05)


def assert_output_is_the_emulations(layer, arguments, output):
    operands = emulation.output_operands(arguments[0], layer.weight.T, "rowwise")
    assert_product(output, *operands, layer.bias)


def test_the_model_from_the_hub(transformers, example):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL).eval()
        text = example.shuffled_sequences(example.python_reference())[:1, :128]
    except OSError as error:
        pytest.skip(f"needs {example.MODEL} from the model hub: {error}")
    original = example.perplexity(model, text)
    layers = example.decibels_by_layer(model, text)
    assert len(layers) == 48
    assert all(row.lag <= 2 for row in layers.values()), layers

    # One sum that rounds the other way changes the rounding in all later layers. So little text
    # doesn't average that out to 0.5% of perplexity, so each layer is checked on its own input.
    octavo.convert(model, force=True)
    with contextlib.ExitStack() as hooks:
        for layer in example.layers_of(model).values():
            hooks.enter_context(layer.register_forward_hook(assert_output_is_the_emulations))
        converted = example.perplexity(model, text)
    assert converted != original
    assert converted == pytest.approx(original, rel=0.1)

    example.fine_tune(model, text)
    assert example.perplexity(model, text) < 0.8 * converted
