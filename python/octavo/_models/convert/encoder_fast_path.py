"""Turns off the fast path of `nn.TransformerEncoder`, which reads weights and calls no layer."""

from typing import Any

import torch

from octavo._bridge.torch_internals import forward_hook_tables
from octavo._models.convert import classes
from octavo._models.convert.frozen import Frozen

# While this attribute is false, a module of this kind takes its ordinary path.
_SWITCHES = {
    torch.nn.TransformerEncoderLayer: "activation_relu_or_gelu",
    torch.nn.TransformerEncoder: "use_nested_tensor",
}
_SAVED_SWITCH = "_octavo_saved_switch"


def _join_sequences(_layer: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any] | None:
    """With a padding mask, the encoder hands its layers a nested tensor."""
    if not (arguments and getattr(arguments[0], "is_nested", False)):
        return None
    sequences = arguments[0].unbind()
    rows: Any = torch.cat(sequences)
    rows.sequence_lengths, rows.nested_layout = [*map(len, sequences)], arguments[0].layout
    return (rows,)


def _split_sequences(_layer: torch.nn.Module, arguments: tuple[Any, ...], y: Any) -> Any:
    if not (arguments and hasattr(arguments[0], "sequence_lengths")):
        return y
    rows = arguments[0]
    return torch.nested.as_nested_tensor(y.split(rows.sequence_lengths), layout=rows.nested_layout)


def _set_hooks(layer: torch.nn.Module, is_wanted: bool) -> None:
    """An encoder layer leaves its fast path if a child has a hook, even one Octavo never saw."""
    for hooks in forward_hook_tables(layer):
        for key, hook in list(hooks.items()):
            if hook in (_join_sequences, _split_sequences):
                del hooks[key]
    if is_wanted:
        layer.register_forward_pre_hook(_join_sequences)
        layer.register_forward_hook(_split_sequences, prepend=True)


def _on_assignment(parent: torch.nn.Module, _name: str, child: torch.nn.Module) -> None:
    if isinstance(parent, torch.nn.TransformerEncoderLayer) and classes.is_fp8(child):
        _set_hooks(child, True)


torch.nn.modules.module.register_module_module_registration_hook(_on_assignment)


def update(model: torch.nn.Module) -> None:
    """Turns off each fast path that would bypass an FP8 layer, and restores the others."""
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
    # `model` may be part of an encoder. The fast path needs biases, and raises on a frozen weight.
    is_bare = isinstance(model, torch.nn.Linear) and model.bias is not None
    parts = model.children() if isinstance(model, torch.nn.ModuleList) else [model]
    lacks_encoder = any(isinstance(part, torch.nn.TransformerEncoderLayer) for part in parts)
    may_be_in_encoder = is_bare or lacks_encoder
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            _set_hooks(module, may_be_in_encoder and classes.is_fp8(module))
