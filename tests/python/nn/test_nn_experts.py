"""nn.GroupedLinear and nn.GatedExperts, and what convert, revert and advise make of them."""

import contextlib
import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

import emulation
import octavo
from mixtures import run_experts
from octavo import _core
from octavo.nn._fusion.tape import Tape
from passes import assert_same_results
from samples import each

ENDS = [5, 5, 26, 33]
ROWS = 37


def grouped(device="cpu", dtype=torch.float32, widths=(40, 24), **options):
    """A layer with an empty group, and its arguments, which have rows to spare."""
    layer = octavo.nn.GroupedLinear(len(ENDS), *widths, True, device, dtype, **options)
    x = torch.randn(ROWS, widths[0], device=device, dtype=dtype)
    return layer, (x, torch.tensor(ENDS, device=device))


def gated(device="cpu", dtype=torch.float32, widths=(40, 24), **options):
    """Expert 1 is never chosen, and -1 and 4 don't exist."""
    layer = octavo.nn.GatedExperts(4, *widths, device, dtype, activation="gelu", **options)
    x = torch.randn(ROWS, widths[0], device=device, dtype=dtype)
    indices = torch.tensor([-1, 0, 2, 3, 4])[torch.rand(ROWS, 5).argsort()[:, :2]]
    return layer, (x, indices.to(device), torch.rand(ROWS, 2, device=device))


def group_by_group(layer, x, offsets):
    ends = offsets.tolist()
    parts = zip([0, *ends], ends, layer.weight, layer.bias, strict=False)
    y = torch.cat([functional.linear(x[start:end], *both) for start, end, *both in parts])
    return functional.pad(y, (0, 0, 0, len(x) - len(y)))


def expert_by_expert(layer, x, indices, weights):
    y = 0
    for expert in range(layer.experts):
        gate, up = (x @ layer.gate_up_proj[expert].T).chunk(2, 1)
        share = (weights * (indices == expert)).sum(1, keepdim=True)
        y = y + share * ((functional.gelu(gate) * up) @ layer.down_proj[expert].T)
    return y


REFERENCES = {grouped: group_by_group, gated: expert_by_expert}
each_layer = each("build", REFERENCES)


def decibels(build, layer, arguments):
    """The least of any result, beside float64."""
    ours = run_experts(layer, arguments)
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in arguments]
    exact = run_experts(copy.deepcopy(layer).double(), wide, REFERENCES[build])
    assert ours["y"].dtype == arguments[0].dtype
    assert all(result.isfinite().all() for result in ours.values())
    return min(emulation.signal_to_noise(ours[name].cpu(), exact[name].cpu()) for name in exact)


@each("recipe", ["rowwise", "blockwise"])
@each_layer
def test_both_passes_are_within_the_error_of_fp8(device, build, recipe):
    assert 20 < decibels(build, *build(device, recipe=recipe)) < 32


class AfterALayer(torch.nn.Module):
    """Converted, it is a scope, in which the experts get an input that isn't computed yet."""

    def __init__(self, experts):
        super().__init__()
        self.first, self.experts = torch.nn.Linear(40, 40), experts

    def forward(self, x, *routing):
        x = self.first(x)
        with contextlib.suppress(ValueError):
            self.experts(x[:, 1:], *routing)
        return self.first(self.experts(x, *routing).repeat(1, 2)[:, :40])


@each("prepare", [partial(octavo.convert, force=True), octavo.freeze])
@each_layer
def test_in_a_scope_it_gives_the_same_bits_also_after_an_error(device, build, prepare):
    layer, arguments = build(device)
    model = AfterALayer(layer).to(device)
    apart = prepare(octavo.convert(copy.deepcopy(model), force=True, fuse=False), fuse=False)
    fused = prepare(octavo.convert(model, force=True))
    assert "fused" in repr(fused)
    assert_same_results(run_experts(fused, arguments), run_experts(apart, arguments))


def test_a_scope_spends_no_time_on_what_the_experts_ask_of_their_tensors():
    layer, arguments = gated()
    model = octavo.convert(AfterALayer(layer), force=True)
    seen, handle = [], Tape.__torch_function__

    def note(tape, function, types, given=(), options=None):
        seen.extend(given)
        return handle(tape, function, types, given, options)

    with mock.patch.object(Tape, "__torch_function__", note):
        model(*arguments)
    assert seen
    assert not any(each is layer.down_proj for each in seen)


