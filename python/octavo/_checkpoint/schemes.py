"""Reads the `quantization_config` of the three kinds of FP8 checkpoint."""

import math
from typing import Any, NamedTuple

from octavo._checkpoint.errors import CheckpointError, quoted
from octavo._checks import one_of
from octavo._granularity import Granularity
from octavo._weight import BLOCK

KEY = "quantization_config"
_STRATEGIES: dict[str, Granularity] = {"tensor": "tensor", "channel": "row", "block": BLOCK}
# Their granularity, and whether their inputs have static scales.
_PRESETS: dict[str, tuple[Granularity, bool]] = {
    "FP8": ("tensor", True),
    "FP8_DYNAMIC": ("row", False),
    "FP8_BLOCK": (BLOCK, False),
}
_FBGEMM_BOUND = 1200.0


class Scheme(NamedTuple):
    """Which layers are FP8 is not here: the stored dtypes tell that more surely than any list."""

    method: str
    kinds: tuple[tuple[Granularity, bool], ...]
    """What a layer may be: its weight's granularity, and whether its input has a static scale."""
    amax_limit: float | None = None


def _choice(fields: dict[str, Any], key: str, allowed: tuple[Any, ...], where: str = KEY) -> Any:
    """The first of `allowed` is the default."""
    value = fields.get(key)
    value = value.lower() if isinstance(value, str) else allowed[0] if value is None else value
    if value not in allowed:
        raise CheckpointError(f"{where}.{key} is {quoted(value)}, but must be {one_of(allowed)}")
    return value


def _object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} is {quoted(value)}, but must be an object")
    return value


def _fp8(fields: dict[str, Any]) -> Scheme:
    _choice(fields, "fmt", ("e4m3", "float8_e4m3fn"))
    block = _choice(fields, "weight_block_size", (None, list(BLOCK)))
    is_static = _choice(fields, "activation_scheme", ("dynamic", "static")) == "static"
    # Without the key, transformers takes blocks and vLLM one scale.
    either: tuple[Granularity, ...] = (
        ("tensor",) if "weight_block_size" in fields else ("tensor", BLOCK)
    )
    return Scheme("fp8", tuple((each, is_static) for each in ((BLOCK,) if block else either)))


def _fbgemm(fields: dict[str, Any]) -> Scheme:
    bound = fields.get("activation_scale_ub", _FBGEMM_BOUND)
    if bound is not None and (
        type(bound) not in (int, float) or not 2.0**-126 <= bound <= math.inf
    ):
        raise CheckpointError(
            f"{KEY}.activation_scale_ub is {quoted(bound)}, but must be a positive number"
        )
    return Scheme(
        "fbgemm_fp8", (("row", False),), float(bound) if bound and bound < 2.0**127 else None
    )


def _fp8_arguments(value: Any, where: str) -> dict[str, Any]:
    fields = _object(value, where)
    _choice({"type": "int", **fields}, "type", ("float",), where)
    _choice(fields, "num_bits", (8,), where)
    _choice(fields, "symmetric", (True,), where)
    return fields


def _group(name: str, group: Any) -> tuple[Granularity, bool] | None:
    """None for one that leaves weights as they are."""
    where = f"{KEY}.config_groups.{name[:100]}"
    if isinstance(group, list):
        if name.upper() not in _PRESETS:
            raise CheckpointError(f"{where} is a preset, but not {one_of(tuple(_PRESETS))}")
        return _PRESETS[name.upper()]
    if _object(group, where).get("weights") is None:
        return None
    _choice(group, "format", ("float-quantized", "naive-quantized"), where)
    weights = _fp8_arguments(group["weights"], f"{where}.weights")
    # The package's own default, which follows from the size of a group.
    usual = {None: "tensor", -1: "channel"}.get(
        _choice(weights, "group_size", (None, -1), f"{where}.weights")
    )
    strategy = _choice(
        {"strategy": weights.get("strategy") or usual},
        "strategy",
        tuple(_STRATEGIES),
        f"{where}.weights",
    )
    if strategy == "block":
        _choice(weights, "block_structure", (list(BLOCK), "128x128"), f"{where}.weights")
    if group.get("input_activations") is None:
        return _STRATEGIES[strategy], False
    inputs = _fp8_arguments(group["input_activations"], f"{where}.input_activations")
    return _STRATEGIES[strategy], not _choice(
        inputs, "dynamic", (False, True), f"{where}.input_activations"
    )


def _compressed_tensors(fields: dict[str, Any]) -> Scheme:
    _choice(fields, "format", ("float-quantized", "naive-quantized", "mixed-precision"))
    sparsity = _object(fields.get("sparsity_config") or {}, f"{KEY}.sparsity_config")
    _choice(sparsity, "format", ("dense",), f"{KEY}.sparsity_config")
    if fields.get("transform_config"):
        raise CheckpointError(f"{KEY} has a transform_config, but Octavo rotates no inputs")
    groups = _object(fields.get("config_groups"), f"{KEY}.config_groups")
    kinds = tuple(filter(None, (_group(name, group) for name, group in groups.items())))
    if not kinds:
        raise CheckpointError(f"{KEY}.config_groups quantizes no weights")
    return Scheme("compressed-tensors", tuple(dict.fromkeys(kinds)))


_READERS = {"compressed-tensors": _compressed_tensors, "fp8": _fp8, "fbgemm_fp8": _fbgemm}


def take_settings(config: dict[str, Any]) -> Any:
    """Removes them from a config's fields, from any of the places where they may be."""
    holders = [config, *(each for each in config.values() if isinstance(each, dict))]
    found = [holder.pop(key, None) for holder in holders for key in (KEY, "compression_config")]
    return next((each for each in found if each is not None), None)


def read_scheme(settings: Any) -> Scheme:
    if settings is None:
        raise CheckpointError(
            f"it has no {KEY}, so this is no FP8 checkpoint; load it with transformers and call "
            "octavo.freeze, or run `octavo quantize` on it"
        )
    fields = _object(settings, KEY)
    method = _choice(
        {"quant_method": fields.get("quant_method") or ""}, "quant_method", tuple(_READERS)
    )
    return _READERS[method](fields)
