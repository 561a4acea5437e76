"""nn.GatedMLP is its three layers, fused for as long as nothing could tell."""

import copy

import pytest
import torch
from torch.nn import functional

import octavo
from decoders import assert_as_accurate, recorded_fusions
from passes import assert_same_results, run_model
from samples import RECIPES, each

ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


class OneByOne(torch.nn.ModuleDict):
    def __init__(self, mlp):
        super().__init__(copy.deepcopy(mlp).named_children())
        self.activate = ACTIVATIONS[mlp.activation]

    def forward(self, x):
        return self.down_proj(self.activate(self.gate_proj(x)) * self.up_proj(x))


@each("recipe", RECIPES)
@each(("activation", "hidden", "bias"), [("silu", 96, False), ("gelu", 77, True)])
def test_it_is_as_accurate_as_its_layers_one_by_one(device, recipe, activation, hidden, bias):
    mlp = octavo.nn.GatedMLP(40, hidden, bias, device, activation=activation, recipe=recipe)
    x = torch.randn(3, 11, 40, device=device, requires_grad=True)
    with recorded_fusions() as calls:
        fused = run_model(mlp, x)
    assert calls == ["mlp"]
    exact = run_model(octavo.revert(OneByOne(mlp)), x)
    assert_as_accurate(fused, run_model(OneByOne(mlp), x), exact)


CHANGES = {
    "hooked": lambda mlp: mlp.up_proj.register_forward_hook(lambda _, __, y: -y),
    "wrapped": lambda mlp: setattr(mlp, "gate_proj", torch.nn.Sequential(mlp.gate_proj)),
    "one reverted": lambda mlp: octavo.revert(mlp.down_proj),
    "all reverted": octavo.revert,
    "another recipe": lambda mlp: octavo.convert(mlp.up_proj, "tensorwise"),
}


@each("activation", ACTIVATIONS)
@each("change", CHANGES)
def test_it_calls_children_that_have_changed(change, activation):
    mlp = octavo.nn.GatedMLP(40, 96, activation=activation)
    CHANGES[change](mlp)
    x = torch.randn(5, 40, requires_grad=True)
    with recorded_fusions() as calls:
        assert_same_results(run_model(mlp, x), run_model(OneByOne(mlp), x))
    assert calls == []


def test_it_compiles_to_the_bits_of_eager_mode(device):
    mlp = octavo.nn.GatedMLP(40, 96, True, device, torch.bfloat16)
    x = torch.randn(5, 40, device=device, dtype=torch.bfloat16, requires_grad=True)
    expected = run_model(mlp, x)
    mlp.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(run_model(mlp, x), expected)


@each("argument", ["activation", "recipe"])
def test_an_unknown_name_is_refused(argument):
    with pytest.raises(ValueError, match=rf"octavo\.nn\.GatedMLP: {argument} is 'tanh', but must"):
        octavo.nn.GatedMLP(8, 8, **{argument: "tanh"})
