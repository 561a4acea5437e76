"""Keeps transformers from saving frozen weights as if their codes were their values."""

import sys
import weakref
from typing import Any

import torch

from octavo._convert.frozen import Frozen


def is_pretrained(model: object) -> bool:
    # A model of transformers has imported it already.
    home = sys.modules.get("transformers.modeling_utils")
    return home is not None and isinstance(model, home.PreTrainedModel)


class _SavePretrained:
    """Holds its model weakly, so that deleting the model frees its memory at once."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[object, ...]:
        return _SavePretrained, (self._model(),)

    def __call__(self, *arguments: object, **options: object) -> Any:
        model: Any = self._model()
        # Then transformers writes the adapters alone.
        if getattr(model, "_hf_peft_config_loaded", False):
            return type(model).save_pretrained(model, *arguments, **options)
        raise RuntimeError(
            "octavo.freeze: save_pretrained wouldn't record that the weights are FP8, and every "
            "reader would compute wrong numbers; call octavo.save(model, folder), and give a "
            'Trainer save_strategy="no"'
        )


def guard_saving(model: torch.nn.Module) -> None:
    for module in filter(is_pretrained, model.modules()):
        if any(isinstance(each, Frozen) for each in module.modules()):
            vars(module)["save_pretrained"] = _SavePretrained(module)
