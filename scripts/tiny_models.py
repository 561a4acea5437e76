"""A tiny model of each type that transformers has, and inputs for it, made by rule."""

import copy
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

transformers: Any = importlib.import_module("transformers")

MAX_PARAMETERS = 40_000_000
TOKENS = 8
VOCABULARY = 320

# A type's principal class is that of the first of these tasks that it has.
_TASKS = (
    *("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"),
    *("MASKED_LM", "CAUSAL_LM", "CTC", "OBJECT_DETECTION", "IMAGE_CLASSIFICATION"),
)
# The types that only hold others, and have no default for them.
_PARTS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "trocr"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "trocr"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "trocr"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
}
_LAYERS = re.compile(r"(^|_)(layers|n_layer|depth|num_blocks)$")
_TOKEN_ID = re.compile(r"token(_id|_index)?s?$|_token_id|^(pad|bos|eos|unk|mask)_(index|idx)$")


class Tiny(NamedTuple):
    model: Any
    inputs: dict[str, Tensor] | None
    """None if the model ran on none of those that were tried."""


def model_types() -> list[str]:
    return sorted(transformers.CONFIG_MAPPING.keys())


def class_names(model_type: str) -> list[str]:
    """Those that transformers' auto classes have for the type, the principal one first."""
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    tables = (*(f"MODEL_FOR_{task}_MAPPING_NAMES" for task in _TASKS), "MODEL_MAPPING_NAMES")
    found = (getattr(auto, table, {}).get(model_type) for table in tables)
    return [each if isinstance(each, str) else each[0] for each in found if each]


def model_class(model_type: str) -> Any:
    config = transformers.CONFIG_MAPPING[model_type]
    for name in class_names(model_type):
        kind: Any = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is config:
            return kind
    home = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    for name, kind in reversed(vars(home).items()):
        if getattr(kind, "config_class", None) is config and "PreTrained" not in name:
            return kind
    raise LookupError(f"{model_type} is only the config of a part")


