"""Traced, grouped layers and blocks of experts give the bits of eager mode."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import octavo
from blocks import both_passes
from checks import assert_registered_well
from expert_passes import (
    RECIPES,
    TRAINED,
    block,
    block_tensors,
    grouped_inputs,
    offsets_of,
    placed,
)
from passes import assert_same_results
from samples import each
from views import transposed

# A cached graph would hide a change in Octavo's operators.
INDUCTOR = {"backend": "inductor", "options": {"fx_graph_cache": False, "compile_threads": 1}}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def grouped(tensors, recipe):
    return (octavo.grouped_linear(**tensors, recipe=recipe),)


def grouped_tensors(tokens):
    sizes = tokens // 3, 0, tokens // 2
    x, weight, bias, _ = grouped_inputs(sizes, 40, 24, rest=tokens - sum(sizes))
    return {"x": x, "weight": transposed(weight), "bias": bias, "offsets": offsets_of(sizes)}


def fused_tensors(tokens):
    tensors = block_tensors(tokens, 40, 24)
    return tensors | {"down": transposed(tensors["down"].detach())}


def composed_tensors(tokens):
    return block_tensors(tokens, 37, 21)


ALL = [*TRAINED, "weight", "bias"]
LAYERS = [(grouped, grouped_tensors), (block, fused_tensors), (block, composed_tensors)]


def assert_compiles_once(function, make_tensors, recipe, device, trained=ALL, **options):
    options = {"backend": "aot_eager"} | options
    compiled = torch.compile(function, fullgraph=True, dynamic=True, **options)
    for turn, tokens in enumerate((16, 17, 33, 128, 250)):
        tensors = placed(make_tensors(tokens), device, trained)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = both_passes(compiled, tensors, recipe)
        assert_same_results(results, both_passes(function, tensors, recipe))


@each("function, make_tensors", LAYERS)
@each("recipe", RECIPES)
def test_a_token_count_that_changes_compiles_once(recipe, function, make_tensors):
    assert_compiles_once(function, make_tensors, recipe, "cpu")


@each("trained", ["down", "weights"])
def test_one_gradient_alone(trained):
    assert_compiles_once(block, fused_tensors, "rowwise", "cpu", [trained])


@each("function, make_tensors", LAYERS[:2])
def test_inductor(device, function, make_tensors):
    assert_compiles_once(function, make_tensors, "blockwise", device, **INDUCTOR)


@each("function, make_tensors", LAYERS)
def test_meta_tensors_get_the_layouts_of_real_ones(function, make_tensors):
    real, meta = (
        both_passes(function, placed(make_tensors(17), place, ALL), "blockwise")
        for place in ("cpu", "meta")
    )
    for name, tensor in real.items():
        assert (meta[name].shape, meta[name].stride()) == (tensor.shape, tensor.stride())


class CallLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "octavo":
            self.calls.append([operator, *(a.detach() if torch.is_tensor(a) else a for a in args)])
        return operator(*args, **(kwargs or {}))


@each("function, make_tensors", LAYERS[:2])
@each("recipe", RECIPES)
def test_the_operators_are_registered_well(recipe, function, make_tensors):
    with CallLog() as log:
        both_passes(function, placed(make_tensors(17), "cpu", ALL), recipe)
    forward, backward = log.calls
    # What a block saves has gaps.
    assert_registered_well(*forward, writes_every_element=False)
    assert_registered_well(*backward)
