"""Runs transformers' experts modules, as one of its `experts_implementation`s."""

import importlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._layers import moe
from octavo._layers.weight import Weight
from octavo._models import transformers_internals as internals
from octavo._models.convert.expert_adapters import Adapter, pass_adapters
from octavo._models.transformers_version import require_transformers
from octavo.nn._fusion import activations
from octavo.nn._fusion.scope import run_unrecorded
from octavo.nn._fusion_guards import is_watched, runs_fused

NAME = "octavo"
UNFUSED = "_octavo_apart"
"""True on experts that are not to fuse."""
REVERTED = "_octavo_reverted"

_KNOWN_OPTIONS = (
    "experts_class",
    "experts_interface",
    "has_bias",
    "has_gate",
    "has_post_expert_norm",
    "is_concatenated",
    "is_transposed",
)

# Filled by `recognize`: transformers' default gate, and the defaults of the options of
# `use_experts_implementation` that are newer than this code.
_STOCK: dict[str, object] = {}
_UNKNOWN_OPTIONS: dict[str, object] = {}


def recognize() -> None:
    # A model that holds such experts has imported it already.
    home = sys.modules.get(internals.EXPERTS)
    gate = internals.default_gate(home)
    if home is None or gate is None:
        return
    if getattr(gate, "__globals__", None) is vars(home):
        _STOCK["gate"] = gate
    for name, option in inspect.signature(home.use_experts_implementation).parameters.items():
        if name not in _KNOWN_OPTIONS:
            _UNKNOWN_OPTIONS[name] = option.default


def prepare() -> None:
    """Before any experts run in FP8. This may be a process that only unpickles them."""
    recognize()
    pass_adapters(_fp8_stacks)


def is_dispatcher(forward: Any) -> bool:
    """Whether `forward` only calls the `experts_implementation` that the config names."""
    home = sys.modules.get(internals.EXPERTS)
    if home is None or getattr(forward, "__globals__", None) is not vars(home):
        return False
    # The experts of earlier releases lack attributes that we read, and would silently stay float.
    require_transformers()
    # Quantized experts have a registry of their own.
    registry = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    return registry is home.ALL_EXPERTS_FUNCTIONS


def is_selected(module: Any) -> bool:
    """Whether the config, rather than `convert`, makes `module` run in FP8."""
    if not is_dispatcher(type(module).forward) or hasattr(module, REVERTED):
        return False
    return internals.experts_implementation(module) == NAME


def deselect(model: torch.nn.Module) -> None:
    """Takes experts out of FP8 whose config selects it. Other models may share that config."""
    for module in filter(is_selected, model.modules()):
        setattr(module, REVERTED, True)


def unknown_option(module: Any) -> str | None:
    for name, default in _UNKNOWN_OPTIONS.items():
        if getattr(module, name, default) != default:
            return name
    return None


def _has(module: Any, option: str, default: bool = False) -> bool:
    """Early releases lack some of the options."""
    return bool(getattr(module, option, default))


def has_stock_gate(module: Any) -> bool:
    """Whether each expert is down(act_fn(gate(x)) * up(x)) and nothing else."""
    return (
        internals.uses_gate(module, _STOCK.get("gate"))
        and _has(module, "has_gate", True)
        and _has(module, "is_concatenated", True)
        and not _has(module, "has_bias")
        and not _has(module, "has_post_expert_norm")
    )


def activation_of(module: Any) -> str | None:
    name: str | None = activations.name_of(getattr(module, "act_fn", None))
    return name


def _fused_activation(module: Any) -> str | None:
    """None while the fused block can't stand in for the module."""
    if getattr(module, UNFUSED, False) or not has_stock_gate(module):
        return None
    act_fn = module._modules.get("act_fn")
    return activation_of(module) if act_fn is None or not is_watched(act_fn) else None


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if _has(module, "has_gate", True) else "up_proj", "down_proj"


def is_transposed(module: Any) -> bool:
    return _has(module, "is_transposed")


