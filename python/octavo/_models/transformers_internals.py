"""Every private name of transformers and peft, and their modules that have no stable API.

Each is looked up when it is called, so a release that drops one breaks a feature, not the import.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor

EXPERTS = "transformers.integrations.moe"
LOADING = "transformers.core_model_loading"
CONVERSION_MAPPING = "transformers.conversion_mapping"
QUANTIZERS = "transformers.quantizers.base"


def default_gate(experts_module: object) -> Any:
    return getattr(experts_module, "_default_apply_gate", None)


def has_gate_method(kind: type) -> bool:
    return hasattr(kind, "_apply_gate")


def uses_gate(experts: Any, gate: object) -> bool:
    return type(experts)._apply_gate is gate and "_apply_gate" not in experts.__dict__


def apply_gate(experts: Any, rows: Tensor) -> Any:
    return experts._apply_gate(rows)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_of_row: Tensor) -> Any:
    return experts._apply_post_expert_norm(rows, expert_of_row)


def experts_implementation(experts: object) -> str | None:
    return getattr(getattr(experts, "config", None), "_experts_implementation", None)


def attention_implementation(attention: object) -> str | None:
    return getattr(getattr(attention, "config", None), "_attn_implementation", None)


def enable_checkpointing(model: Any) -> None:
    """transformers 5.27 has renamed the method, and warns of the old name."""
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)()


def has_peft_adapters(model: object) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def parameter_wrapper() -> Any:
    """The class by which LoRA adapts `target_parameters`, if peft is installed."""
    try:
        return getattr(importlib.import_module("peft.tuners.lora.layer"), "ParamWrapper", None)
    except ImportError:
        return None


def updates_rows_by_b(wrapper: object) -> bool:
    """Whether each stored matrix of a stack gains B A, and not its transpose."""
    return getattr(wrapper, "_did_swap_in_out_features", False)


def from_config(kind: Any, config: object, **options: object) -> Any:
    return kind._from_config(config, **options)


def kept_in_float32(model: object, strict: bool = False) -> Sequence[str]:
    """Patterns of modules. Those that aren't `strict` hold only in a float16 model."""
    name = "_keep_in_fp32_modules_strict" if strict else "_keep_in_fp32_modules"
    return getattr(model, name, None) or ()


def ignored_if_unexpected(model: Any) -> Sequence[str]:
    return model._keys_to_ignore_on_load_unexpected or ()


def ignored_if_missing(model: Any) -> Any:
    return model._keys_to_ignore_on_load_missing


def has_weight_conversions(model: object) -> bool:
    return getattr(model, "_weight_conversions", None) is not None


def set_weight_conversions(model: Any, steps: list[Any]) -> None:
    """The renamings and rearrangements of loading, which saving reverts."""
    model._weight_conversions = steps
