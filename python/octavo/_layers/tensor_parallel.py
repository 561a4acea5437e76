"""A linear layer of DTensors. Each rank multiplies its own parts, and DTensor does the sending.

It is imported at the first such call, when the caller has imported DTensor already.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


class _Placements(NamedTuple):
    """Along one dimension of the mesh. The weight stays as it is, and decides the others."""

    x: Placement
    bias: Placement
    y: Placement
    x_gradient: Placement
    weight_gradient: Placement
    bias_gradient: Placement


class _Zeroed(torch.autograd.Function):
    """Zeros with the gradient of a bias. A difference would turn a mask's infinity into NaN."""

    @staticmethod
    def forward(_: Any, bias: Tensor) -> Tensor:
        return torch.zeros_like(bias)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


def _sharded_axis(placement: Any, dimensions: int) -> int | None:
    return placement.dim % dimensions if type(placement) is Shard else None


def _placements(weight: Placement, x: Placement, last: int) -> _Placements:
    whole, summed = Replicate(), Partial()
    if _sharded_axis(weight, 2) == 0:
        return _Placements(whole, Shard(0), Shard(last), summed, weight, Shard(0))
    if _sharded_axis(weight, 2) == 1:
        return _Placements(Shard(last), whole, summed, Shard(last), weight, whole)
    if not weight.is_replicate():
        raise ValueError(
            f"octavo.linear: weight has the placement {weight!r}, but must have Shard(0), Shard(1) "
            "or Replicate(); redistribute it, or leave this layer unconverted"
        )
    if _sharded_axis(x, last + 1) not in (None, last):
        return _Placements(x, whole, x, x, summed, summed)
    return _Placements(whole, whole, whole, whole, whole, whole)


def _check(x: Any, weight: Any, bias: Any) -> None:
    given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    for name, tensor in given.items():
        if not isinstance(tensor, DTensor):
            other = next(name for name, each in given.items() if isinstance(each, DTensor))
            raise TypeError(
                f"octavo.linear: {other} is a DTensor and {name} is a {type(tensor).__name__}, but "
                "all or none must be DTensors; use parallelize_module, or .to_local(). Under "
                "fully_shard, call the sharded module itself, which gathers its weights"
            )
    for name, tensor in given.items():
        if tensor.device_mesh != weight.device_mesh:
            raise ValueError(
                f"octavo.linear: {name} is on {tensor.device_mesh} and weight on "
                f"{weight.device_mesh}, but they must be on one mesh"
            )
    fits = x.ndim > 0 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    # RowwiseParallel guesses the width of x from one rank's part, wrongly if the parts are uneven.
    # Those are checked when they are multiplied.
    if fits and not any(_sharded_axis(each, x.ndim) == x.ndim - 1 for each in x.placements):
        fits = x.shape[-1] == weight.shape[1]
    if not fits:
        shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in given.items())
        raise ValueError(
            f"octavo.linear: {shapes}, but they must be [..., in_features], "
            "[out_features, in_features] and, for a bias, [out_features]"
        )


def _part(tensor: Any, wanted: tuple[Placement, ...], gradient: tuple[Placement, ...]) -> Tensor:
    if tensor.placements != wanted:
        tensor = tensor.redistribute(placements=wanted)
    part: Tensor = tensor.to_local(grad_placements=gradient)
    return part


def _whole(y: Tensor, mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Tensor:
    ways = [1] * len(shape)
    for index, placement in enumerate(placements):
        if (axis := _sharded_axis(placement, len(shape))) is not None:
            ways[axis] *= mesh.size(index)
    # torch.compile takes no symbolic shape here, and DTensor can tell that of even parts itself.
    if all(count == 1 or length % count == 0 for length, count in zip(shape, ways, strict=True)):
        return DTensor.from_local(y, mesh, placements)
    strides = [1]
    for length in shape[:0:-1]:
        strides.insert(0, strides[0] * length)
    return DTensor.from_local(y, mesh, placements, shape=torch.Size(shape), stride=tuple(strides))


def linear(
    local_linear: Callable[..., Tensor], x: Any, weight: Any, bias: Any, recipe: str
) -> Tensor:
    """The result is a DTensor, placed as `torch.nn.functional.linear` places it for each style."""
    _check(x, weight, bias)
    mesh = weight.device_mesh
    pairs = zip(weight.placements, x.placements, strict=True)
    plan = [_placements(*pair, x.ndim - 1) for pair in pairs]
    of_x, of_bias, of_y, of_x_gradient, of_weight_gradient, of_bias_gradient = zip(
        *plan, strict=True
    )
    if bias is not None:
        bias = _part(bias, of_bias, of_bias_gradient)
        position = zip(of_y, mesh.get_coordinate(), strict=True)
        if any(placement.is_partial() and index > 0 for placement, index in position):
            # Where results are summed, only the first rank adds the bias. All get its gradient.
            bias = _Zeroed.apply(bias)  # type: ignore[no-untyped-call]
    y = local_linear(
        _part(x, of_x, of_x_gradient),
        weight.to_local(grad_placements=of_weight_gradient),
        bias,
        recipe=recipe,
    )
    return _whole(y, mesh, of_y, (*x.shape[:-1], weight.shape[0]))
