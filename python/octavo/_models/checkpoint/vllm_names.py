"""What vLLM decides by a layer's name alone, so that no model's structure tells it."""

import re
from typing import Any

#: Siblings that it joins into one layer.
JOINED = (
    ("q_proj", "k_proj", "v_proj", "v_proj_current", "v_proj_delayed"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("wk", "weights_proj"),
)
#: A weight that it cuts into q, k and v.
HOLDS_QKV = r"\.(qkv_proj|c_attn|query_key_value)\.weight$"
#: Model types for which it renames `weight_scale_inv`, and then has no place for it.
WITHOUT_FP8_FORMAT = ("mistral3",)

# By the start of a model type: a pattern in a layer's name, and what vLLM has in its place.
_RENAMINGS = (
    ("", r"(?<=\D\.)q_proj$", "qkv_proj"),
    ("", r"(?<=\D\.)gate_proj$", "gate_up_proj"),
    # A language model that runs on transformers' code is named as if nothing were around it.
    ("", r"^(model\.language_model|language_model\.model)\.", "model."),
    ("blip-2", r"^vision_model", ""),
    ("falcon_h1", r"\.self_attn\.", "."),
    ("gemma3n", r"\.(per_layer_model_projection|altup_projections)", r".self_decoder.\1"),
    ("granitemoehybrid", r"\.mamba\.", ".mixer."),
    ("minicpm3", r".+\.q_a_proj$", ""),
    ("minimax_m2", r"\.block_sparse_moe\.", ".mlp."),
    ("molmo3", r".+\.(subpatch_pos_embed)\.proj$", r"vision_backbone.\1"),
    ("paddleocr_vl", r"^model\.layers", "layers"),
    ("whisper", r"\.(fc\d)$", r".mlp.\1"),
    ("whisper", r"encoder_attn\.k_proj$", "encoder_attn.kv_proj"),
    ("whisper", r"layers\.\d+", r"\g<0>.layers"),
    ("whisper", r"^model\.", "."),
    ("zaya", r"qkv_proj\.q_proj$", "qkv_proj.proj"),
)


def spellings(name: str, config: Any) -> set[str]:
    """The names by which it may look for a layer in a config's lists.

    A float layer that it doesn't find there is cast to FP8, without a scale and without a word.
    """
    names = {name}
    for model_type, pattern, replacement in _RENAMINGS:
        if config.model_type.startswith(model_type):
            names |= {re.sub(pattern, replacement, each) for each in names}
    if config.model_type == "falcon_h1" and (found := re.search(r"(\d+)\.mamba(\..+)", name)):
        names.add(f"model.{config.num_hidden_layers + int(found[1])}.mixer{found[2]}")
    return names
