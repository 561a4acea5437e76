"""What sets one of transformers' decoder layers apart, besides its width and that of its MLP."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Architecture:
    family: str
    """How the names of its classes start."""
    heads: int
    key_value_heads: int
    head_size: int | None = None
    """By default the heads share out the width."""
    window: int | None = None
    """Of sliding attention, which every layer then has."""
    norm_weight_offset: float = 0.0
    """What its norms add to their weights."""
    config_class: str = "Config"
    settings: Mapping[str, object] = field(default_factory=dict)

    def attention_weights(self, width: int) -> int:
        return 2 * width * (self.heads + self.key_value_heads) * self._head_size(width)

    def member(self, name: str) -> Any:
        """A class of the family, such as its "DecoderLayer"."""
        folder = self.family.lower()
        module = import_module(f"transformers.models.{folder}.modeling_{folder}")
        return getattr(module, self.family + name)

    def config(self, length: int, width: int, hidden: int) -> Any:
        return self.member(self.config_class)(
            hidden_size=width,
            intermediate_size=hidden,
            num_attention_heads=self.heads,
            num_key_value_heads=self.key_value_heads,
            head_dim=self._head_size(width),
            max_position_embeddings=length,
            attn_implementation="sdpa",
            **({} if self.window is None else {"sliding_window": self.window}),
            **self.settings,
        )

    def _head_size(self, width: int) -> int:
        return self.head_size or width // self.heads
