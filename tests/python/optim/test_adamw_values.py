"""The numbers of `optim.AdamW`, beside Adam in float64."""

import pytest
import torch

from checks import assert_same_bits, assert_within
from octavo.optim import AdamW
from optimizers import (
    BF16,
    assert_same_run,
    copies,
    exact_step,
    largest_exact_update,
    moments,
    parameter,
    take_steps,
)
from samples import FLOAT_DTYPES, NOT_FINITE, each

FP8_SHAPE, FLOAT_SHAPE = (32, 256), (3, 200)
BOTH_FORMS = [FP8_SHAPE, FLOAT_SHAPE]


def wide(tensor):
    return tensor.detach().cpu().double()


@each("shape", [(), (5,), (2**16 + 3,), (33, 300), (5, 9, 128), (16, 40, 3, 3), (600, 7)])
@each("dtype", FLOAT_DTYPES)
def test_each_step_is_exact_adams_but_for_one_rounding(device, dtype, shape):
    weight = parameter(*shape, dtype=dtype, device=device)
    optimizer = AdamW([weight], 0.05, (0.8, 0.95), 1e-3, 0.3)
    before = torch.zeros(2, *shape, dtype=torch.float64)
    for step in (1, 2, 3):
        old = wide(weight)
        # Adam's ratio stays far from its bound where a gradient is new and small.
        weight.grad = ((1 + torch.rand(shape)) * (-0.1) ** step).to(weight)
        optimizer.step()
        group, state = optimizer.param_groups[0], optimizer.state[weight]
        exact, first, second = exact_step(old, wide(weight.grad), *before, step, group)
        spacing = torch.finfo(dtype).eps * exact.abs().clamp(min=torch.finfo(dtype).tiny)
        assert_within(wide(weight), exact, spacing + 3e-7 * (1 + old.abs()), "the weight")
        before = moments(state)
        precision = 1e-5 if "exp_avg" in state else 1 / 8
        assert_within(before[0], first, precision * first.abs(), "the first moment")
        assert_within(before[1].sqrt(), second.sqrt(), precision * second.sqrt(), "the root")
        assert state["step"] == step


@each("betas", [(0.9, 0.999), (0.0, 0.0), (0.99, 0.5)])
def test_small_float32_tensors_follow_pytorchs_adamw(device, betas):
    ours = [parameter(*FLOAT_SHAPE, dtype=torch.float32, device=device)]
    theirs = copies(ours)
    take_steps(AdamW(ours, betas=betas), range(50))
    take_steps(torch.optim.AdamW(theirs, betas=betas), range(50))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@each("shape", [(128, 256), (1, 4000)])
@each("dtype, start", [(BF16, 1.0), (BF16, -3.0), (torch.float16, 1.0), (torch.float16, 1e-6)])
def test_updates_below_half_a_code_add_up(device, dtype, start, shape):
    weight = torch.nn.Parameter(torch.full(shape, start, dtype=dtype, device=device))
    old = wide(weight)
    spacing = torch.finfo(dtype).eps * max(abs(start), torch.finfo(dtype).tiny)
    optimizer = AdamW([weight], spacing / 100, weight_decay=0)
    weight.grad = -torch.ones_like(weight)
    for _ in range(100):
        optimizer.step()
    assert (wide(weight) - old).mean() == pytest.approx(spacing, rel=0.05)


def test_roundings_are_independent_across_elements_steps_parameters_and_seeds(device):
    def rounded_up(seed):
        """Each weight lands halfway between two codes."""
        weights = [
            torch.nn.Parameter(torch.ones(1024, 128, dtype=BF16, device=device)) for _ in "ab"
        ]
        optimizer = AdamW(weights, 2**-8, (0.0, 0.0), 0.0, 0.0, seed=seed)
        for _ in range(2):
            for weight in weights:
                weight.data.fill_(1)
                weight.grad = -torch.ones_like(weight)
            optimizer.step()
            yield from (wide(weight).gt(1).double() for weight in weights)

    draws = torch.stack([*rounded_up(0), *rounded_up(1)])
    assert draws.mean() == pytest.approx(0.5, abs=0.003)
    assert (draws.flatten(1).corrcoef() - torch.eye(8)).abs().max() < 0.015
    assert (draws.flatten(0, 1).T.corrcoef() - torch.eye(128)).abs().max() < 0.06
    assert ((draws[:, 1:] == draws[:, :-1]).double().mean() - 0.5).abs() < 0.003


