"""Adam in float64, and the reading of `octavo.optim.AdamW`'s state as its manual describes it."""

import math

import torch

from checks import assert_same_bits
from octavo.optim import AdamW

BF16 = torch.bfloat16


def parameter(*shape, dtype=BF16, device="cpu", size=1.0):
    return torch.nn.Parameter((size * torch.randn(shape)).to(device, dtype))


def copies(parameters, device=None):
    return [torch.nn.Parameter(each.detach().to(device, copy=True)) for each in parameters]


def take_steps(optimizer, steps, size=1.0):
    """The gradients follow from each step's number, on any device and with any strides."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for each in parameters:
            each.grad = (size * torch.randn(each.shape, generator=generator)).to(each)
        optimizer.step()
    return optimizer


def _decoded(codes, scales):
    rows = codes.view(torch.float8_e4m3fn).double().reshape(*scales.shape[:-1], -1)
    return (rows * scales.repeat_interleave(128, -1)[..., : rows.shape[-1]]).reshape(codes.shape)


def moments(state):
    """The first and the second, in float64 on the CPU."""
    state = {name: tensor.cpu() for name, tensor in state.items()}
    if "exp_avg" in state:
        return state["exp_avg"].double(), state["exp_avg_sq"].double()
    root = _decoded(state["exp_avg_sq_root_codes"], state["exp_avg_sq_root_scales"])
    return _decoded(state["exp_avg_codes"], state["exp_avg_scales"]), root.square()


def exact_step(weight, gradient, first, second, step, group):
    """The new weight and moments."""
    (beta1, beta2), rate = group["betas"], float(group["lr"])
    first = beta1 * first + (1 - beta1) * gradient
    second = beta2 * second + (1 - beta2) * gradient.square()
    root = (second / (1 - beta2**step)).sqrt()
    update = first / (1 - beta1**step) / (root + group["eps"])
    return weight * (1 - rate * group["weight_decay"]) - rate * update, first, second


def largest_exact_update(step, beta1=0.9, beta2=0.999):
    """Over all gradients, in learning rates."""
    total = sum((beta1**2 / beta2) ** k for k in range(step))
    corrections = math.sqrt(1 - beta2**step) / (1 - beta1**step)
    return (1 - beta1) / math.sqrt(1 - beta2) * math.sqrt(total) * corrections


def assert_same_run(actual, expected):
    """Of two optimizers: their weights and their state."""
    groups = zip(actual.param_groups, expected.param_groups, strict=True)
    for ours, theirs in groups:
        for one, other in zip(ours["params"], theirs["params"], strict=True):
            assert_same_bits(one.detach().cpu(), other.detach().cpu(), "a weight")
            state, wanted = actual.state.get(one, {}), expected.state.get(other, {})
            assert state.keys() == wanted.keys()
            for name, tensor in state.items():
                assert tensor.dtype == wanted[name].dtype, name
                assert torch.equal(tensor.cpu(), wanted[name].cpu()), name


def assert_as_on_the_cpu(parameters, steps=2):
    """Whatever their device and strides, they step as contiguous copies on the CPU do."""
    plain = [torch.nn.Parameter(each.detach().contiguous()) for each in copies(parameters, "cpu")]
    assert_same_run(
        take_steps(AdamW(parameters), range(steps)), take_steps(AdamW(plain), range(steps))
    )
