"""nn.Linear is a torch.nn.Linear in all but its arithmetic."""

import io

import torch

import octavo
from checks import assert_equal, assert_same_bits
from passes import assert_same_results, run_model
from samples import RECIPES, each, mlp


@each("bias", [False, True])
def test_it_is_built_and_initialised_as_pytorch_does_it(device, bias):
    layers = []
    for kind in (octavo.nn.Linear, torch.nn.Linear):
        torch.manual_seed(0)
        layers.append(kind(40, 24, bias, device, torch.bfloat16))
    assert isinstance(layers[0], torch.nn.Linear)
    assert layers[0].weight.device.type == device
    assert_same_results(*(layer.state_dict() for layer in layers))


@each("recipe", RECIPES)
def test_it_calls_linear_with_its_recipe(device, recipe):
    layer = octavo.nn.Linear(40, 24, device=device, recipe=recipe)
    x = torch.randn(5, 40, device=device)
    assert_same_bits(layer(input=x), octavo.linear(x, layer.weight, layer.bias, recipe=recipe))


def test_repr_names_the_recipe():
    expected = "Linear(in_features=4, out_features=2, bias=True, recipe='rowwise')"
    assert repr(octavo.nn.Linear(4, 2)) == expected


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_its_state_loads_into_a_plain_layer_and_back(device):
    first, last = (octavo.convert(mlp(device), force=True) for _ in range(2))
    plain, x = mlp(device), torch.randn(5, 24, device=device)
    results = run_model(first, x)
    plain.load_state_dict(through_a_file(first.state_dict()), strict=True)
    last.load_state_dict(through_a_file(plain.state_dict()), strict=True)
    assert_same_results(run_model(last, x), results)


def optimizer_step(layer):
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.SGD([layer.weight], lr=1.0).step()


def write_through_data(layer):
    layer.weight.data.normal_()


def replace_data(layer):
    layer.weight.data = torch.randn_like(layer.weight)


def load_other_state(layer):
    layer.load_state_dict({name: value * -3 for name, value in layer.state_dict().items()})


@each("change", [optimizer_step, write_through_data, replace_data, load_other_state])
@each("recipe", RECIPES)
def test_both_passes_use_a_weight_that_has_changed(device, recipe, change):
    layer, fresh = (octavo.nn.Linear(40, 24, device=device, recipe=recipe) for _ in range(2))
    x = torch.randn(5, 40, device=device, requires_grad=True)
    before = run_model(layer, x)
    change(layer)
    fresh.load_state_dict(layer.state_dict())
    after = run_model(layer, x)
    assert not torch.equal(after["y"], before["y"])
    assert_same_results(after, run_model(fresh, x))


def test_a_weight_tied_to_an_embedding_sums_the_gradients_of_both_uses(device):
    tied, untied = (
        torch.nn.Sequential(torch.nn.Embedding(50, 16), octavo.nn.Linear(16, 50, bias=False))
        for _ in range(2)
    )
    tied[1].weight = tied[0].weight
    untied.load_state_dict(tied.state_dict())
    tokens = torch.randperm(50)[:20].to(device)
    one, two = (
        run_model(octavo.convert(model.to(device), force=True), tokens) for model in (tied, untied)
    )
    assert isinstance(tied[1], octavo.nn.Linear)
    assert tied[1].weight is tied[0].weight
    assert_equal(one["0.weight"], two["0.weight"] + two["1.weight"])


def losses_of_training(model, x, target, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    losses = []
    for _ in range(steps):
        loss = torch.nn.functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@each("recipe", RECIPES)
def test_a_model_converted_on_the_meta_device_trains_like_any_other(device, recipe):
    usual = octavo.convert(mlp().to(device), recipe, force=True)
    late = octavo.convert(mlp("meta"), recipe, force=True).to_empty(device=device)
    late.load_state_dict(usual.state_dict())
    x = torch.randn(64, 24).to(device)
    losses, expected = (losses_of_training(model, x, x[:, :17], 100) for model in (late, usual))
    assert_same_bits(losses, expected)
    assert losses[-1] < losses[0] / 10
