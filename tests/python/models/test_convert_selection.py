"""Which layers convert takes, and what it says when it takes none."""

import numpy as np
import pytest
import torch
from torch.nn import ModuleDict, ModuleList

import octavo
from samples import RECIPES, each, mlp

pytestmark = pytest.mark.filterwarnings("error:octavo")


def layer(in_features=8, out_features=8, **options):
    return torch.nn.Linear(in_features, out_features, device="meta", **options)


def converted(model, *arguments, **options):
    modules = octavo.convert(model, *arguments, **options).named_modules()
    return [name for name, module in modules if isinstance(module, octavo.nn.Linear)]


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class WithHead(ModuleDict):
    def get_output_embeddings(self):
        return self["decoder"]


def patched():
    module = layer()
    module.forward = lambda x: x
    return module


def with_recipe():
    module = layer()
    module.recipe = "mine"
    return module


def head_under_two_names():
    head = layer()
    return ModuleDict({"projection": head, "lm_head": head})


LEFT_ALONE = {
    "lm_head": (lambda: ModuleDict({"lm_head": layer()}), "output head"),
    "inside lm_head": (lambda: ModuleDict({"lm_head": ModuleList([layer()])}), "output head"),
    "declared head": (lambda: WithHead({"decoder": layer()}), "output head"),
    "head under two names": (head_under_two_names, "output head"),
    "router": (lambda: ModuleDict({"router": layer()}), "expert router"),
    "gate": (lambda: ModuleDict({"gate": layer(), "experts": ModuleList()}), "expert router"),
    "lora_A": (lambda: ModuleDict({"lora_A": ModuleDict({"default": layer()})}), "LoRA"),
    "lora_B": (lambda: ModuleDict({"lora_B": layer()}), "LoRA"),
    "own forward": (lambda: Doubled(8, 8), "forward of its own"),
    "patched forward": (patched, "forward of its own"),
    "own recipe": (with_recipe, "recipe attribute of its own"),
    "attention": (lambda: torch.nn.MultiheadAttention(8, 2), "MultiheadAttention"),
    "lazy": (lambda: torch.nn.LazyLinear(8), "lazy"),
    "float64": (lambda: layer(dtype=torch.float64), "not in float32"),
}


@each("name", LEFT_ALONE)
def test_force_leaves_these_alone_and_the_warning_says_why(name):
    make, reason = LEFT_ALONE[name]
    assert converted(ModuleDict({"body": layer(), "part": make()}), force=True) == ["body"]
    with pytest.warns(UserWarning, match=f"Of its linear layers: 1 .*{reason}"):
        assert converted(make(), force=True, filter=lambda *_: True) == []


def test_a_layer_keeps_its_own_recipe_attribute():
    model = octavo.convert(ModuleList([layer(), with_recipe()]), force=True)
    assert model[1].recipe == "mine"
    assert octavo.revert(model)[1].recipe == "mine"


def test_layers_that_only_stand_near_those_are_taken():
    expert = ModuleDict({"gate_proj": layer(), "gate": layer()})
    model = ModuleDict(
        {
            "moe": ModuleDict({"gate": layer(), "experts": ModuleList([expert])}),
            "adapted": ModuleDict({"base_layer": layer(), "lora_A": layer()}),
        }
    )
    taken = ["moe.experts.0.gate_proj", "moe.experts.0.gate", "adapted.base_layer"]
    assert converted(model, force=True) == taken


def test_the_filter_gets_each_layer_with_its_full_name():
    model, seen = ModuleDict({"block": mlp()}), []

    def only_the_last(module, name):
        seen.append((module, name))
        return name == "block.2"

    assert converted(model, filter=only_the_last, force=True) == ["block.2"]
    assert seen == [(model.block[0], "block.0"), (model.block[2], "block.2")]


def test_a_filter_that_raises_leaves_the_model_as_it_was():
    model = mlp()
    with pytest.raises(KeyError):
        octavo.convert(model, filter=lambda _, name: {"0": True}[name], force=True)
    assert type(model[0]) is torch.nn.Linear


@each("recipe", RECIPES)
def test_the_cost_model_takes_large_layers_only(recipe):
    sizes = {"up": (4096, 14336), "down": (14336, 4096), "small": (256, 256), "thin": (8192, 16)}
    model = ModuleDict({name: layer(*size) for name, size in sizes.items()})
    assert converted(model, recipe) == ["up", "down"]


@each("tokens", [1, 64])
def test_with_few_tokens_no_layer_gains(tokens):
    with pytest.warns(UserWarning, match=f"too small to gain at tokens={tokens}, unless force"):
        assert converted(layer(4096, 14336), tokens=tokens) == []
    assert converted(layer(4096, 14336), tokens=tokens, force=True) == [""]


def test_tokens_may_be_a_numpy_integer():
    assert converted(layer(4096, 14336), tokens=np.int64(8192)) == [""]
    with pytest.warns(UserWarning, match="too small to gain at tokens=64,"):
        assert converted(layer(4096, 14336), tokens=np.int64(64)) == []


def test_the_choice_does_not_depend_on_where_the_model_lives(device):
    def model():
        return ModuleList([layer(width, width) for width in (128, 512, 1024, 2048, 4096)])

    on_meta = converted(model(), tokens=16384)
    assert 0 < len(on_meta) < 5
    assert converted(model().to_empty(device=device), tokens=16384) == on_meta


def test_one_warning_gives_every_reason_and_points_at_the_caller():
    model = ModuleDict({"a": layer(), "b": layer(), "c": layer(), "lm_head": layer()})
    with pytest.warns(UserWarning, match="octavo") as caught:
        octavo.convert(model, filter=lambda _, name: name != "c")
    (warning,) = caught
    assert warning.filename == __file__
    assert str(warning.message) == (
        "octavo.convert left the model as it is. Of its linear layers: 2 too small to gain at "
        "tokens=8192, unless force=True; 1 turned down by the filter; 1 in an output head."
    )


def test_a_model_without_linear_layers_gets_the_warning_too():
    with pytest.warns(UserWarning, match="It has no linear layers"):
        octavo.convert(torch.nn.ReLU())
