"""transformers' mixtures of experts, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from octavo._layers.moe import MAX_EXPERTS
from octavo._tools.bench import llama
from octavo._tools.bench.suite import Shape, ShapeError


class Sizes(NamedTuple):
    experts: int
    top: int
    """The experts that a token goes to."""
    tokens: int
    width: int
    hidden: int

    @property
    def rows(self) -> int:
        return self.tokens * self.top

    @property
    def weights_each(self) -> int:
        return 3 * self.width * self.hidden

    @property
    def operations(self) -> int:
        """The FLOPs of the routed experts, forward and backward."""
        return 3 * 2 * self.rows * self.weights_each


def sizes_of(shape: Shape) -> Sizes:
    sizes = Sizes(*shape)
    if sizes.experts > MAX_EXPERTS:
        raise ShapeError(f"there are {sizes.experts} experts, but {MAX_EXPERTS} are the most")
    if sizes.top > sizes.experts:
        raise ShapeError(f"top is {sizes.top}, but there are only {sizes.experts} experts")
    return sizes


@dataclass(frozen=True)
class Family:
    model: str
    """Whose sizes are the usual ones."""
    name: str
    """What its classes' names start with."""
    model_type: str
    block: str
    usual: Sizes
    settings: Callable[[Sizes], dict[str, Any]]

    def modeling(self) -> Any:
        return import_module(f"transformers.models.{self.model_type}.modeling_{self.model_type}")

    def config(self, sizes: Sizes, implementation: str) -> Any:
        return getattr(self.modeling(), f"{self.name}Config")(
            hidden_size=sizes.width,
            num_experts_per_tok=sizes.top,
            num_attention_heads=llama.HEADS,
            num_key_value_heads=llama.KEY_VALUE_HEADS,
            attn_implementation="sdpa",
            experts_implementation=implementation,
            **self.settings(sizes),
        )

    def build(self, part: str, config: Any, device: torch.device, *arguments: object) -> Module:
        with torch.device(device):
            module = getattr(self.modeling(), self.name + part)(config, *arguments)
        return llama.randomized(module)


MIXTRAL = Family(
    "Mixtral 8x7B",
    "Mixtral",
    "mixtral",
    "SparseMoeBlock",
    Sizes(8, 2, 16384, 4096, 14336),
    lambda sizes: {"num_local_experts": sizes.experts, "intermediate_size": sizes.hidden},
)
_QWEN = Family(
    "Qwen3-30B-A3B",
    "Qwen3Moe",
    "qwen3_moe",
    "SparseMoeBlock",
    Sizes(128, 8, 16384, 2048, 768),
    lambda sizes: {
        "num_experts": sizes.experts,
        "moe_intermediate_size": sizes.hidden,
        "norm_topk_prob": True,
    },
)
# One of its eight groups of experts, and the shared expert.
_DEEPSEEK = Family(
    "an eighth of DeepSeek-V3",
    "DeepseekV3",
    "deepseek_v3",
    "MoE",
    Sizes(32, 8, 8192, 7168, 2048),
    lambda sizes: {
        "n_routed_experts": sizes.experts,
        "moe_intermediate_size": sizes.hidden,
        "n_group": 1,
        "topk_group": 1,
    },
)
FAMILIES = (MIXTRAL, _QWEN, _DEEPSEEK)


def family_of(sizes: Sizes) -> Family:
    """The model family with this number of experts, or else Mixtral."""
    return next((each for each in FAMILIES if each.usual.experts == sizes.experts), MIXTRAL)