def has_halves(module: Any) -> bool:
    """Whether the first weight is all of the gate's rows, then all of the up projection's."""
    return _has(module, "has_gate", True) and _has(module, "is_concatenated", True)


def _fp8_stacks(module: Any) -> tuple[str, ...]:
    """Converted and frozen experts have a `recipe`, if only None."""
    is_fp8 = hasattr(module, "recipe") or is_selected(module)
    return weight_names(module) if internals.has_gate_method(type(module)) and is_fp8 else ()


def forward(
    module: Any,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    recipe: str,
    adapters: Sequence[Adapter],
) -> Tensor:
    # Each is read once, because a parametrization computes it at each read.
    up, down = (getattr(module, name) for name in weight_names(module))
    if is_transposed(module):
        up, down = up.mT, down.mT
    return forward_with(module, up, down, x, indices, weights, recipe, adapters)


def forward_with(
    module: Any,
    up: Weight,
    down: Weight,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    recipe: str,
    adapters: Sequence[Adapter],
) -> Tensor:
    """The result has the dtype of `x`, under autocast too, as transformers' own has."""
    is_gated = _has(module, "has_gate", True)
    activation = None if adapters else _fused_activation(module)
    if runs_fused(module, activation is not None) and activation is not None:
        y = run_unrecorded(
            moe.gated_experts, x, up, down, indices, weights, activation=activation, recipe=recipe
        )
        return y.to(x.dtype)

    names = weight_names(module)
    biases = {name: getattr(module, f"{name}_bias") for name in names if _has(module, "has_bias")}

    def updates(rows: Tensor, name: str, offsets: Tensor) -> list[Tensor]:
        return [adapter(rows, offsets) for adapter in adapters if adapter.stack == name]

    def activate(rows: Tensor) -> Tensor:
        hidden: Tensor = internals.apply_gate(module, rows) if is_gated else module.act_fn(rows)
        return hidden

    def experts(rows: Tensor, offsets: Tensor) -> Tensor:
        base = moe.apply_grouped(rows, up, offsets, biases.get(names[0]), recipe)
        terms = updates(rows, names[0], offsets)
        hidden = unchanged = activate(sum(terms, base))
        later_terms = updates(hidden, names[1], offsets)
        if terms and recipe != "backward":
            # A small change would only flip a few of down's codes, so it gets a cast of its own.
            change = hidden.detach() - activate(base.detach()).detach()
            unchanged = hidden - change
            later_terms.append(moe.apply_grouped(change, down, offsets, None, recipe))
        rows = moe.apply_grouped(unchanged, down, offsets, biases.get(names[1]), recipe)
        rows = sum(later_terms, rows)
        if _has(module, "has_post_expert_norm"):
            owners = moe.experts_of_rows(offsets, rows.shape[0])
            rows = internals.apply_post_expert_norm(module, rows, owners)
        return rows

    return moe.routed(x, indices, weights, down.shape[0], experts).to(x.dtype)


def _implementation(
    self: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Sequence[Adapter] = (),
) -> Tensor:
    if hasattr(self, REVERTED):
        plain = sys.modules[internals.EXPERTS].ALL_EXPERTS_FUNCTIONS["grouped_mm"]
        y: Tensor = plain(self, hidden_states, top_k_index, top_k_weights)
        return y
    if (option := unknown_option(self)) is not None:
        raise ValueError(
            f"octavo: {type(self).__name__} sets {option}, an option of transformers that this "
            "release of Octavo doesn't know; choose another experts_implementation"
        )
    return forward(self, hidden_states, top_k_index, top_k_weights, "rowwise", adapters)


def register_experts() -> None:
    """Makes "octavo" an `experts_implementation` of transformers, with the recipe "rowwise".

    Call it before loading the model. It imports transformers. `convert` doesn't need it.
    """
    require_transformers("register_experts")
    home = importlib.import_module(internals.EXPERTS)
    prepare()
    home.ALL_EXPERTS_FUNCTIONS.register(NAME, _implementation)
