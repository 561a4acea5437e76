"""Makes a frozen weight of the FP8 tensors that a checkpoint has for it."""

import torch

from octavo._bridge.strides import empty_codes
from octavo._layers.weight import FrozenWeight
from octavo._models.checkpoint.names import Found
from octavo._models.checkpoint.placement import experts_in_order
from octavo._models.checkpoint.stored import StoredWeights
from octavo._models.convert import freezing
from octavo._models.convert.frozen import Layout


def _whole(
    stored: StoredWeights, found: Found, shape: torch.Size, layout: Layout, device: torch.device
) -> FrozenWeight:
    name, place = found
    swapped = (*shape[:-2], shape[-1], shape[-2])
    if len(shape) == 2:
        # A matrix is stored as [outputs, inputs], and a stack as the model has it.
        stored.shards.check_shape(name, swapped if layout.is_transposed else shape)
        weight = stored.read(name)
    else:
        stored.shards.check_shape(name, swapped if place.is_transposed else shape)
        weight = stored.read(name, layout.is_transposed != place.is_transposed, layout.parts)
    codes = empty_codes(torch.empty(0, device=device), weight.shape, weight.codes.dtype)
    return weight._replace(
        codes=codes.copy_(weight.codes),
        scale=weight.scale.to(device),
        input_scale=None if weight.input_scale is None else weight.input_scale.to(device),
    )


def _stacked(
    stored: StoredWeights, names: list[str], shape: torch.Size, layout: Layout, device: torch.device
) -> FrozenWeight:
    first = stored.read(names[0])
    layout = layout._replace(granularity=first.granularity)
    stack = freezing.empty_weight(torch.empty(0, device=device), shape, layout)
    input_scales = []
    for name, matrix in zip(names, stack.matrices(), strict=True):
        stored.shards.check_shape(name, matrix.shape)
        weight = stored.read(name)
        inputs_differ = (weight.input_scale is None) != (first.input_scale is None)
        if weight.granularity != first.granularity or inputs_differ:
            raise stored.shards.fault(name, f"is scaled unlike {names[0]}, of the same stack")
        matrix.data.copy_(weight.codes)
        matrix.scale.copy_(weight.scale)
        if weight.input_scale is not None:
            input_scales.append(weight.input_scale)
    static = torch.stack(input_scales).view(shape[0], -1).to(device) if input_scales else None
    return stack._replace(amax_limit=first.amax_limit, input_scale=static)


def assemble(
    stored: StoredWeights,
    pieces: list[Found],
    shape: torch.Size,
    layout: Layout,
    device: torch.device,
) -> FrozenWeight:
    """`shape` is that of the layer's own parameter. The result doesn't depend on the files."""
    if pieces[0].place.expert is None:
        return _whole(stored, pieces[0], shape, layout, device)
    names = [name for name, _ in experts_in_order(stored.shards, pieces, shape[0], layout.parts)]
    return _stacked(stored, names, shape, layout, device)
