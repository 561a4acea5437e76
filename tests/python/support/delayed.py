"""Delayed scaling from a list of numbers, and inputs on which a wrong scale shows."""

import torch

import octavo


class Reference:
    def __init__(self, history, dtype):
        self.amax_history, self.dtype = [0.0] * history, dtype

    def __call__(self, x):
        amax = x.abs().max().item()
        peak = torch.tensor(max(self.amax_history) or amax, device=x.device)
        self.amax_history = [amax, *self.amax_history[:-1]]
        scale = peak / torch.finfo(self.dtype).max
        return octavo.quantize(x, "tensor", dtype=self.dtype, scale=scale).dequantize(x.dtype)


def growing(count, device="cpu", dtype=torch.float32):
    """Each saturates at the scale of those before it."""
    return [(torch.randn(8, 16) * 3**power).to(device, dtype) for power in range(count)]


def rounded_by(module, x, call=None):
    """What `module` makes of `x`, be that a value or a gradient to it."""
    call = module if call is None else call
    if not module.gradient:
        return call(x)
    leaf = torch.zeros_like(x, requires_grad=True)
    return torch.autograd.grad(call(leaf), leaf, x)[0]
