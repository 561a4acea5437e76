"""Finds the modules that keep their experts' weights in stacks, and tells their sizes."""

from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from octavo import _experts, _plain_experts
from octavo._bypass import is_unmodified
from octavo._convert import dispatched

OWN_KINDS = (_plain_experts.GroupedLinear, _plain_experts.GatedExperts)
_CONFIG_NAMES_OF_TOP_K = ("num_experts_per_tok", "top_k_experts")


class Stack(NamedTuple):
    experts: int
    in_features: int
    out_features: int
    """Of a grouped layer, or the hidden width of experts."""
    is_gated: bool = False
    experts_per_token: int = 1


def _holds(module: torch.nn.Module, name: str) -> bool:
    """A wrapper that only passes attributes on does not."""
    is_tensor = isinstance(module._parameters.get(name, vars(module).get(name)), torch.Tensor)
    return is_tensor or parametrize.is_parametrized(module, name)


def is_stack(module: torch.nn.Module) -> bool:
    if not _holds(module, "down_proj"):
        return isinstance(module, OWN_KINDS)
    return _holds(module, "gate_up_proj") or (
        "has_gate" in vars(module) and _holds(module, "up_proj")
    )


def _experts_per_token(module: torch.nn.Module, parent: torch.nn.Module | None) -> int:
    """As a router beside the experts or their config has it. Otherwise 1, which gains least."""
    neighbours = [module] if parent is None else [parent, *parent.children()]
    config = getattr(module, "config", None)
    counts = [getattr(neighbour, "top_k", None) for neighbour in neighbours]
    counts += [getattr(config, name, None) for name in _CONFIG_NAMES_OF_TOP_K]
    return next((count for count in counts if isinstance(count, int) and count > 0), 1)


@torch.no_grad()
def _sizes_from_weights(module: Any) -> Stack:
    is_gated = _holds(module, "gate_up_proj")
    up, down = (module.gate_up_proj if is_gated else module.up_proj).shape, module.down_proj.shape
    if len(up) != 3 or len(down) != 3:
        return Stack(0, 0, 0)
    experts, features, hidden_features = down
    # Experts that don't say how they lie are gated, and then their shapes tell.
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
    if stack.experts > _experts.MOST_EXPERTS:
        return f"with more than {_experts.MOST_EXPERTS} experts"
    dispatched.recognize()
    if not isinstance(module, OWN_KINDS) and (option := dispatched.unknown_option(module)):
        return f"with the unknown option {option}"
    return None


def would_fuse(module: Any, stack: Stack, fuse: bool) -> bool:
    """Hooks play no part in this: they come and go, and each call looks for them."""
    if not stack.is_gated or not _experts.can_fuse_experts(stack.in_features, stack.out_features):
        return False
    if isinstance(module, _plain_experts.GatedExperts):
        return True
    dispatched.recognize()
    act_fn = module._modules.get("act_fn")
    return (
        fuse
        and hasattr(type(module), "_apply_gate")
        and dispatched.has_stock_gate(module)
        and dispatched.activation_of(module) is not None
        and (act_fn is None or is_unmodified(act_fn))
    )


def set_fused(module: torch.nn.Module, fuse: bool) -> None:
    if fuse:
        vars(module).pop(dispatched.APART, None)
    elif not isinstance(module, OWN_KINDS):
        setattr(module, dispatched.APART, True)
