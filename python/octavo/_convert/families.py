"""The models whose layers can be fused, by the names of their classes. Nothing is imported."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from octavo._bypass import KNOWN_FORWARDS

# What follows the prefix in each class's name.
LAYER, ATTENTION, MLP, NORM = "DecoderLayer", "Attention", "MLP", "RMSNorm"


class Family(NamedTuple):
    """Classes that are built and called as Llama's are, and whose names share a prefix."""

    module: str
    prefix: str
    epsilon: str = "variance_epsilon"
    """The attribute in which the norm keeps it."""
    weight_offset: float = 0.0
    """What the norm adds to its weight."""
    blocks: tuple[str, ...] = (ATTENTION, MLP)
    """Those of the two that it has in Llama's form."""


FAMILIES = (
    Family("transformers.models.llama.modeling_llama", "Llama"),
    Family("transformers.models.mistral.modeling_mistral", "Mistral"),
    Family("transformers.models.qwen2.modeling_qwen2", "Qwen2"),
    Family("transformers.models.qwen3.modeling_qwen3", "Qwen3"),
    Family("transformers.models.gemma.modeling_gemma", "Gemma", epsilon="eps", weight_offset=1.0),
    Family("transformers.models.mixtral.modeling_mixtral", "Mixtral", blocks=(ATTENTION,)),
    Family("transformers.models.qwen2_moe.modeling_qwen2_moe", "Qwen2Moe"),
    Family("transformers.models.qwen3_moe.modeling_qwen3_moe", "Qwen3Moe"),
    Family("transformers.models.deepseek_v3.modeling_deepseek_v3", "DeepseekV3", blocks=(MLP,)),
    Family("transformers.models.gpt_oss.modeling_gpt_oss", "GptOss", blocks=(ATTENTION,)),
    Family("octavo._train.model", "_", epsilon="eps"),
)

PROJECTIONS = {
    ATTENTION: ("q_proj", "k_proj", "v_proj"),
    MLP: ("gate_proj", "up_proj", "down_proj"),
}
# A decoder layer's norms, and the child that alone reads the output of each.
CONSUMERS = {"input_layernorm": "self_attn", "post_attention_layernorm": "mlp"}

_ACTIVATION_NAMES = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
}

# The classes themselves, as far as `recognize` has found them.
PARTS: dict[type, str] = {}
NORMS: dict[type, Family] = {}
ACTIVATIONS: dict[type, str] = {}


def _wrapper_chain(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def _has_its_own_forward(kind: Any, module: str, name: str) -> bool:
    """Not one that was patched in. A patch can borrow a function's name, but not its globals."""
    chain = list(_wrapper_chain(getattr(kind, "forward", None)))
    homes = [getattr(function, "__globals__", {}).get("__name__", "") for function in chain]
    packages = {home.partition(".")[0] for home in homes}
    # Where that package is installed, transformers decorates its attentions with it.
    if packages - {"kernels"} != {module.partition(".")[0]}:
        return False
    return bool(homes[-1] == module and chain[-1].__qualname__ == f"{name}.forward")


def _find(module: str, name: str) -> type | None:
    # A model that holds such a class has imported its module already.
    kind: Any = getattr(sys.modules.get(module), name, None)
    if not _has_its_own_forward(kind, module, name):
        return None
    KNOWN_FORWARDS[kind] = kind.forward
    found: type = kind
    return found


def recognize() -> None:
    """Looks up the classes that have been imported so far."""
    for family in FAMILIES:
        for part in (LAYER, *family.blocks):
            if kind := _find(family.module, family.prefix + part):
                PARTS[kind] = part
        if kind := _find(family.module, family.prefix + NORM):
            NORMS[kind] = family
    for place, activation in _ACTIVATION_NAMES.items():
        if kind := _find(*place):
            ACTIVATIONS[kind] = activation
