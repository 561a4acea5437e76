"""Keeps other libraries from saving frozen codes beside a config that calls them float weights.

A layer doesn't know its parents, and may get new ones, so the check is on the savers' classes. It
changes nothing for a model without frozen layers.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

from octavo._models import transformers_internals as internals
from octavo.nn._fusion_guards import is_frozen

_TRANSFORMERS = "transformers.modeling_utils"
#: By their modules, the classes whose `save_pretrained` writes a config and a `state_dict`.
_MODEL_CLASSES = {
    _TRANSFORMERS: "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}


def _is_model_of(home: str, model: object) -> bool:
    # Such a model has imported its class already.
    return isinstance(model, getattr(sys.modules.get(home), _MODEL_CLASSES[home], ()))


def is_pretrained(model: object) -> bool:
    return _is_model_of(_TRANSFORMERS, model)


def is_saver(model: object) -> bool:
    return any(_is_model_of(home, model) for home in _MODEL_CLASSES)


def _refuse_frozen(operation: str, model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        if is_frozen(layer):
            raise RuntimeError(
                f"octavo.freeze: {operation} wouldn't record that {name} is frozen in FP8, and "
                "every reader would compute wrong numbers; call octavo.save(model, folder), or "
                'octavo.unfreeze(model) first, and give a Trainer save_strategy="no"'
            )


def _check_save_pretrained(model: object, /, *_: object, **__: object) -> None:
    writes_only_adapters = internals.has_peft_adapters(model) and is_pretrained(model)
    if isinstance(model, torch.nn.Module) and not writes_only_adapters:
        _refuse_frozen("save_pretrained", model)


def _check_save_model(_: object, /, model: torch.nn.Module, *__: object, **___: object) -> None:
    """It writes the files that `from_pretrained` reads beside a config."""
    for module in model.modules():
        if is_saver(module):
            _refuse_frozen("Accelerator.save_model", module)


@functools.cache
def _check_before(home: str, kind: str, name: str, check: Callable[..., None]) -> None:
    saver = getattr(importlib.import_module(home), kind)
    method = getattr(saver, name)

    @functools.wraps(method)
    def checked(*arguments: object, **options: object) -> Any:
        check(*arguments, **options)
        return method(*arguments, **options)

    setattr(saver, name, checked)


_is_installed = functools.cache(importlib.util.find_spec)


def _guard_imported(*_: object) -> None:
    # Slicing a ModuleList registers its children again, in the middle of a forward pass.
    if torch.compiler.is_compiling():
        return
    for home, kind in _MODEL_CLASSES.items():
        if hasattr(sys.modules.get(home), kind):
            _check_before(home, kind, "save_pretrained", _check_save_pretrained)
            if _is_installed("accelerate"):
                _check_before("accelerate", "Accelerator", "save_model", _check_save_model)


@functools.cache
def guard_saving() -> None:
    """A library that is imported later is guarded when it builds a model."""
    _guard_imported()
    torch.nn.modules.module.register_module_module_registration_hook(_guard_imported)
