"""Finds the modules that keep their experts' weights in stacks, and tells their sizes."""

from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from octavo._layers import moe
from octavo._models import transformers_internals as internals
from octavo._models.convert import dispatched
from octavo.nn import _plain_experts

OWN_KINDS = (_plain_experts.GroupedLinear, _plain_experts.GatedExperts)
_CONFIG_NAMES_OF_TOP_K = ("num_experts_per_tok", "top_k_experts")
# A longer list of modules is no block with a router, and searching it would take quadratic time.
_MAX_SIBLINGS = 32


class Stack(NamedTuple):
    experts: int
    in_features: int
    out_features: int
    """Of a grouped layer, or the hidden width of experts."""
    is_gated: bool = False
    experts_per_token: int = 1


def _holds(module: torch.nn.Module, name: str) -> bool:
    """Whether the tensor is the module's own, rather than one that a wrapper forwards."""
    is_tensor = isinstance(module._parameters.get(name, vars(module).get(name)), torch.Tensor)
    return is_tensor or parametrize.is_parametrized(module, name)


def is_stack(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or not _holds(module, "down_proj"):
        return isinstance(module, OWN_KINDS)
    return _holds(module, "gate_up_proj") or (
        "has_gate" in vars(module) and _holds(module, "up_proj")
    )


def _experts_per_token(module: torch.nn.Module, parent: torch.nn.Module | None) -> int:
    """The top-k of a sibling router or of the config. Otherwise 1, which gains least."""
    neighbours = [module] if parent is None else [parent, *islice(parent.children(), _MAX_SIBLINGS)]
    config = getattr(module, "config", None)
    counts = [getattr(neighbour, "top_k", None) for neighbour in neighbours]
    counts += [getattr(config, name, None) for name in _CONFIG_NAMES_OF_TOP_K]
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


def _whole_shape(weight: torch.Tensor) -> torch.Size:
    """Between passes, DeepSpeed's ZeRO-3 leaves a parameter empty and notes its shape."""
    return torch.Size(getattr(weight, "ds_shape", weight.shape))


@torch.no_grad()
def _sizes_from_weights(module: Any) -> Stack:
    is_gated = _holds(module, "gate_up_proj")
    up = _whole_shape(module.gate_up_proj if is_gated else module.up_proj)
    down = _whole_shape(module.down_proj)
    if len(up) != 3 or len(down) != 3:
        return Stack(0, 0, 0)
    experts, features, hidden_features = down
    # Experts without `is_transposed` are gated, so their shapes show the layout.
    if getattr(module, "is_transposed", up[1] == down[2]):
        features, hidden_features = hidden_features, features
    return Stack(experts, features, hidden_features, is_gated)


def sizes(module: torch.nn.Module, parent: torch.nn.Module | None) -> Stack:
    """All are zero if the weights don't tell them, as when they are sharded into flat pieces."""
    if isinstance(module, _plain_experts.GroupedLinear):
        return Stack(module.groups, module.in_features, module.out_features)
    if isinstance(module, _plain_experts.GatedExperts):
        stack = Stack(module.experts, module.features, module.hidden_features, is_gated=True)
    else:
        stack = _sizes_from_weights(module)
    return stack._replace(experts_per_token=min(_experts_per_token(module, parent), stack.experts))


def has_expected_forward(module: torch.nn.Module) -> bool:
    forward = type(module).forward
    return dispatched.is_dispatcher(forward) or any(forward is kind.forward for kind in OWN_KINDS)


def obstacle(module: torch.nn.Module) -> str | None:
    """Why experts with an expected forward can't be converted, if so."""
    stack = sizes(module, None)
    if not (stack.experts and stack.in_features and stack.out_features):
        return "without whole stacks of weights"
    if stack.experts > moe.MAX_EXPERTS:
        return f"with more than {moe.MAX_EXPERTS} experts"
    dispatched.recognize()
    if not isinstance(module, OWN_KINDS) and (option := dispatched.unknown_option(module)):
        return f"with the unknown option {option}"
    return None


def would_fuse(module: Any, stack: Stack, fuse: bool) -> bool:
    """Ignores hooks: they come and go, so each call checks for them."""
    if not stack.is_gated or not moe.can_fuse_experts(stack.in_features, stack.out_features):
        return False
    if isinstance(module, _plain_experts.GatedExperts):
        return True
    dispatched.recognize()
    act_fn = module._modules.get("act_fn")
    return (
        fuse
        and internals.has_gate_method(type(module))
        and dispatched.has_stock_gate(module)
        and dispatched.activation_of(module) is not None
        and (act_fn is None or "forward" not in vars(act_fn))
    )


def set_fused(module: torch.nn.Module, fuse: bool) -> None:
    if fuse:
        vars(module).pop(dispatched.UNFUSED, None)
    elif not isinstance(module, OWN_KINDS):
        setattr(module, dispatched.UNFUSED, True)
