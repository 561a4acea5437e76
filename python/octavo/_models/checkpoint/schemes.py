"""Reads the `quantization_config` of each kind of FP8 checkpoint."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from octavo._bridge.checks import one_of
from octavo._layers.weight import BLOCK
from octavo._models.checkpoint import config as configs
from octavo._models.checkpoint.errors import CheckpointError, about, quoted
from octavo._models.checkpoint.json_file import read_json
from octavo._models.checkpoint.source import Source
from octavo._ops.granularities import Granularity

KEY = "quantization_config"
_MODELOPT_FILE = "hf_quant_config.json"
_STRATEGIES: dict[str, Granularity] = {"tensor": "tensor", "channel": "row", "block": BLOCK}
_FLOAT_FORMATS = ("float-quantized", "naive-quantized")
_FBGEMM_BOUND = 1200.0


class Kind(NamedTuple):
    """What a layer may be."""

    granularity: Granularity
    is_static: bool
    """Whether its input has a stored scale."""
    is_tensorwise: bool = False
    """Whether its input gets one dynamic scale for all tokens."""


class Scheme(NamedTuple):
    """Which layers are FP8 is not here: the stored dtypes tell that more surely than any list."""

    method: str
    kinds: tuple[Kind, ...]
    amax_limit: float | None = None


_PRESETS = {
    "FP8": Kind("tensor", True),
    "FP8_DYNAMIC": Kind("row", False),
    "FP8_BLOCK": Kind(BLOCK, False),
}
_MODELOPT_ALGORITHMS = {
    "fp8": _PRESETS["FP8"],
    "fp8_per_channel_per_token": _PRESETS["FP8_DYNAMIC"],
    "fp8_pb_wo": _PRESETS["FP8_BLOCK"],
}


class _Object:
    """A JSON object that knows its path, for errors."""

    def __init__(self, fields: Any, path: str) -> None:
        if not isinstance(fields, dict):
            raise CheckpointError(f"{path} is {quoted(fields)}, but must be an object")
        self.fields: dict[str, Any] = fields
        self.path = path

    def has(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def inner(self, key: str) -> "_Object":
        return _Object(self.fields.get(key), f"{self.path}.{key[:100]}")

    def choice(self, key: str, allowed: tuple[Any, ...], default: Any) -> Any:
        value = self.fields[key] if self.has(key) else default
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise CheckpointError(
                f"{self.path}.{key} is {quoted(value)}, but must be {one_of(allowed)}"
            )
        return value

    def check(self, key: str, *allowed: Any) -> None:
        """For a key that may be absent."""
        self.choice(key, allowed, allowed[0])


def _fp8(settings: _Object) -> Scheme:
    settings.check("fmt", "e4m3", "float8_e4m3fn")
    settings.check("weight_block_size", None, list(BLOCK))
    is_static = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    by_block, by_tensor = Kind(BLOCK, is_static), Kind("tensor", is_static)
    if "weight_block_size" not in settings.fields:
        # Then transformers takes blocks, and vLLM one scale.
        return Scheme("fp8", (by_tensor, by_block))
    return Scheme("fp8", (by_block if settings.has("weight_block_size") else by_tensor,))


def _fbgemm(settings: _Object) -> Scheme:
    bound = settings.fields.get("activation_scale_ub", _FBGEMM_BOUND)
    if bound is None:
        bound = math.inf
    if type(bound) not in (int, float) or not bound >= 2.0**-126:
        raise CheckpointError(
            f"{KEY}.activation_scale_ub is {quoted(bound)}, but must be a positive number"
        )
    return Scheme("fbgemm_fp8", (Kind("row", False),), float(bound) if bound < 2.0**127 else None)


def _modelopt(settings: _Object) -> Scheme:
    holder = settings.inner("quantization") if settings.has("quantization") else settings
    algorithm = holder.choice("quant_algo", tuple(_MODELOPT_ALGORITHMS), "")
    return Scheme("modelopt", (_MODELOPT_ALGORITHMS[algorithm],))


def _fp8_arguments(group: _Object, key: str) -> _Object:
    arguments = group.inner(key)
    arguments.choice("type", ("float",), "int")
    arguments.check("num_bits", 8)
    arguments.check("symmetric", True)
    return arguments


def _granularity(weights: _Object) -> Granularity:
    # Without a strategy, the package goes by the size of a group.
    usual = "tensor" if weights.choice("group_size", (None, -1), None) is None else "channel"
    strategy = weights.choice("strategy", tuple(_STRATEGIES), usual)
    if strategy == "block":
        weights.check("block_structure", list(BLOCK), "128x128")
    return _STRATEGIES[strategy]


def _kind(groups: _Object, name: str) -> Kind | None:
    """None for a group that leaves weights as they are."""
    if isinstance(groups.fields[name], list):
        if name.upper() not in _PRESETS:
            raise CheckpointError(
                f"{groups.path}.{name[:100]} is a preset, but not {one_of(tuple(_PRESETS))}"
            )
        return _PRESETS[name.upper()]
    group = groups.inner(name)
    if not group.has("weights"):
        return None
    group.check("format", *_FLOAT_FORMATS)
    granularity = _granularity(_fp8_arguments(group, "weights"))
    if not group.has("input_activations"):
        return Kind(granularity, False)
    inputs = _fp8_arguments(group, "input_activations")
    is_dynamic = inputs.choice("dynamic", (False, True), False)
    is_tensorwise = granularity == inputs.fields.get("strategy") == "tensor" and is_dynamic
    return Kind(granularity, not is_dynamic, is_tensorwise)


def _compressed_tensors(settings: _Object) -> Scheme:
    settings.check("format", *_FLOAT_FORMATS, "mixed-precision")
    if settings.fields.get("sparsity_config"):
        settings.inner("sparsity_config").check("format", "dense")
    if settings.fields.get("transform_config"):
        raise CheckpointError(f"{KEY} has a transform_config, but Octavo rotates no inputs")
    groups = settings.inner("config_groups")
    kinds = dict.fromkeys(filter(None, (_kind(groups, name) for name in groups.fields)))
    if not kinds:
        raise CheckpointError(f"{groups.path} quantizes no weights")
    return Scheme("compressed-tensors", tuple(kinds))


_READERS = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}


def take_settings(config: dict[str, Any]) -> Any:
    """Removes them from a config's fields, from any of the places where they may be."""
    holders = [config, *(each for each in config.values() if isinstance(each, dict))]
    found = [holder.pop(key, None) for holder in holders for key in (KEY, "compression_config")]
    return next((each for each in found if each is not None), None)


def find_settings(source: Source, config: dict[str, Any]) -> tuple[Path, Any]:
    """Takes them from the config, or else from ModelOpt's own file. Also says which file it was."""
    settings = take_settings(config)
    if settings is None and (path := source.file(_MODELOPT_FILE)).exists():
        with about(path):
            return path, read_json(path, configs.MAX_BYTES)
    return source.file(configs.FILE_NAME), settings


def read_scheme(settings: Any) -> Scheme:
    outer = _Object(settings, KEY)
    # ModelOpt's own file, and the configs of its early releases, name no method.
    usual = "modelopt" if outer.has("quantization") or outer.has("quant_algo") else ""
    return _READERS[outer.choice("quant_method", tuple(_READERS), usual)](outer)
