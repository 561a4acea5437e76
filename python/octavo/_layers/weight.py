"""A layer's weight as the passes take it: a float tensor, or frozen in FP8."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES, LayerWeight, check_bias, check_dtype, check_tensor
from octavo._bridge.frozen_codes import FROZEN_DTYPE as FROZEN_DTYPE
from octavo._bridge.frozen_codes import FrozenCodes, refuse
from octavo._ops.granularities import Granularity, scale_shape
from octavo._ops.quantized import Quantized

BLOCK = (128, 128)
FROZEN_GRANULARITIES: tuple[Granularity, ...] = ("tensor", "row", BLOCK)


def frozen_scale_shape(
    shape: Sequence[int], granularity: Granularity, parts: int = 1
) -> tuple[int, ...]:
    """As `quantize` has it, but each matrix of a stack, and each part, has its own scales."""
    *stack, rows, columns = shape
    down, across = scale_shape((rows // parts, columns), granularity) or (1, 1)
    return (*stack, parts * down, across) if stack or granularity != "tensor" else ()


class FrozenWeight(NamedTuple):
    codes: Tensor
    """[out_features, in_features], or a stack of those."""
    scale: Tensor
    granularity: Granularity
    parts: int = 1
    """Equal runs of a stack's rows that were quantized separately, like gate and up."""
    amax_limit: float | None = None
    """Of the layer's input."""
    input_scale: Tensor | None = None
    """A static one. In a stack, [experts, parts]."""
    is_tensorwise: bool = False
    """Whether the input gets one dynamic scale, as in training under that recipe."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def recipe(self) -> str:
        """The recipe that takes scales of this granularity. It also casts the input."""
        if self.is_tensorwise:
            return "tensorwise"
        return "blockwise" if self.granularity == BLOCK else "rowwise"

    def has_scales_for(self, parts: int) -> bool:
        """Whether its scales are also those of that many equal runs of rows."""
        if parts == self.parts or self.granularity == "row":
            return True
        return self.granularity == BLOCK and self.shape[-2] % (parts * self.parts * BLOCK[0]) == 0

    def split(self, parts: int) -> list["FrozenWeight"]:
        """Views of a stack that `has_scales_for` them. Static scales need its own parts."""
        static = self.input_scale
        statics = [None] * parts if static is None else static.chunk(parts, 1)
        pieces = zip(self.codes.chunk(parts, 1), self.scale.chunk(parts, 1), statics, strict=True)
        return [
            FrozenWeight(codes, scale, self.granularity, 1, self.amax_limit, input_scale)
            for codes, scale, input_scale in pieces
        ]

    def matrices(self) -> list[Quantized]:
        """Views of the separately quantized matrices: each expert's parts, expert by expert."""
        if self.codes.dim() == 2:
            return [Quantized(self.codes, self.scale, self.granularity)]
        shape = scale_shape((self.shape[1] // self.parts, self.shape[2]), self.granularity)
        parts = self.split(self.parts)
        return [
            Quantized(part.codes[expert], part.scale[expert].view(shape), self.granularity)
            for expert in range(self.shape[0])
            for part in parts
        ]

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        matrices = [matrix.dequantize(dtype) for matrix in self.matrices()]
        return torch.cat(matrices).view(self.shape)


Weight = Tensor | FrozenWeight


def tensors_of(weight: Weight | None) -> tuple[Tensor | None, Tensor | None]:
    """For an operator: the weight, and its scale if it is frozen."""
    return (weight.codes, weight.scale) if isinstance(weight, FrozenWeight) else (weight, None)


def check_weight(operation: str, name: str, weight: Weight) -> None:
    if isinstance(weight, FrozenWeight):
        check_tensor(operation, f"the frozen {name}", weight.codes, (FROZEN_DTYPE,))
    elif type(weight) is not torch.nn.Parameter and isinstance(weight, LayerWeight):
        if isinstance(weight, FrozenCodes):
            refuse(f"octavo.{operation}")
        check_dtype(operation, name, weight.dtype, FLOAT_DTYPES)
    else:
        check_tensor(operation, name, weight, FLOAT_DTYPES)


def check_layer(
    operation: str, x_shape: Sequence[int], weight: Weight, bias: Tensor | None
) -> None:
    check_weight(operation, "weight", weight)
    shape = weight.shape
    if len(x_shape) == 0 or len(shape) != 2 or x_shape[-1] != shape[1]:
        raise ValueError(
            f"octavo.{operation}: x is {list(x_shape)} and weight is {list(shape)}, but they "
            "must be [..., in_features] and [out_features, in_features]"
        )
    check_bias(operation, bias, shape[0])
