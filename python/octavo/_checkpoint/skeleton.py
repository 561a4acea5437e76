"""Builds a transformers model without weights, from the library's own code alone."""

import importlib.util
import itertools
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from octavo._checkpoint.config import read_config
from octavo._checkpoint.errors import CheckpointError, first_sentence

MOST_MODULES = 50_000


@contextmanager
def _quietly() -> Iterator[None]:
    """The libraries' remarks on tokens, retries and the like have no bearing on shapes."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


@contextmanager
def _within_bounds() -> Iterator[None]:
    """Allocates no tensor, builds only so many modules, and fetches nothing that a config names."""
    built = itertools.count(1)

    def count(*_: object) -> None:
        if next(built) > MOST_MODULES:
            raise CheckpointError(f"its model has more than {MOST_MODULES} modules")

    with (
        torch.device("meta"),
        torch.nn.modules.module.register_module_module_registration_hook(count),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
    ):
        yield


def _model_for(transformers: Any, config: Any, **options: object) -> Any:
    """The architecture that the config names, or else its language model, or else its bare one."""
    for name in config.architectures or ():
        kind: Any = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config):
            return kind._from_config(config, **options)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=False, **options
        )
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.AutoModel.from_config(config, trust_remote_code=False, **options)
    raise CheckpointError('its "architectures" names no model that transformers has for it')


def build_model(fields: dict[str, Any], dtype: torch.dtype | None = None) -> torch.nn.Module:
    """On the meta device."""
    transformers: Any = importlib.import_module("transformers")
    kind = fields["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"transformers {transformers.__version__} has no model type '{kind[:100]}', and a "
            "model's own code is never run; build the model yourself, for octavo.advise or freeze"
        )
    try:
        with _quietly(), _within_bounds():
            config = transformers.CONFIG_MAPPING[kind].from_dict(fields)
            options = {} if dtype is None else {"dtype": dtype}
            model: torch.nn.Module = _model_for(transformers, config, **options)
    except CheckpointError:
        raise
    # A wrong value fails wherever a constructor first uses it, with any kind of error.
    except Exception as error:
        raise CheckpointError(f"transformers can't build it ({first_sentence(error)})") from error
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module.weight.numel() == 0:
            raise CheckpointError(f"it gives {name} a width of 0")
    return model


def build_skeleton(source: str) -> torch.nn.Module:
    """The model of a config's file, its folder or a name on the hub, on the meta device."""
    if importlib.util.find_spec("transformers") is None:
        raise CheckpointError("reading a config needs transformers; install it, or use --shape")
    with _quietly():
        return build_model(read_config(source))
