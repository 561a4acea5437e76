"""Output heads keep float weights, whatever their names, and layers that resemble one don't."""

import copy
import pickle

import pytest
import torch
from torch.nn import GELU, Conv2d, Embedding, LayerNorm, Linear, ModuleDict, ModuleList, Sequential

import octavo
from samples import each

WIDTH, HIDDEN, VOCABULARY = 16, 48, 100


def parts(**modules):
    return ModuleDict(list(modules.items()))


def block():
    """Its attention has an `output`, and its last layer is as wide as the hidden activation."""
    attention = parts(qkv=Linear(WIDTH, 3 * WIDTH), output=Linear(WIDTH, WIDTH))
    mlp = parts(w1=Linear(WIDTH, HIDDEN), w2=Linear(HIDDEN, WIDTH), w3=Linear(WIDTH, HIDDEN))
    return parts(attention=attention, mlp=mlp, modulation=Linear(WIDTH, 6 * WIDTH))


def blocks():
    return ModuleList([block(), block()])


def language_model(vocabulary=VOCABULARY, **top):
    return parts(tokens=Embedding(vocabulary, WIDTH), layers=blocks(), norm=LayerNorm(WIDTH), **top)


def mlp(out_features=10):
    return Sequential(Linear(WIDTH, HIDDEN), GELU(), Linear(HIDDEN, out_features))


def tied():
    model = parts(unembed=Linear(WIDTH, WIDTH), table=Embedding(WIDTH, WIDTH))
    model.unembed.weight = model.table.weight
    return model


MODELS = {
    "named output": (lambda: language_model(output=Linear(WIDTH, VOCABULARY)), ["output"]),
    "padded vocabulary": (lambda: language_model(last=Linear(WIDTH, 128)), ["last"]),
    "square": (lambda: language_model(WIDTH, last=Linear(WIDTH, WIDTH)), ["last"]),
    "as wide as the MLP": (lambda: language_model(HIDDEN, last=Linear(WIDTH, HIDDEN)), ["last"]),
    "tied": (tied, ["unembed"]),
    "registered first": (
        lambda: parts(last=Linear(WIDTH, VOCABULARY), body=language_model()),
        ["last"],
    ),
    "two heads": (lambda: language_model(policy=mlp(), v=Linear(WIDTH, 1)), ["policy.2", "v"]),
    "in an ensemble": (lambda: ModuleList([language_model(v=Linear(WIDTH, 1))]), ["0.v"]),
    "after convolutions": (lambda: Sequential(Conv2d(3, WIDTH, 3), Linear(WIDTH, 3)), ["1"]),
    "as wide as the input": (
        lambda: parts(stem=Linear(7, WIDTH), layers=blocks(), last=Linear(WIDTH, 7)),
        ["last"],
    ),
    "named classifier": (lambda: parts(body=mlp(WIDTH), classifier=mlp()), ["classifier.2"]),
    "a bare layer": (lambda: Linear(WIDTH, 1), []),
    "a plain MLP": (mlp, []),
    "MLPs in a row": (lambda: Sequential(mlp(WIDTH), mlp()), []),
    "a bare block": (block, []),
    "a backbone": (language_model, []),
    "a vocabulary as wide as the MLP": (lambda: language_model(HIDDEN), []),
    "shaped like positions": (
        lambda: parts(positions=Embedding(HIDDEN, WIDTH), up=Linear(WIDTH, HIDDEN)),
        [],
    ),
    "a projector": (
        lambda: parts(
            vision=Sequential(Conv2d(3, 24, 3), Linear(24, WIDTH)), text=language_model()
        ),
        [],
    ),
}


def left_in_float(model):
    """By `freeze`, which has to agree with `advise` and `convert`."""
    advised = [row.name for row in octavo.advise(model) if "head" in row.reason]
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}
    octavo.convert(model, force=True)
    assert advised == [name for name, layer in layers.items() if not hasattr(layer, "recipe")]
    octavo.freeze(model)
    assert advised == [name for name, layer in layers.items() if layer.weight.itemsize > 1]
    return advised


@pytest.mark.filterwarnings("ignore:octavo")
@each("name", MODELS)
def test_heads_are_found_by_their_place_and_shape(name):
    make, heads = MODELS[name]
    assert left_in_float(make()) == heads


@each(
    ("family", "task", "heads"),
    [
        ("llama", "SequenceClassification", ["score"]),
        ("llama", "QuestionAnswering", ["qa_outputs"]),
        ("bert", "TokenClassification", ["classifier"]),
        ("roberta", "SequenceClassification", ["classifier.dense", "classifier.out_proj"]),
        ("bert", "NextSentencePrediction", ["cls.seq_relationship"]),
    ],
)
def test_all_that_stands_on_a_transformers_backbone_is_a_head(family, task, heads):
    transformers = pytest.importorskip("transformers")
    # Every size is the same, so that no shape tells a head from another layer.
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=1,
        num_attention_heads=2,
        **dict.fromkeys((*sizes, "num_labels"), 32),
    )
    assert left_in_float(getattr(transformers, f"AutoModelFor{task}").from_config(config)) == heads


@each("granularity", ["tensor", "row", (128, 128)])
def test_a_state_dict_with_its_head_in_fp8_still_loads(granularity):
    plain = language_model(300, output=Linear(WIDTH, 300))
    expected = octavo.quantize(plain.output.weight, granularity).dequantize()
    model, stored = (octavo.freeze(copy.deepcopy(plain), granularity) for _ in range(2))
    octavo.freeze(stored.output, granularity)
    model = copy.deepcopy(model)
    model.load_state_dict(stored.state_dict())
    assert torch.equal(model.output.weight, expected)
    assert b"octavo" not in pickle.dumps(octavo.unfreeze(model))
