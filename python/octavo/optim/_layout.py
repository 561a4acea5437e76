"""Which moments a parameter gets, and where a rank's part of it lies in the whole."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from octavo._bridge import torch_internals
from octavo._bridge.checks import PLAIN_TYPES, LayerWeight, is_dtensor, is_foreign

OPERATION = "optim.AdamW"
#: The elements of a row that share a scale.
TILE = 128

# Smaller tensors keep float32 moments. The bound for vectors lets in any norm or bias.
_MIN_ELEMENTS = 2**12
_MIN_VECTOR_ELEMENTS = 2**16
# Two scales then add at most a tenth of a byte to an element.
_MIN_ELEMENTS_PER_SCALE = 80


class Origin(NamedTuple):
    """A shard's first row and column in the whole parameter, and the columns of that."""

    row: int
    column: int
    whole_columns: int


def scale_shape(shape: Sequence[int], leading: int) -> tuple[int, ...]:
    """For rows that span all but the `leading` dimensions."""
    return *shape[:leading], -(-math.prod(shape[leading:]) // TILE)


def leading_dimensions(shape: Sequence[int]) -> int | None:
    """How many dimensions come before a row of FP8 moments, or None if the moments are float32.

    A row is the last dimension. Where that is short, as in a convolution, it takes in the ones
    before, but never the first, along which FSDP2 shards.
    """
    if len(shape) < 2:
        return 0 if math.prod(shape) >= _MIN_VECTOR_ELEMENTS else None
    if math.prod(shape) < _MIN_ELEMENTS:
        return None
    for leading in range(len(shape) - 1, 0, -1):
        if math.prod(shape) >= _MIN_ELEMENTS_PER_SCALE * math.prod(scale_shape(shape, leading)):
            return leading
    return 1


def state_bytes(shape: Sequence[int]) -> int:
    """Of the moments and the step count of a parameter that isn't sharded."""
    leading = leading_dimensions(shape)
    if leading is None:
        return 8 * math.prod(shape) + 8
    return 2 * math.prod(shape) + 8 * math.prod(scale_shape(shape, leading)) + 8


def leading_dimensions_of(parameter: Any) -> int | None:
    """As `leading_dimensions`, but None too if a shard could end within a tile."""
    leading = leading_dimensions(parameter.shape)
    if leading is None or not is_dtensor(parameter):
        return leading
    # A strided shard has a dimension too, but denies being a shard.
    cuts = [
        (placement.dim, ranks)
        for placement, ranks in zip(parameter.placements, parameter.device_mesh.shape, strict=True)
        if getattr(placement, "dim", -1) >= leading
    ]
    if not cuts:
        return leading
    # Vectors are left out, so that under FSDP2 the choice doesn't depend on the number of ranks.
    is_last_dimension = 0 < leading == parameter.ndim - 1
    parts = math.prod(ranks for _, ranks in cuts)
    return leading if is_last_dimension and parameter.shape[-1] % (parts * TILE) == 0 else None


def origin_of(dtensor: Any) -> Origin:
    leading = leading_dimensions_of(dtensor)
    if leading is None:
        leading = max(dtensor.ndim - 1, 0)
    first = 0
    for length, offset in zip(dtensor.shape, torch_internals.shard_offsets(dtensor), strict=True):
        first = first * length + offset
    columns = math.prod(dtensor.shape[leading:])
    return Origin(*divmod(first, max(columns, 1)), columns)


def placed_like(tensor: Any, parameter: Any) -> Any:
    """Redistributes a DTensor, such as a gradient that is still a partial sum."""
    if is_dtensor(tensor) and is_dtensor(parameter) and tensor.placements != parameter.placements:
        return tensor.redistribute(placements=parameter.placements)
    return tensor


def local_part(tensor: Any) -> Tensor:
    """The plain tensor that holds this rank's elements."""
    if is_dtensor(tensor):
        tensor = torch_internals.local_tensor(tensor)
    kind = type(tensor)
    if kind in PLAIN_TYPES:
        return tensor  # type: ignore[no-any-return]
    if kind.__name__ == "AsyncCollectiveTensor":
        return tensor.wait()  # type: ignore[no-any-return]
    if is_foreign(kind):
        raise TypeError(
            f"octavo.{OPERATION}: a parameter or its gradient is a {kind.__name__}, but must be a "
            "plain tensor or a DTensor; give that parameter to another optimizer"
        )
    return tensor.plain if isinstance(tensor, LayerWeight) else tensor  # type: ignore[attr-defined, no-any-return]
