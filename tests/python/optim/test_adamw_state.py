"""The `state_dict` of `optim.AdamW`, which is a stored format."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from checks import assert_same_bits, assert_within, pattern
from octavo.optim import AdamW
from optimizers import BF16, assert_same_run, copies, moments, parameter, take_steps
from samples import FLOAT_DTYPES, each

STORED = Path(__file__).parents[1] / "stored/adamw.pt"


def some_weights(device="cpu", dtype=BF16):
    shapes = [(32, 200), (9,), (32, 16, 3, 3)]
    return [parameter(*shape, dtype=dtype, device=device) for shape in shapes]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, "cpu", weights_only=True)


@each("dtype", FLOAT_DTYPES)
@each("carry", [through_a_file, dict])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(device, carry, dtype):
    weights = some_weights(device, dtype)
    unbroken = take_steps(AdamW(weights, 0.01, seed=5), range(3))
    resumed = take_steps(AdamW(copies(weights), 0.0), [7])
    resumed.load_state_dict(carry(unbroken.state_dict()))
    assert_same_run(take_steps(resumed, range(3, 6)), take_steps(unbroken, range(3, 6)))


@each("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_goes_on_alike(duplicate):
    optimizer = take_steps(AdamW(some_weights()), range(2))
    assert_same_run(take_steps(duplicate(optimizer), [2]), take_steps(optimizer, [2]))


def test_the_stored_file_loads_and_its_run_goes_on_as_it_did(device):
    stored = torch.load(STORED, weights_only=True)
    weights = copies(stored["weights"], device)
    optimizer = AdamW(weights)
    optimizer.load_state_dict(stored["optimizer"])
    assert optimizer.state_dict()["param_groups"] == stored["optimizer"]["param_groups"]
    for weight, gradient in zip(weights, stored["gradients"], strict=True):
        weight.grad = gradient.to(device)
    for _ in range(2):
        optimizer.step()
    for weight, expected in zip(weights, stored["weights_after_two_steps"], strict=True):
        assert_same_bits(weight.detach().cpu(), expected)


@each("dtype", [BF16, torch.float32])
def test_a_run_of_pytorchs_adamw_can_switch(device, dtype):
    weights = some_weights(device, dtype)
    theirs = take_steps(torch.optim.AdamW(weights, 0.01, (0.8, 0.9), foreach=False), range(4))
    ours = AdamW(copies(weights), seed=3)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    group = ours.param_groups[0]
    assert (group["lr"], group["betas"], group["seed"]) == (0.01, (0.8, 0.9), 3)
    assert group.keys() == {"params", *ours.defaults} - {"differentiable"}
    for own, weight in zip(group["params"], weights, strict=True):
        assert ours.state[own]["step"] == 4
        (first, second), exact = moments(ours.state[own]), moments(theirs.state[weight])
        assert_within(first, exact[0], exact[0].abs() / 16 + 1e-5, "the first moment")
        assert_within(second.sqrt(), exact[1].sqrt(), exact[1].sqrt() / 16, "the root")
    take_steps(ours, [4])
    take_steps(theirs, [4])
    torch.testing.assert_close(group["params"], weights, rtol=0.02, atol=0.003)


def test_the_callers_hooks_see_the_state():
    optimizer, seen = take_steps(AdamW(some_weights()), [0]), []
    optimizer.register_load_state_dict_pre_hook(lambda _, given: seen.append(len(given["state"])))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
    for _ in range(2):
        optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [3] * 4


def _of(kind, **options):
    return lambda _: take_steps(kind(some_weights(), **options), [0]).state_dict()


def _with(name, change):
    return lambda saved: saved["state"][2].update({name: change(saved["state"][2][name])})


@each(
    "damage, message",
    [
        (lambda saved: saved["param_groups"][0].update(octavo_version=2), "has version 2"),
        (lambda saved: saved["param_groups"][0].update(params=[0]), "groups have [1] parameters"),
        (lambda saved: saved["state"].update({0: saved["state"][2]}), "shape [32, 16, 3, 3]"),
        (lambda saved: saved["state"].update({0: {"step": 1}}), "parameter 0 has ['step']"),
        (_with("exp_avg_scales", torch.Tensor.bfloat16), "is torch.bfloat16, but must be"),
        (_with("step", torch.neg), "step of parameter 2 is -1"),
        (_of(torch.optim.AdamW, amsgrad=True), "amsgrad=True"),
        (_of(torch.optim.Adam, weight_decay=0.1), "adds its weight decay to the gradient"),
        (_of(torch.optim.SGD, momentum=0.9), "lacks ['betas', 'eps']"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(damage, message):
    optimizer = take_steps(AdamW(some_weights()), [0])
    before, saved = copy.deepcopy(optimizer), through_a_file(optimizer.state_dict())
    with pytest.raises((ValueError, TypeError), match=pattern(f"optim.AdamW: …{message}")):
        optimizer.load_state_dict(damage(saved) or saved)
    assert_same_run(take_steps(optimizer, [1]), take_steps(before, [1]))
