"""Release 0.1.0 froze most heads too. Its `state_dict`s load into a frozen model's float head."""

from typing import Any

import torch

from octavo._bridge.torch_internals import load_state_dict_pre_hook_table
from octavo._layers.weight import BLOCK
from octavo._models.convert import classes, heads
from octavo._models.convert.frozen import Frozen, input_scale_name, scale_name


def _dequantize(layer: torch.nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    key = prefix + "weight"
    if isinstance(layer, Frozen) or key not in state or prefix + scale_name("weight") not in state:
        return
    codes, scale = state[key], state.pop(prefix + scale_name("weight"))
    state.pop(prefix + input_scale_name("weight"), None)
    for axis, count in enumerate(scale.shape):
        if count not in (1, codes.shape[axis]):
            scale = scale.repeat_interleave(BLOCK[axis], axis).narrow(axis, 0, codes.shape[axis])
    state[key] = (codes.float() * scale).to(layer.get_parameter("weight").dtype)


def update(model: torch.nn.Module) -> None:
    """Gives the heads that hook while the model has frozen layers, and takes it away after."""
    is_frozen = any(isinstance(module, Frozen) for module in model.modules())
    for layer in heads.find(model):
        hooks = load_state_dict_pre_hook_table(layer)
        for key in [key for key, each in hooks.items() if each.hook is _dequantize]:
            del hooks[key]
        if is_frozen and classes.plain_base(layer) is not None:
            layer.register_load_state_dict_pre_hook(_dequantize)
