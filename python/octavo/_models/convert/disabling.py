"""Turns FP8 off for a while."""

import contextlib
from collections.abc import Iterator

import torch

from octavo._models.convert import classes, dispatched, encoder_fast_path, fusion, revert
from octavo._models.convert.arguments import check_model
from octavo._models.convert.frozen import Frozen

_STATE = ("recipe", fusion.FUSED, classes.FUSED_LOSS, dispatched.UNFUSED, dispatched.REVERTED)


@contextlib.contextmanager
def disabled(model: torch.nn.Module) -> Iterator[None]:
    """Within it, `model` gives the bits of the plain model. Afterwards it is converted as before.

    It changes the model's classes, so it holds for every thread.
    """
    check_model("disabled", model)
    for name, layer in model.named_modules():
        if isinstance(layer, Frozen):
            raise ValueError(
                f"octavo.disabled: {name or 'the layer'} is frozen, and has only FP8 weights; "
                "call octavo.unfreeze(model) to compute with floats"
            )
    before = [
        (
            module,
            classes.own_class(module),
            {k: vars(module)[k] for k in _STATE if k in vars(module)},
        )
        for module in model.modules()
    ]
    revert(model)
    try:
        yield
    finally:
        for module, kind, state in before:
            classes.set_class(module, kind)
            vars(module).pop(dispatched.REVERTED, None)
            vars(module).update(state)
        encoder_fast_path.update(model)
