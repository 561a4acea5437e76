"""Under torch.compile(fullgraph=True), Octavo gives the bits of eager mode."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import octavo
from checks import assert_same_bits, assert_same_cast
from passes import assert_same_results, run_model
from samples import GRANULARITIES, RECIPES, each, mlp, uneven


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_compiles_to_the_same(model, x):
    expected = run_model(model, x)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(run_model(model, x), expected)


@each("recipe", RECIPES)
def test_a_token_count_that_changes_compiles_once(device, recipe):
    model = octavo.convert(mlp(device, torch.bfloat16), recipe, force=True)
    inputs = [uneven(tokens, 24).to(device).requires_grad_() for tokens in (16, 17, 33, 250)]
    expected = [run_model(model, x) for x in inputs]
    model.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    assert_same_results(run_model(model, inputs[0]), expected[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for x, results in zip(inputs[1:], expected[1:], strict=True):
            assert_same_results(run_model(model, x), results)


@each("trained", ["x", "weight", "bias"])
def test_one_gradient_alone(trained):
    layer = octavo.nn.Linear(24, 17).requires_grad_(False)
    x = torch.randn(3, 7, 24)
    {"x": x, "weight": layer.weight, "bias": layer.bias}[trained].requires_grad_()
    assert_compiles_to_the_same(layer, x)


@each("shape", [(24,), (1, 24), (0, 24)])
def test_one_token_or_none(shape):
    assert_compiles_to_the_same(octavo.nn.Linear(24, 17), torch.randn(shape, requires_grad=True))


class Wrapped(torch.nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


def in_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x)


def checkpointed(model, x):
    return checkpoint(model, x, use_reentrant=False)


def between_transposes(model, x):
    return model(x.transpose(0, 1)).transpose(0, 2).contiguous()


def twice(model, x):
    return model(x) + model(x)


@each("call", [in_autocast, checkpointed, between_transposes, twice])
def test_in_other_code(call):
    model = Wrapped(octavo.convert(mlp(), force=True), call)
    assert_compiles_to_the_same(model, torch.randn(3, 7, 24, requires_grad=True))


def test_inference():
    model, x = octavo.convert(mlp(), force=True), torch.randn(5, 24)
    with torch.inference_mode():
        assert_same_bits(compiled(model)(x), model(x))


def test_converting_and_reverting_reach_a_model_that_is_already_compiled():
    model, x = mlp(), torch.randn(5, 24)
    fast = compiled(model)
    assert_same_bits(fast(x), model(x))
    for recipe in RECIPES:
        octavo.convert(model, recipe, force=True)
        assert_same_bits(fast(x), model(x), recipe)
    octavo.revert(model)
    assert_same_bits(fast(x), model(x))


def test_inductor_with_a_frozen_weight_and_a_layer_without_bias(device):
    model = octavo.convert(mlp(device), force=True)
    model[0].weight.requires_grad_(False)
    model[2].bias = None
    inputs = [torch.randn(tokens, 24, device=device, requires_grad=True) for tokens in (33, 250)]
    expected = [run_model(model, x) for x in inputs]
    # A cached graph would hide a change in Octavo's operators.
    model.compile(
        fullgraph=True, dynamic=True, options={"fx_graph_cache": False, "compile_threads": 1}
    )
    for x, results in zip(inputs, expected, strict=True):
        assert_same_results(run_model(model, x), results)


@each("granularity", GRANULARITIES)
def test_quantize_with_changing_shapes(granularity):
    def there_and_back(x):
        quantized = octavo.quantize(x, granularity, power_of_two=True, amax_limit=5.0)
        return quantized, quantized.mT.dequantize(torch.bfloat16)

    function = compiled(there_and_back, dynamic=True)
    for x in (uneven(2, 131, 141), uneven(3, 300, 260)):
        (quantized, values), (expected, expected_values) = function(x), there_and_back(x)
        assert_same_cast(quantized, expected)
        assert_same_bits(values, expected_values)


@each("scale", [None, 0.25, torch.tensor(0.25)])
def test_matmul_with_an_operand_from_outside(scale):
    def product(x, weight, bias):
        return octavo.matmul(octavo.quantize(x, (1, 128), scale=scale), weight.mT, bias)

    arguments = uneven(17, 300), octavo.quantize(uneven(24, 300)), torch.randn(24)
    assert_same_bits(compiled(product)(*arguments), product(*arguments))


def test_an_error_of_the_core_comes_through():
    a = octavo.quantize(uneven(4, 6))
    with pytest.raises(ValueError, match="b has granularity 'row'"):
        compiled(octavo.matmul)(a, octavo.quantize(uneven(6, 4)))


def test_export():
    model, x = octavo.convert(mlp(), force=True), torch.randn(5, 24)
    assert_same_bits(torch.export.export(model, (x,)).module()(x), model(x))


@each("strict", [False, True])
@each("recipe", RECIPES)
def test_an_exported_module_has_the_gradients_of_eager_mode(recipe, strict):
    model, x = octavo.convert(mlp(), recipe, force=True), torch.randn(5, 24, requires_grad=True)
    model[2].bias = None
    exported = torch.export.export(model, (x,), strict=strict).module()
    assert_same_results(run_model(exported, x), run_model(model, x))


def test_a_second_derivative_is_an_error_under_the_eager_backend():
    layer, x = octavo.nn.Linear(24, 17), torch.randn(5, 24, requires_grad=True)
    y = torch.compile(lambda x: layer(x).tanh(), fullgraph=True, backend="eager")(x)
    with pytest.raises(RuntimeError, match=r"octavo\.linear: .*create_graph=True"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
