"""An MLP's activation on its own, beside float64."""

import pytest
import torch

from blocks import (
    ALL_ACTIVATIONS,
    FORMS,
    assert_compiles_once,
    assert_rounded_once,
    both_passes,
    in_float64,
    only,
    plain_gate,
    saved_by,
)
from checks import pattern
from octavo._layers import fused
from passes import assert_same_results
from samples import FLOAT_DTYPES, each
from views import VIEWS

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def tensors_of(form, shape, dtype=torch.bfloat16, device="cpu"):
    if form in ("gate_up", "up_gate"):
        shape = (*shape[:-1], 2 * shape[-1])
    names = ("gate", "up") if form == "gated" else ("gate",)
    return {name: (2 * torch.randn(shape)).to(device, dtype).requires_grad_() for name in names}


def activated(tensors, activation, form):
    return (fused.activate(tensors["gate"], tensors.get("up"), activation, form=form),)


def assert_right(tensors, activation, form):
    results = both_passes(activated, tensors, activation, form)
    exact = both_passes(
        lambda t: [plain_gate([*t.values()], activation, form)], in_float64(tensors)
    )
    assert_rounded_once(results, exact)
    assert {result.dtype for result in results.values()} == {tensors["gate"].dtype}


@each("dtype", FLOAT_DTYPES)
@each("activation", ALL_ACTIVATIONS)
@each("form", FORMS)
def test_each_activation_in_each_form(device, form, activation, dtype):
    assert_right(tensors_of(form, (3, 47, 136), dtype, device), activation, form)


# The last two are widths that PyTorch takes over.
@each("shape", [(8,), (0, 40), (3, 0, 40), (3, 40000), (5, 131), (5, 0)])
@each("form", FORMS)
def test_shapes(device, form, shape):
    assert_right(tensors_of(form, shape, torch.float32, device), "silu", form)


def test_without_up_the_default_form_is_plain():
    tensors = tensors_of("plain", (3, 8))
    assert_same_results(*(both_passes(activated, tensors, "gelu", form) for form in FORMS[:2]))


@each("trained", ["gate", "up"])
def test_each_gradient_alone(device, trained):
    tensors = tensors_of("gated", (33, 40), device=device)
    expected = both_passes(activated, tensors, "silu", "gated")
    results = both_passes(activated, only(tensors, trained), "silu", "gated")
    assert_same_results(results, {name: expected[name] for name in ("y0", trained)})


@each("form", FORMS)
def test_it_saves_only_its_inputs(form):
    tensors = tensors_of(form, (33, 40))
    assert saved_by(activated, tensors, "silu", form) == (set(tensors), [])


@each("activation", ALL_ACTIVATIONS)
def test_a_nan_stays_in_its_element(device, activation):
    tensors = tensors_of("gated", (33, 40), device=device)
    tensors["gate"].detach()[5, 7] = torch.nan
    results = both_passes(activated, tensors, activation, "gated")
    for name in ("y0", "up"):
        assert results[name].isnan().nonzero().tolist() == [[5, 7]]


@each("activation", ["relu", "relu2"])
@each("form", ["gated", "plain"])
def test_a_relu_that_is_off_stops_even_a_nan(device, form, activation):
    tensors = tensors_of(form, (33, 40), device=device)
    (y,) = activated(tensors, activation, form)
    (gradient,) = torch.autograd.grad(y, tensors["gate"], torch.full_like(y, torch.nan))
    assert torch.equal(gradient.isnan(), tensors["gate"] > 0)


@each("view", VIEWS)
@each("form", ["gated", "gate_up"])
def test_views_give_the_bits_of_contiguous_copies(device, form, view):
    tensors = tensors_of(form, (33, 40), device=device)
    viewed = {name: view(t.detach()).requires_grad_() for name, t in tensors.items()}
    assert_same_results(*(both_passes(activated, each, "silu", form) for each in (viewed, tensors)))


@each("form", ["gated", "up_gate"])
def test_a_token_count_that_changes_compiles_once(form):
    assert_compiles_once(
        lambda tensors: activated(tensors, "gelu_tanh", form),
        lambda tokens: tensors_of(form, (tokens, 40)),
    )


@each(
    "gate, up, form, message",
    [
        ((2, 9), None, "gate_up", "gate is [2, 9], but must be [..., 2 * hidden_features]"),
        ((), None, "plain", "gate is [], but must be [..., hidden_features]"),
        ((2, 8), (2, 8), "plain", "up came with the form 'plain'…pass None"),
        ((2, 8), (1, 8), "gated", "gate is torch.float32 of [2, 8] and up is…[1, 8], but"),
    ],
)
def test_errors(gate, up, form, message):
    with pytest.raises(ValueError, match=pattern(f"activate: {message}")):
        fused.activate(torch.ones(gate), up and torch.ones(up), "silu", form=form)