def test_the_second_moment_follows_gradients_that_fall_a_hundredfold(device):
    weight = parameter(32, 128, device=device)
    optimizer, exact = AdamW([weight]), torch.zeros(32, 128, dtype=torch.float64)
    for step in range(6000):
        weight.grad = (torch.randn(32, 128) * (1 if step < 1000 else 0.01)).to(weight)
        optimizer.step()
        exact.lerp_(wide(weight.grad).square(), 0.001)
        if step % 250 == 249:
            ratio = moments(optimizer.state[weight])[1] / exact
            assert ratio.mean() == pytest.approx(1, abs=0.1), step


@each("shape", BOTH_FORMS)
@each("size", [1e-12, 1e6])
def test_tiny_and_huge_gradients_train_alike(device, size, shape):
    target = torch.randn(shape).to(device)

    def final_loss(factor):
        weight = torch.nn.Parameter(torch.zeros_like(target, dtype=BF16))
        optimizer = AdamW([weight], 0.02, eps=1e-20, weight_decay=0)
        for _ in range(60):
            weight.grad = (factor * (weight.detach() - target)).to(BF16)
            optimizer.step()
        return (weight - target).square().mean().item()

    assert final_loss(size) == pytest.approx(final_loss(1), rel=0.01)
    assert final_loss(size) < 0.25 * target.square().mean()


@each("loudness", [1e4, 1e6, 1e12])
def test_no_update_exceeds_exact_adams_beside_a_loud_neighbour(device, loudness):
    weight = parameter(*FP8_SHAPE, dtype=torch.float32, device=device)
    optimizer = AdamW([weight], 1.0, eps=0, weight_decay=0)
    largest = 0
    for step in range(1, 300):
        weight.data.zero_()
        weight.grad = torch.ones_like(weight) * (step % 50 != 0)
        weight.grad[:, ::128] = loudness * (step == 1)
        optimizer.step()
        largest = max(largest, weight.abs().max().item())
        assert weight.abs().max() <= largest_exact_update(step) * 1.0001
    assert largest > 0.99


@each("shape", BOTH_FORMS)
@each("dtype", FLOAT_DTYPES)
@each("value", NOT_FINITE)
def test_a_gradient_that_is_not_finite_spoils_only_its_weight(device, value, dtype, shape):
    """Beside a run in which that element has no gradient."""
    spoiled = [parameter(*shape, dtype=dtype, device=device)]
    clean, places = copies(spoiled), (slice(0, 2), slice(6, 8))
    optimizers = AdamW(spoiled), AdamW(clean)
    for step in range(3):
        gradient = torch.randn(shape).to(clean[0])
        for optimizer, (weight,) in zip(optimizers, (spoiled, clean), strict=True):
            weight.grad = gradient.clone()
            weight.grad[places] = value if weight is spoiled[0] and step == 1 else 0
            optimizer.step()
    assert spoiled[0][places].isnan().all()
    spoiled[0].data[places] = clean[0].data[places]
    assert_same_run(*optimizers)


@each("shape", BOTH_FORMS)
@each("dtype", FLOAT_DTYPES)
def test_without_gradient_or_decay_any_weight_keeps_its_value(device, dtype, shape):
    weight, limits = parameter(*shape, dtype=dtype, device=device), torch.finfo(dtype)
    edges = [0, -torch.inf, torch.inf, limits.max, -limits.tiny, limits.tiny * limits.eps]
    weight.data[0, :6] = torch.tensor(edges, dtype=torch.float64).to(weight)
    (before,) = copies([weight])
    optimizer = take_steps(AdamW([weight], eps=0, weight_decay=0), range(3), size=0)
    assert_same_bits(weight.detach(), before.detach())
    assert not any(moment.any() for moment in moments(optimizer.state[weight]))


@each("shape", [(256, 1152), (96, 64, 3, 3), (4, 64, 768), (100, 1368), (2**16,)])
def test_the_state_takes_about_two_bytes_a_parameter(shape):
    weight = parameter(*shape)
    state = take_steps(AdamW([weight]), [0]).state[weight]
    assert (
        sum(tensor.untyped_storage().nbytes() for tensor in state.values()) <= 2.1 * weight.numel()
    )