@each("widths", [(40, 24), (37, 5)])
@each(("dtype", "least"), [(torch.float32, 100), (torch.bfloat16, 35)])
@each_layer
@pytest.mark.usefixtures("poisoned_memory")
def test_reverted_it_computes_in_plain_pytorch(device, build, dtype, least, widths):
    layer, arguments = build(device, dtype, widths)
    assert decibels(build, octavo.revert(layer), arguments) > least


@each("ends", [[5, 4, 26, 33], [5, -1, 26, 33], [5, 38, 38, 38], [5, 2**32 + 6, 26, 33]])
def test_reverted_it_refuses_or_clamps_the_offsets_that_it_did(device, ends):
    layer, (x, _) = grouped(device, torch.bfloat16)
    octavo.revert(layer)
    offsets = torch.tensor(ends, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"offsets\[1\] is {ends[1]}, "):
            layer(x, offsets)
    else:
        clamped = torch.tensor(ENDS if ends[1] < 5 else [5, ROWS, ROWS, ROWS], device=device)
        assert layer(x, offsets).equal(layer(x, clamped))
    with pytest.raises(TypeError, match=r"offsets is torch\.float32"):
        layer(x, offsets.float())


@each_layer
def test_convert_switches_the_recipe_and_takes_a_reverted_layer_back(build):
    layer, arguments = build(recipe="blockwise")
    kind, parameters, expected = (
        type(layer),
        list(layer.parameters()),
        run_experts(layer, arguments),
    )
    assert octavo.advise(layer)[0].reason == "in FP8 already"
    assert octavo.convert(layer, "tensorwise").recipe == "rowwise"
    assert not isinstance(octavo.revert(layer), kind)
    assert "recipe" not in repr(layer)
    with pytest.warns(UserWarning, match="1 too small"):
        octavo.convert(layer)
    assert type(octavo.convert(layer, "blockwise", force=True, fuse=False)) is kind
    assert all(a is b for a, b in zip(layer.parameters(), parameters, strict=True))
    for same in (layer, pickle.loads(pickle.dumps(layer))):
        assert_same_results(run_experts(same, arguments), expected)


@each_layer
def test_it_compiles_to_the_bits_of_eager_mode(device, build):
    layer, arguments = build(device, torch.bfloat16)
    expected = run_experts(layer, arguments)
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_same_results(run_experts(layer, arguments), expected)


def test_each_group_starts_as_a_linear_layer():
    layer, experts = octavo.nn.GroupedLinear(3, 100, 900, True), octavo.nn.GatedExperts(3, 100, 400)
    assert octavo.nn.GroupedLinear(3, 8, 8).bias is None
    for parameter, shape, bound in [
        (layer.weight, (3, 900, 100), 0.1),
        (layer.bias, (3, 900), 0.1),
        (experts.gate_up_proj, (3, 800, 100), 0.1),
        (experts.down_proj, (3, 100, 400), 0.05),
    ]:
        assert parameter.shape == shape
        for group in parameter.detach():
            assert group.abs().max() == pytest.approx(bound, rel=0.02)
            assert group.std() == pytest.approx(bound / 3**0.5, rel=0.1)


def test_advise_reads_the_choices_of_a_token_from_the_parent():
    model = torch.nn.ModuleList(
        [
            octavo.nn.GroupedLinear(8, 4096, 1024, device="meta"),
            octavo.nn.GatedExperts(8, 4096, 1024, device="meta"),
        ]
    )
    assert [row.experts_per_token for row in octavo.advise(model)] == [1, 1]
    model.top_k = 3
    assert [row.speedup for row in octavo.advise(model)] == [
        _core.predict_grouped_layer(_core.Recipe.rowwise, 8192, 8, 4096, 1024).speedup,
        _core.predict_experts(_core.Recipe.rowwise, 8192, 8, 3, 4096, 1024, True, True).speedup,
    ]


@each("name", ["GroupedLinear", "GatedExperts"])
@each(
    ("count", "options", "message"),
    [
        (0, {}, "is 0, but must be 1 to 4096"),
        (4097, {}, "is 4097, but must be 1 to 4096"),
        (2.0, {}, "is 2.0, but must be an integer"),
        (2, {"recipe": "tensorwise"}, "recipe is 'tensorwise'"),
    ],
)
def test_a_bad_argument_is_named(name, count, options, message):
    with pytest.raises((TypeError, ValueError), match=rf"octavo\.nn\.{name}: .*{message}"):
        getattr(octavo.nn, name)(count, 8, 8, **options)


def test_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match=r"octavo\.nn\.GatedExperts: activation is 'tanh'"):
        octavo.nn.GatedExperts(2, 8, 8, activation="tanh")
