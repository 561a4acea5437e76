"""A parameter's state, which is also the stored format, and how a saved one is taken in."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES, check_dtype, is_dtensor
from octavo._ops.quantize import quantize
from octavo.optim._layout import (
    OPERATION,
    TILE,
    leading_dimensions_of,
    local_part,
    placed_like,
    scale_shape,
)

State = dict[str, Tensor]

STEP = "step"
#: PyTorch's own names, for moments in float32.
FIRST, SECOND = "exp_avg", "exp_avg_sq"
#: The bytes of e4m3 codes, since not every collective or file format takes FP8 dtypes.
FIRST_CODES, ROOT_CODES = "exp_avg_codes", "exp_avg_sq_root_codes"
FIRST_SCALES, ROOT_SCALES = "exp_avg_scales", "exp_avg_sq_root_scales"


def for_core(state: State) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    if FIRST in state:
        return state[STEP], state[FIRST], state[SECOND], None, None
    codes = state[STEP], state[FIRST_CODES], state[ROOT_CODES]
    return *codes, state[FIRST_SCALES], state[ROOT_SCALES]


def _dtypes_and_shapes(parameter: Tensor) -> dict[str, tuple[torch.dtype, Any, Any]]:
    """Of each tensor but the step count: its dtype, its whole shape, and that of this rank's."""
    shapes = tuple(parameter.shape), tuple(local_part(parameter).shape)
    leading = leading_dimensions_of(parameter)
    if leading is None:
        return dict.fromkeys((FIRST, SECOND), (torch.float32, *shapes))
    codes = torch.uint8, *shapes
    scales = torch.float32, scale_shape(shapes[0], leading), scale_shape(shapes[1], leading)
    return {FIRST_CODES: codes, FIRST_SCALES: scales, ROOT_CODES: codes, ROOT_SCALES: scales}


def _sharded_like(parameter: Any, local: Tensor, shape: tuple[int, ...]) -> Tensor:
    if not is_dtensor(parameter):
        return local
    layout = {"shape": torch.Size(shape), "stride": torch.empty(shape, device="meta").stride()}
    mesh, placements = parameter.device_mesh, parameter.placements
    # from_local moves it to the mesh's device, where an offloaded parameter is not.
    return type(parameter).from_local(local, mesh, placements, **layout).to(local.device)  # type: ignore[no-any-return]


def new_state(parameter: Any, number: int) -> State:
    check_dtype(OPERATION, f"parameter {number}", parameter.dtype, FLOAT_DTYPES)
    if is_dtensor(parameter) and any(placement.is_partial() for placement in parameter.placements):
        raise ValueError(
            f"octavo.{OPERATION}: parameter {number} has the placements {parameter.placements}, "
            "but must be sharded or replicated; redistribute it"
        )
    device = local_part(parameter).device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"octavo.{OPERATION}: parameter {number} has no state yet, and a CUDA graph would zero "
            "it at each replay; take a step before the capture"
        )
    # Later steps couldn't be loaded into a tensor that was made in inference mode.
    with torch.inference_mode(False):
        state = {STEP: torch.zeros((), dtype=torch.int64, device=device)}
        for name, (dtype, shape, local_shape) in _dtypes_and_shapes(parameter).items():
            local = torch.zeros(local_shape, dtype=dtype, device=device)
            state[name] = _sharded_like(parameter, local, shape)
    return state


def check_saved(parameter: Tensor, number: int, saved: Mapping[str, Any]) -> None:
    """It may be Octavo's state of such a parameter, or that of `torch.optim.AdamW`."""
    check_dtype(OPERATION, f"parameter {number}", parameter.dtype, FLOAT_DTYPES)
    wanted = _dtypes_and_shapes(parameter)
    if saved.keys() == {STEP, FIRST, SECOND}:
        shapes = tuple(parameter.shape), tuple(local_part(parameter).shape)
        wanted = dict.fromkeys((FIRST, SECOND), (torch.float32, *shapes))
    elif saved.keys() != {STEP, *wanted}:
        raise ValueError(
            f"octavo.{OPERATION}: the saved state of parameter {number} has {sorted(saved)}, but "
            f"must have {sorted([STEP, *wanted])}, or be that of torch.optim.AdamW"
        )
    if not 0 <= saved[STEP] < 2**62:
        raise ValueError(
            f"octavo.{OPERATION}: the saved step of parameter {number} is {float(saved[STEP]):g}, "
            "but must count the steps so far"
        )
    for name, (dtype, shape, local_shape) in wanted.items():
        tensor, what = saved[name], f"the saved {name} of parameter {number}"
        allowed = (*FLOAT_DTYPES, torch.float64) if name in (FIRST, SECOND) else (dtype,)
        check_dtype(OPERATION, what, getattr(tensor, "dtype", type(tensor)), allowed)
        if tensor.shape != shape:
            raise ValueError(
                f"octavo.{OPERATION}: {what} has the shape {list(tensor.shape)}, but must be "
                f"{list(shape)}; give the parameters in the order in which they were saved"
            )
        if local_part(placed_like(tensor, parameter)).shape != local_shape:
            raise ValueError(
                f"octavo.{OPERATION}: {what} isn't sharded as the parameter is; load it with "
                "torch.distributed.checkpoint.state_dict.set_optimizer_state_dict"
            )


def _encode(moment: Tensor, codes: Tensor, scales: Tensor) -> None:
    """As a step does, it takes a moment that isn't finite for zero."""
    if codes.numel() > 0:
        rows = moment.nan_to_num(0, 0, 0).reshape(scales[..., 0].numel(), -1)
        cast = quantize(rows, (1, TILE))
        codes.copy_(cast.data.view(torch.uint8).reshape(codes.shape))
        scales.copy_(cast.scale.reshape(scales.shape))


@torch.no_grad()
def restored(parameter: Tensor, number: int, saved: Mapping[str, Any], current: State) -> State:
    """A copy of checked state, in this optimizer's form and on the parameter's device.

    A distributed checkpoint is read into the `current` tensors. Those stay, to save their memory.
    """
    is_current = all(name == STEP or saved.get(name) is current[name] for name in current)
    if current and is_current:
        current[STEP].fill_(int(saved[STEP]))
        return current
    state = new_state(parameter, number)
    state[STEP].fill_(int(saved[STEP]))
    own = {name: local_part(state[name]) for name in state if name != STEP}
    given = {
        name: local_part(placed_like(saved[name], parameter))
        for name in sorted(saved)
        if name != STEP
    }
    if own.keys() == given.keys():
        for name, tensor in own.items():
            tensor.copy_(given[name])
    else:
        form = state[STEP].device, torch.float32
        _encode(given[FIRST].to(*form), own[FIRST_CODES], own[FIRST_SCALES])
        _encode(given[SECOND].to(*form).sqrt(), own[ROOT_CODES], own[ROOT_SCALES])
    return state
