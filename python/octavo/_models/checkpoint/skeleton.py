"""Builds a transformers model without weights, from the library's own code alone."""

import copy
import importlib.util
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from octavo._models import transformers_internals as internals
from octavo._models.checkpoint.config import named_dtype, read_config
from octavo._models.checkpoint.errors import CheckpointError, first_sentence
from octavo._models.checkpoint.isolation import constructing
from octavo._models.transformers_version import IMPORT_LOCK, import_transformers

AttentionImplementation = str | dict[str, str] | None
# Any other may be a kernel that transformers fetches from the hub.
_BUILT_IN_ATTENTION = (None, "eager", "sdpa", "flex_attention")


@contextmanager
def quietly() -> Iterator[None]:
    """Mutes the libraries' remarks on tokens, retries and the like. For commands: it is global."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


def _architectures(home: Any, names: object) -> Iterator[Any]:
    """The classes that a module of transformers has for a config's "architectures"."""
    for name in names if isinstance(names, list) else ():
        try:
            kind = getattr(home, str(name), None)
        except ImportError as error:
            raise CheckpointError(f"transformers lacks it ({first_sentence(error)})") from error
        if isinstance(kind, type) and getattr(kind, "config_class", None) is not None:
            yield kind


def with_known_type(fields: dict[str, Any]) -> dict[str, Any]:
    """A config's fields, with the "model_type" under which transformers has the model."""
    transformers, kind = import_transformers(), fields["model_type"]
    if kind in transformers.CONFIG_MAPPING:
        return fields
    for model_class in _architectures(transformers, fields.get("architectures")):
        if model_class.config_class.model_type in transformers.CONFIG_MAPPING:
            return fields | {"model_type": model_class.config_class.model_type}
    raise CheckpointError(
        f"transformers {transformers.__version__} has no model type '{kind[:100]}', and a "
        "model's own code is never run; build the model yourself, for octavo.advise or freeze"
    )


def config_class(fields: dict[str, Any]) -> Any:
    with IMPORT_LOCK:
        return import_transformers().CONFIG_MAPPING[with_known_type(fields)["model_type"]]


def _config_for(fields: dict[str, Any]) -> Any:
    fields = copy.deepcopy(with_known_type(fields))
    # As AutoConfig has it: Mistral's own class would ignore which layers have a sliding window.
    if fields["model_type"] == "mistral" and "layer_types" in fields:
        names = [name.replace("Mistral", "Ministral") for name in fields.get("architectures") or ()]
        fields |= {"model_type": "ministral", "architectures": names}
    return config_class(fields).from_dict(fields)


def _set_dtype(config: Any, dtype: torch.dtype | None) -> None:
    config.dtype = dtype
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            _set_dtype(inner, dtype)


def _model_for(config: Any, **options: object) -> Any:
    """The architecture that the config names, or else its language model, or else its bare one."""
    transformers = import_transformers()
    homes = ["transformers"]
    # transformers doesn't export the classes of some parts, such as Dia's encoder.
    modeling = type(config).__module__.replace(".configuration_", ".modeling_")
    if config.architectures and importlib.util.find_spec(modeling):
        homes.append(modeling)
    for home in map(importlib.import_module, homes):
        for kind in _architectures(home, config.architectures):
            if kind.config_class is type(config):
                return internals.from_config(kind, config, **options)
    choices = [
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_MAPPING, transformers.AutoModel),
    ]
    if getattr(config, "is_encoder_decoder", False):
        mapping = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
        choices.insert(0, (mapping, transformers.AutoModelForSeq2SeqLM))
    for mapping, auto_class in choices:
        if type(config) in mapping:
            return auto_class.from_config(config, trust_remote_code=False, **options)
    raise CheckpointError('its "architectures" names no model that transformers has for it')


def build_model(
    fields: dict[str, Any],
    dtype: torch.dtype | None = None,
    attn_implementation: AttentionImplementation = None,
) -> torch.nn.Module:
    """On the meta device, in the config's dtype unless one is given."""
    dtype = dtype or named_dtype(fields) or torch.float32
    options = {} if attn_implementation is None else {"attn_implementation": attn_implementation}
    try:
        with constructing(dtype, attn_implementation in _BUILT_IN_ATTENTION):
            config = _config_for(fields)
            # transformers would make a config's dtype the default one of every thread.
            _set_dtype(config, None)
            model: torch.nn.Module = _model_for(config, **options)
    except CheckpointError:
        raise
    # A wrong value fails wherever a constructor first uses it, with any kind of error.
    except Exception as error:
        given = f" with attn_implementation={attn_implementation!r}" if options else ""
        raise CheckpointError(
            f"transformers can't build it{given} ({first_sentence(error)})"
        ) from error
    for module in model.modules():
        if isinstance(module, import_transformers().PreTrainedModel):
            _set_dtype(module.config, dtype)
    for parameter in model.parameters():
        # The legacy `torch.Tensor(size)` heeds neither the thread's device nor its dtype.
        if not parameter.is_meta and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return model


def build_skeleton(source: str, dtype: torch.dtype | None = None) -> torch.nn.Module:
    """The model of a config's file, its folder or a name on the hub, on the meta device."""
    try:
        import_transformers()
    except ImportError as error:
        raise CheckpointError(f"{error}, or use --shape") from error
    with quietly():
        model = build_model(read_config(source), dtype)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module.weight.numel() == 0:
            raise CheckpointError(f"it gives {name} a width of 0")
    return model
