"""torchao's FP8 grouped product, with rowwise scales."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from octavo._tools.bench.groups import equal_sizes, offsets_of

GROUP_MULTIPLE = 16
_PACKAGE = "torchao.prototype.moe_training"
_KERNEL_MODULES = ("kernels.float8_rowwise", "kernels.jagged_float8_scales")
_SHARES = 8
_SMALL = 256


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    product = import_module(_PACKAGE)._to_fp8_rowwise_then_scaled_grouped_mm
    y: Tensor = product(x, weight.mT, offsets, pad_token_groups_for_grouped_mm=False)
    return y


def _compile_share(groups: int, device: torch.device, share: int) -> None:
    """Runs a small layer with only a share of each kernel's variants to choose from."""
    with ExitStack() as stack, torch.cuda.device(device):
        for name in _KERNEL_MODULES:
            for kernel in vars(import_module(f"{_PACKAGE}.{name}")).values():
                if type(kernel).__name__ == "Autotuner" and len(kernel.configs) >= _SHARES:
                    stack.callback(setattr, kernel, "configs", kernel.configs)
                    # Triton's tuning among these few variants must not be cached.
                    stack.callback(kernel.cache.clear)
                    kernel.configs = kernel.configs[share::_SHARES]
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device, requires_grad=True)
        x, weight = normal(groups * _SMALL, _SMALL), normal(groups, _SMALL, _SMALL)
        y = grouped_linear(x, weight, offsets_of(equal_sizes(len(x), groups), device))
        torch.autograd.grad(y, [x, weight], torch.randn_like(y))


def precompilations(groups: int, device: torch.device) -> list[Callable[[], None]]:
    """Triton would compile some dozens of variants one after another before it tunes them."""
    if device.type != "cuda" or find_spec("torchao") is None:
        return []
    return [partial(_compile_share, groups, device, share) for share in range(_SHARES)]
