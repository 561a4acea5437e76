"""In inference, PyTorch's transformer encoder reads its layers' weights and never calls them."""

import torch

from octavo._convert import classes
from octavo._convert.frozen import Frozen

# While this attribute is false, a module of this kind takes its ordinary path.
_SWITCHES = {
    torch.nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    torch.nn.TransformerEncoder: "use_nested_tensor",
}
_SAVED_SWITCH = "_octavo_saved_switch"


def update(model: torch.nn.Module) -> None:
    """Turns off each shortcut that would pass by an FP8 layer, and restores the others."""
    for module in model.modules():
        switch = next((name for kind, name in _SWITCHES.items() if isinstance(module, kind)), "")
        attributes = vars(module)
        if switch not in attributes:
            continue
        if any(classes.is_fp8(each) or isinstance(each, Frozen) for each in module.modules()):
            attributes.setdefault(_SAVED_SWITCH, attributes[switch])
            attributes[switch] = False
        elif _SAVED_SWITCH in attributes:
            attributes[switch] = attributes.pop(_SAVED_SWITCH)
