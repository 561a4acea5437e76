"""convert and revert change how a layer computes, and nothing else about it."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import parametrizations, parametrize, prune

import octavo
from checks import assert_same_bits
from passes import OperatorLog, assert_same_results, run_model
from samples import RECIPES, each, mlp


class Labelled(torch.nn.Linear):
    """A subclass that keeps the forward of its base."""

    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.label = "kept"


def plain():
    return torch.nn.Linear(24, 17)


def subclassed():
    return Labelled(24, 17)


def parametrized():
    return parametrizations.weight_norm(plain())


def pruned():
    return prune.l1_unstructured(plain(), "weight", amount=0.5)


def pickled(layer):
    return pickle.loads(pickle.dumps(layer))


def assert_runs_in_fp8(layer, recipe):
    x = torch.randn(5, 24)
    assert_same_bits(layer(x), octavo.linear(x, layer.weight, layer.bias, recipe=recipe))


def test_modules_parameters_and_state_stay_what_they_were(device):
    model = mlp(device)
    objects = [*model.modules(), *model.parameters()]
    state = copy.deepcopy(model.state_dict())
    for change in (lambda: octavo.convert(model, force=True), lambda: octavo.revert(model)):
        assert change() is model
        assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, objects))
        assert_same_results(model.state_dict(), state)


@each("recipe", RECIPES)
@each("make", [plain, subclassed, parametrized, pruned])
def test_a_bare_layer_runs_in_fp8_until_it_is_reverted(make, recipe):
    layer, x = make(), torch.randn(5, 24)
    kind, attributes = parametrize.type_before_parametrizations(layer), set(vars(layer))
    before = run_model(layer, x)

    assert octavo.convert(layer, recipe, force=True) is layer
    assert isinstance(layer, kind)
    assert isinstance(layer, octavo.nn.Linear)
    assert_runs_in_fp8(layer, recipe)

    assert octavo.revert(layer) is layer
    assert parametrize.type_before_parametrizations(layer) is kind
    assert set(vars(layer)) == attributes
    assert_same_results(run_model(layer, x), before)


def test_converting_again_switches_the_recipe_and_one_revert_undoes_both():
    layer = octavo.convert(subclassed(), "rowwise", force=True)
    assert_runs_in_fp8(octavo.convert(layer, "tensorwise"), "tensorwise")
    assert type(octavo.revert(layer)) is Labelled


def test_revert_takes_a_layer_that_was_built_in_fp8_and_leaves_plain_ones():
    model = octavo.revert(torch.nn.Sequential(octavo.nn.Linear(4, 4), Labelled(4, 4)))
    assert list(map(type, model)) == [torch.nn.Linear, Labelled]


def test_revert_changes_nothing_if_it_cannot_undo_a_layer():
    class Doubled(octavo.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = torch.nn.Sequential(octavo.nn.Linear(4, 4), Doubled(4, 4))
    with pytest.raises(ValueError, match=r"octavo\.revert: 1 is a Doubled"):
        octavo.revert(model)
    assert type(model[0]) is octavo.nn.Linear


@each("duplicate", [copy.deepcopy, pickled])
@each("make", [plain, subclassed])
def test_a_copy_is_converted_and_independent(make, duplicate):
    layer = octavo.convert(make(), "tensorwise", force=True)
    other = duplicate(layer)
    assert other.weight is not layer.weight
    assert_same_results(other.state_dict(), layer.state_dict())
    assert_runs_in_fp8(other, "tensorwise")
    assert type(octavo.revert(other)) is type(make())
    assert_runs_in_fp8(layer, "tensorwise")


@each("make", [plain, subclassed])
@each("convert_first", [False, True])
def test_a_parametrization_can_come_before_or_after_and_be_removed(make, convert_first):
    layer = octavo.convert(make(), force=True) if convert_first else make()
    layer = copy.deepcopy(octavo.convert(parametrizations.weight_norm(layer), force=True))
    assert_runs_in_fp8(layer, "rowwise")
    parametrize.remove_parametrizations(layer, "weight")
    assert_runs_in_fp8(layer, "rowwise")
    assert type(octavo.revert(layer)) is type(make())


def test_hooks_made_earlier_are_called_and_can_be_removed():
    layer, calls = plain(), []
    handles = [
        layer.register_forward_pre_hook(lambda *_: calls.append("before")),
        layer.register_forward_hook(lambda *_: calls.append("after")),
        layer.register_full_backward_hook(lambda *_: calls.append("backward")),
        layer.weight.register_post_accumulate_grad_hook(lambda _: calls.append("weight")),
    ]
    x = torch.randn(5, 24, requires_grad=True)
    octavo.convert(layer, force=True)(x).sum().backward()
    for handle in handles:
        handle.remove()
    layer(x).sum().backward()
    assert sorted(calls) == ["after", "backward", "before", "weight"]


def test_an_optimizer_made_earlier_moves_every_parameter(device):
    model = mlp(device)
    optimizer = torch.optim.AdamW(model.parameters())
    before = copy.deepcopy(model.state_dict())
    octavo.convert(model, force=True)(torch.randn(5, 24, device=device)).sum().backward()
    optimizer.step()
    assert not any(torch.equal(before[name], new) for name, new in model.named_parameters())


def test_a_converted_layer_runs_in_fp8_at_every_token_count():
    layer = octavo.convert(plain(), tokens=2**20, force=True).eval()
    x = torch.randn(1, 24)
    assert_same_bits(layer(x), octavo.linear(x, layer.weight, layer.bias))


@each("padding", [None, torch.arange(5) >= torch.tensor([[5], [3]])])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_encoder_of_pytorch_does_not_pass_by_its_fp8_layers_in_inference(padding):
    block = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 5, 32)
    infer = torch.no_grad()(lambda: encoder(x, src_key_padding_mask=padding))
    before = infer()
    for recipe in RECIPES:
        octavo.convert(encoder, recipe, force=True)
        with OperatorLog() as log:
            infer()
        assert len(log.outputs[torch.ops.octavo.mlp_forward.default]) == 2
    octavo.revert(encoder)
    assert_same_bits(infer(), before)


@each("padding", [None, torch.arange(5) >= torch.tensor([[5], [3]])])
@each("manner", ["child", "assigned", "layer"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_encoder_of_pytorch_calls_a_part_that_was_converted_alone(padding, manner):
    block = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(block, 2).eval(), torch.randn(2, 5, 32)
    layer, kept = encoder.layers[1], slice(None) if padding is None else ~padding
    if manner == "assigned":
        layer.linear1 = octavo.nn.Linear(32, 64)
    else:
        octavo.convert(layer.linear1 if manner == "child" else layer, force=True)
    # While autograd records, PyTorch takes no fast path.
    expected = encoder(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = encoder(x, src_key_padding_mask=padding)
    torch.testing.assert_close(actual[kept], expected[kept], rtol=0, atol=1e-4)
    octavo.revert(encoder)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in encoder.modules())
