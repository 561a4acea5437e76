"""Guesses from a model's structure which layers' inputs would stay in memory anyway."""

from collections.abc import Iterator

import torch

from octavo._models.convert import classes

# Their backward passes read their own outputs.
_KEEP_OUTPUT = (torch.nn.ReLU, torch.nn.Sigmoid, torch.nn.Tanh, torch.nn.Softmax)
ATTENTION_OUTPUTS = frozenset(("o_proj", "out_proj", "c_proj", "dense"))
# Each of these reads the same tensor as a sibling, and bf16 would keep it once for both.
_SHARES_INPUT_WITH = {
    "k_proj": "q_proj",
    "v_proj": "q_proj",
    "key": "query",
    "value": "query",
    "up_proj": "gate_proj",
}


def _children_with_kept_input(parent: torch.nn.Module) -> Iterator[torch.nn.Module | None]:
    children = parent._modules
    is_attention = "Attention" in type(parent).__name__
    linear = [child for child in parent.children() if classes.plain_base(child) is not None]
    has_activation = any(isinstance(child, _KEEP_OUTPUT) for child in parent.children())
    if len(linear) == 2 and has_activation and not isinstance(parent, torch.nn.Sequential):
        # An MLP, which may register its activation in any place, but calls it between the two.
        yield linear[1]
        return
    previous = None
    for name, child in children.items():
        if (
            isinstance(previous, _KEEP_OUTPUT)
            or (is_attention and name in ATTENTION_OUTPUTS)
            or _SHARES_INPUT_WITH.get(name) in children
        ):
            yield child
        previous = child


def with_kept_input(model: torch.nn.Module) -> set[torch.nn.Module | None]:
    """The modules for which an FP8 copy of the input would be extra."""
    return {child for parent in model.modules() for child in _children_with_kept_input(parent)}