def _sizes(width: int, level: int) -> dict[str, int]:
    """Upper limits, by patterns for a field's end. A lower level leaves more as it is."""
    counts = {
        r"(experts_per_tok(en)?|top_?k(_experts)?|selected_experts|moe_k)": 2,
        r"(n_group|topk_group|shared_experts|first_k_dense_replace|num_dense_layers)": 1,
        r"(nextn_predict_layers|mtp_layers|mtp_num_hidden_layers|kv_shared_layers)": 0,
        r"experts": 4,
        r"vocab_size(_per_layer_input)?": VOCABULARY,
        r"(feature|output|timestamp)_layers?": 1,
        r"(mamba_(d_state|chunk_size)|^chunk_size|state_size)": 16,
        r"(moe|expert)_(intermediate|ffn_hidden|hidden)_(size|dim)": 3 * width,
        r"(intermediate_size(_mlp)?|intermediate_dim|ffn?_dim|d_ff|d_inner|n_inner|mlp_dim|dff"
        r"|ffn_hidden_size|dim_feedforward|feedforward_dim)": 2 * width,
    }
    widths = {
        r"(hidden_size|hidden_dim|d_model|n_embd|embed_dim|emb_dim|embedding_(size|dim)|^dim"
        r"|(projection|output|out|projector_input)_(dim|size|dims)"
        r"|lru_width|lora_rank|conv_dim)": width,
        r"(attention_heads|key_value_heads|kv_heads|^n(um)?_heads?|^num_(key|value)_heads)": 2,
    }
    heads = {r"(^head_dim|^d_kv|^d_head|^head_size|^kv_channels)": width // 2}
    # Convolutions, whose channels depend on each other in many ways.
    channels = {r"(channels|filters|hidden_sizes|embed_dims|codebook_size|decoder_dim)": width}
    channels |= {"image_size": 224, "(max_position_embeddings|block_size)": 1024}
    return (
        counts
        | (channels if level > 2 else {})
        | (widths if level > 0 else {})
        | (heads if level > 1 else {})
    )


def _layers_to_keep(fields: dict[str, Any], count: int) -> list[int]:
    """The first of each kind, where lists tell the kinds."""
    lists = [each for each in fields.values() if isinstance(each, list) and len(each) == count]
    kinds = [repr([each[layer] for each in lists]) for layer in range(count)]
    firsts = sorted({kinds.index(kind) for kind in kinds})[:4]
    return firsts if len(firsts) > 1 else [0, 1]


def _completed(fields: dict[str, Any]) -> dict[str, Any]:
    """Fills in what some defaults leave open, and sizes that have to agree with the width."""
    if fields.get("prediction_length", 0) is None:
        fields |= {"prediction_length": 4, "context_length": 16}
    if {"expand", "head_dim", "num_heads", "n_groups"} <= fields.keys():
        inner = fields["expand"] * fields["hidden_size"]
        fields |= {"num_heads": inner // fields["head_dim"], "n_groups": 1}
    width, heads = fields.get("hidden_size"), fields.get("num_attention_heads")
    if not (isinstance(width, int) and isinstance(heads, int) and heads):
        return fields
    usual = {"num_key_value_heads": heads, "head_dim": width // heads, "pad_token_id": 0}
    usual |= {"n_routed_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    usual |= {"top_k_experts": 2, "moe_intermediate_size": 3 * width}
    fields |= {key: size for key, size in usual.items() if fields.get(key, size) is None}
    if fields.get("layer_types", ()) is None and "conv_L_cache" in fields:
        fields["layer_types"] = ["conv", "full_attention"]
    if isinstance(fields.get("mamba_d_head"), int) and "mamba_n_heads" in fields:
        inner = fields.get("mamba_d_ssm") or fields.get("mamba_expand", 2) * width
        fields["mamba_n_heads"] = inner // fields["mamba_d_head"]
    rope = fields.get("rope_parameters") or {}
    if "mrope_section" in rope or re.search(
        r"(vl|glm4v|omni|ocr).*text", fields.get("model_type", "")
    ):
        rotated = (fields.get("head_dim") or width // heads) * rope.get("partial_rotary_factor", 1)
        pairs = int(rotated) // 2
        rope["mrope_section"] = [pairs * 3 // 8, pairs * 3 // 8, pairs - pairs * 3 // 8 * 2]
    return fields


def _shrunk(fields: dict[Any, Any], sizes: dict[str, int]) -> dict[Any, Any]:
    result = dict(fields)
    for key, value in fields.items():
        limit = next((size for end, size in sizes.items() if re.search(f"{end}$", str(key))), None)
        are_integers = isinstance(value, list | tuple) and all(type(n) is int for n in value)
        if isinstance(value, dict) and result[key] is value:
            result[key] = _shrunk(value, sizes)
        elif type(value) is int and limit is not None:
            result[key] = min(value, limit)
        elif type(value) is int and value >= VOCABULARY and _TOKEN_ID.search(str(key)):
            result[key] = VOCABULARY - 1 - value % 100
        elif type(value) is int and value > 2 and _LAYERS.search(str(key)):
            kept = _layers_to_keep(fields, value)
            result[key] = len(kept)
            if "per_layer_config" in fields and key == "num_hidden_layers":
                overrides = {int(n): each for n, each in (fields["per_layer_config"] or {}).items()}
                renumbered = {n: overrides[old] for n, old in enumerate(kept) if old in overrides}
                result["per_layer_config"] = _shrunk(renumbered, sizes)
            for other, each in fields.items():
                if (
                    isinstance(each, list)
                    and len(each) == value
                    and ("layer" in other or value > 6)
                ):
                    result[other] = [each[layer] for layer in kept]
        elif are_integers and key == "depths":
            result[key] = [1] * len(value)
        elif are_integers and limit is not None and result[key] is value:
            result[key] = [min(each, limit) for each in value]
    if "stage_names" in fields and "depths" not in fields:
        for key in ("stage_names", "out_features", "out_indices"):
            result.pop(key, None)
    return _completed(result)


def _defaults(model_type: str, **parts: Any) -> dict[str, Any]:
    fields: dict[str, Any] = transformers.CONFIG_MAPPING[model_type](**parts).to_dict()
    return fields


def tiny_configs(model_type: str, width: int = 128) -> Iterator[dict[str, Any]]:
    """Candidates' fields, the smallest first. Not every one gives a model that builds or runs."""
    parts = {key: _defaults(part) for key, part in _PARTS.get(model_type, {}).items()}
    default = _defaults(model_type, **parts)
    tried = []
    for level in (3, 2, 1, 0):
        fields = _shrunk(copy.deepcopy(default), _sizes(width, level))
        if fields not in tried:
            tried.append(fields)
            yield copy.deepcopy(fields)


def _field(config: Any, *names: str, default: Any) -> Any:
    for holder in (getattr(config, "vision_config", None), config):
        for name in names:
            if value := getattr(holder, name, None):
                return value
    return default


def _candidate_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    size = _field(config, "image_size", default=64)
    height, width = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    image = (_field(config, "num_channels", default=3), height, width)
    frames = _field(config, "num_frames", "frames_per_clip", default=2)
    bins = _field(config, "num_mel_bins", "feature_size", "input_feat_per_channel", default=80)
    steps = 2 * _field(config, "max_source_positions", default=32)
    series = _field(config, "context_length", default=32)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "pixel_values": [(1, *image), (1, frames, *image)],
        "pixel_values_videos": [(1, frames, *image)],
        "input_values": [
            (1, 4000),
            (1, 1, 4000),
            (1, _field(config, "max_length", default=8), bins),
        ],
        "input_features": [(1, bins, steps), (1, 64, bins), (1, 64, 160)],
        "past_values": [(1, series, _field(config, "num_input_channels", default=1)), (1, series)],
        "inputs_embeds": [(1, TOKENS, _field(config, "hidden_size", default=128))],
    }
    ids = torch.arange(3, 3 + TOKENS)[None]
    text = {"input_ids": ids} if "input_ids" in accepted else {}
    decoder = {"decoder_input_ids": ids} if "decoder_input_ids" in accepted else {}
    if text:
        yield text | decoder
    for name in shapes:
        for shape in shapes[name] if name in accepted else ():
            if torch.Size(shape).numel() <= 2**21:
                signal = {name: torch.randn(shape)}
                yield signal | decoder
                if text:
                    yield signal | text | decoder


@torch.no_grad()
def output_of(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """The first float tensor of the result that is no loss. Some models draw random numbers."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        pending = [model(**inputs)]
    while pending:
        item = pending.pop(0)
        if isinstance(item, Tensor) and item.is_floating_point() and item.numel() > 1:
            return item
        if isinstance(item, dict | list | tuple):
            pending[:0] = item.values() if isinstance(item, dict) else item
    raise LookupError("the model gave no float tensor")


def example_inputs(model: Any) -> dict[str, Tensor] | None:
    """Keyword arguments on which the model gives finite numbers."""
    for inputs in _candidate_inputs(model):
        try:
            output = output_of(model, inputs)
        # A model rejects an input with any kind of error.
        except Exception:
            continue
        if output.isfinite().all() and output.any():
            return inputs
    return None


@torch.no_grad()
def _vary_scales(model: Any) -> None:
    """No two rows, blocks or experts have the same amax, so a misplaced scale shows."""
    for parameter in model.parameters():
        if parameter.dim() in (2, 3) and parameter.is_floating_point():
            parameter.mul_(torch.empty(*parameter.shape[:-2], 1, 1).uniform_(0.5, 1.5))
            parameter.mul_(torch.linspace(0.25, 1.5, parameter.shape[-2])[:, None])
            parameter.mul_(torch.linspace(1.5, 0.5, parameter.shape[-1]))
        elif parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


def tiny_model(model_type: str, width: int = 128, seed: int = 0) -> Tiny:
    """In float32 and `eval` mode. Raises what the first attempt raised, if none builds."""
    kind, built, failures = model_class(model_type), None, []
    for fields in tiny_configs(model_type, width):
        try:
            config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
            with torch.device("meta"):
                count = kind._from_config(copy.deepcopy(config)).num_parameters()
            if count > MAX_PARAMETERS:
                raise MemoryError(f"{model_type} still has {count:,} parameters")
            torch.manual_seed(seed)
            model = kind._from_config(config, dtype=torch.float32).eval()
        # A constructor rejects a size with any kind of error.
        except Exception as error:
            failures.append(error)
            continue
        _vary_scales(model)
        if (inputs := example_inputs(model)) is not None:
            return Tiny(model, inputs)
        built = built or Tiny(model, None)
    if built is None:
        raise failures[0]
    return built
