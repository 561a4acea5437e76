"""The models whose whole training steps are timed, with their batches."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from octavo._tools.bench.suite import Shape


@dataclass(frozen=True)
class Workload:
    fields: Mapping[str, Any]
    """Of a config.json."""
    shape: Shape
    """The batch, and the length of its sequences."""
    lora_rank: int | None = None
    """Of an adapter on every linear layer but the head."""
    is_checkpointed: bool = False
    optimizer: str = "torch"
    """Octavo's, unless others are asked for. Peers always take PyTorch's."""
    stays_damped: bool = False
    """Whether it is timed as it was checked, which spreads its tokens evenly over the experts."""

    @property
    def tokens(self) -> int:
        return math.prod(self.shape)

    def with_fields(self, **fields: object) -> "Workload":
        return replace(self, fields={**self.fields, **fields})


def _fields(
    kind: str, widths: Shape, layers: int, heads: Shape, vocabulary: int, **others: object
) -> dict[str, Any]:
    return {
        "model_type": kind,
        **dict(zip(("hidden_size", "intermediate_size"), widths, strict=True)),
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
        **others,
    }


_UNTIED: dict[str, Any] = {"tie_word_embeddings": False}
_LLAMA_8B = _fields("llama", (4096, 14336), 32, (32, 8, 128), 128256, **_UNTIED)
_QWEN_4B = _fields("qwen3", (2560, 9728), 36, (32, 8, 128), 151936)
_EXPERTS: dict[str, Any] = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
# The first six layers of Qwen3-30B-A3B.
_MIXTURE = _fields("qwen3_moe", (2048, 6144), 6, (32, 4, 128), 151936, **_EXPERTS)

PUBLISHED = {
    "llama-3-8b": Workload(_LLAMA_8B, (1, 8192)),
    "qwen2.5-7b": Workload(
        _fields("qwen2", (3584, 18944), 28, (28, 4, 128), 152064, **_UNTIED), (8, 1024)
    ),
    "llama-3.2-1b": Workload(_fields("llama", (2048, 8192), 16, (32, 8, 64), 128256), (4, 2048)),
    "qwen3-4b": Workload(_QWEN_4B, (2, 2048)),
    "phi-4-mini": Workload(
        _fields("phi3", (3072, 8192), 32, (24, 8, 128), 200064, partial_rotary_factor=0.75),
        (2, 2048),
    ),
    "gemma-3-1b": Workload(
        _fields("gemma3_text", (1152, 6912), 26, (4, 1, 256), 262144, sliding_window=512), (4, 2048)
    ),
    "qwen3-0.6b": Workload(_fields("qwen3", (1024, 3072), 28, (16, 8, 128), 151936), (4, 2048)),
    "mixture": Workload(_MIXTURE, (4, 2048)),
    "balanced-mixture": Workload(_MIXTURE, (4, 2048), stays_damped=True),
    "llama-3-8b-lora": Workload(_LLAMA_8B, (2, 2048), lora_rank=16),
    "qwen3-4b-lora": Workload(_QWEN_4B, (2, 2048), lora_rank=16),
    "qwen2.5-14b": Workload(
        _fields("qwen2", (5120, 13824), 48, (40, 8, 128), 152064, **_UNTIED),
        (1, 4096),
        is_checkpointed=True,
        optimizer="octavo-in-backward",
    ),
}

_TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "sliding_window": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}


def shrunk(workload: Workload) -> Workload:
    """The same architecture at sizes that a CPU emulates quickly."""
    sizes = {name: size for name, size in _TINY.items() if name in workload.fields}
    return workload.with_fields(**sizes, pad_token_id=None, bos_token_id=None, eos_token_id=None)
