"""The settings of a parameter group."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.checks import wrong_type
from octavo.optim._layout import OPERATION

Group = dict[str, Any]
Settings = tuple[float | Tensor, float, float, float, float, int]

#: It stands in each group, because distributed checkpoints drop other keys of a `state_dict`.
VERSION_KEY, VERSION = "octavo_version", 1

# PyTorch's options that change the algorithm, and those that only choose its kernel.
_OTHER_ALGORITHMS = ("amsgrad", "maximize", "differentiable")
_KERNEL_CHOICES = ("foreach", "fused", "capturable", "decoupled_weight_decay")


def _check_range(name: str, value: Any, limit: float = math.inf) -> None:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise wrong_type(OPERATION, name, value, "a number, or a tensor of one")
    if not 0 <= float(value) < limit:
        bound = "finite" if limit == math.inf else f"below {limit}"
        raise ValueError(
            f"octavo.{OPERATION}: {name} is {float(value)}, but must be at least 0 and {bound}"
        )


def check_group(group: Group) -> None:
    for name in ("lr", "eps", "weight_decay"):
        _check_range(name, group[name])
    betas, seed = group["betas"], group["seed"]
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise TypeError(f"octavo.{OPERATION}: betas is {betas!r}, but must be two numbers")
    for index, beta in enumerate(betas):
        _check_range(f"betas[{index}]", beta, 1)
    if not isinstance(seed, Integral):
        raise wrong_type(OPERATION, "seed", seed, "an int")
    if group[VERSION_KEY] != VERSION:
        raise ValueError(
            f"octavo.{OPERATION}: the state has version {group[VERSION_KEY]!r}, but this release "
            f"reads {VERSION}; upgrade Octavo"
        )
    for name in _OTHER_ALGORITHMS:
        if group.get(name):
            raise ValueError(
                f"octavo.{OPERATION}: a group has {name}=True, but only plain AdamW is "
                "implemented; use torch.optim.AdamW for it"
            )
    if group["weight_decay"] != 0 and not group.get("decoupled_weight_decay", True):
        raise ValueError(
            f"octavo.{OPERATION}: a group adds its weight decay to the gradient, as "
            "torch.optim.Adam does, but AdamW's is decoupled; set its weight_decay to 0"
        )


def adopted(saved: Group, own: Group) -> Group:
    """A saved group, which may be one of `torch.optim.AdamW`, in this optimizer's form."""
    group = {"seed": own["seed"], VERSION_KEY: VERSION} | saved
    if missing := {"lr", "betas", "eps", "weight_decay"} - group.keys():
        raise ValueError(
            f"octavo.{OPERATION}: a saved group lacks {sorted(missing)}, but must be of this "
            "optimizer or of torch.optim.AdamW"
        )
    check_group(group)
    return {key: group[key] for key in group if key not in _OTHER_ALGORITHMS + _KERNEL_CHOICES}


def settings_on(device: torch.device, group: Group) -> Settings:
    """A learning rate on a GPU stays there, so a captured step follows it."""
    rate = group["lr"]
    if isinstance(rate, Tensor) and rate.is_cuda and device.type == "cuda":
        rate = rate.to(device, torch.float32, non_blocking=True)
    else:
        rate = float(rate)
    beta1, beta2 = group["betas"]
    numbers = float(beta1), float(beta2), float(group["eps"]), float(group["weight_decay"])
    return rate, *numbers, int(group["seed"]) % 2**64
