"""A weight as it comes from an FP8 all-gather, and how the passes read it.

Its rows are packed in bytes: a row's e4m3 codes, then the exponent of its scale, which under
"rowwise" is a power of two, then padding.
"""

from typing import Any

import torch
from torch import Tensor

from octavo._bridge.checks import LayerWeight
from octavo._bridge.torch_internals import TO_COPY, saved_tensors_hooks

PACKED = torch.uint8
RECIPE = "rowwise"

_aten = torch.ops.aten
_TRANSPOSES = (_aten.t.default, _aten.transpose.int)
_COPIES = (_aten.detach.default, _aten.alias.default, _aten.clone.default)
# Products read rows in place from an alignment of 16 bytes, and best from one of a cache line.
_ALIGNMENTS = (128, 64, 32, 16)
_CODES_FOR_ONE_SPARE_BYTE = 32


def packed_length(features: int) -> int:
    """Rows are aligned as far as that costs a thirty-second of their bytes at most."""
    affordable = features // _CODES_FOR_ONE_SPARE_BYTE
    alignment = next((each for each in _ALIGNMENTS if each <= affordable), 1)
    return (features // alignment + 1) * alignment


def codes_of(packed: Tensor, features: int) -> Tensor:
    return packed.narrow(-1, 0, features).view(torch.float8_e4m3fn)


def exponents_of(packed: Tensor, features: int) -> Tensor:
    return packed.narrow(-1, features, 1).view(torch.float8_e8m0fnu)


def unpack(
    weight: Tensor | None, scale: Tensor | None, features: int, recipe: str
) -> tuple[Tensor | None, Tensor | None]:
    """The codes and scales of packed rows. Any other weight stays as it is, with its `scale`."""
    if weight is None or weight.dtype is not PACKED:
        return weight, scale
    if recipe != RECIPE:
        raise ValueError(
            f"octavo.linear: recipe is {recipe!r}, but a weight that was gathered in FP8 serves "
            f"only {RECIPE!r}"
        )
    return codes_of(weight, features), exponents_of(weight, features).float()


class GatheredWeight(LayerWeight):
    """Has the shape and the dtype of the weight, for autograd's sake, but holds only packed rows.

    If `is_transposed`, those are the rows of its transpose.
    """

    packed: Tensor
    is_transposed: bool

    def __new__(
        cls, packed: Tensor, shape: Any, strides: Any, dtype: torch.dtype, is_transposed: bool
    ) -> "GatheredWeight":
        weight: GatheredWeight = cls._wrapping(packed, dtype, shape, strides)
        weight.packed, weight.is_transposed = packed, is_transposed
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], tuple[torch.dtype, bool]]:
        return ["packed"], (self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], settings: tuple[torch.dtype, bool], shape: Any, strides: Any
    ) -> "GatheredWeight":
        return GatheredWeight(inner["packed"], shape, strides, *settings)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GatheredWeight(shape={list(self.shape)}, dtype={self.dtype})"

    def _around(self, packed: Tensor) -> "GatheredWeight":
        return GatheredWeight(packed, self.shape, self.stride(), self.dtype, self.is_transposed)

    def _view(self, operator: Any, *arguments: Any, **options: Any) -> "GatheredWeight | None":
        """What FSDP, DTensor, autograd and transposed experts ask of it. Otherwise None."""
        if operator is _aten.mT.default:  # Only in inference mode does it arrive as itself.
            return self._view(_aten.transpose.int, -2, -1)
        if operator in _COPIES:
            return self._around(operator(self.packed))
        if operator is TO_COPY.default and options.get("dtype", self.dtype) == self.dtype:
            return self._around(operator(self.packed, **options | {"dtype": PACKED}))
        if operator not in (*_TRANSPOSES, _aten.view.default, _aten.as_strided.default):
            return None
        *stack, rows, columns = self.shape
        *outer, down, across = self.stride()
        if operator in _TRANSPOSES:
            axes = {axis % self.ndim for axis in arguments}
            if axes and axes != {self.ndim - 2, self.ndim - 1}:
                return None
            layout = (*stack, columns, rows), (*outer, across, down)
            return GatheredWeight(self.packed[:], *layout, self.dtype, not self.is_transposed)
        is_same = tuple(arguments[0]) == self.shape and self.is_contiguous()
        return self._around(self.packed[:]) if is_same else None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name, options = operator.name(), options or {}
        if name.startswith("octavo::") and name.endswith(("_forward", "_backward")):
            return operator(*for_pass(arguments), **options)
        if isinstance(weight := arguments[0], GatheredWeight):
            view = weight._view(operator, *arguments[1:], **options)
            if view is not None:
                return view
        raise RuntimeError(
            f"octavo.distributed: {name} was called on a weight that is gathered in FP8, but only "
            "its own layer can compute with it; call reshard() on the FSDP module first, or, if "
            "the model's code reads the weight, leave that layer out of convert with filter="
        )


def _unwrapped(weight: GatheredWeight) -> Tensor:
    if weight.is_transposed:
        raise ValueError(
            "octavo.linear: the weight is the transpose of one that was gathered in FP8, whose "
            "scales belong to its rows; leave its layer out of convert with filter="
        )
    return weight.packed


def for_pass(arguments: Any) -> list[Any]:
    """A pass takes packed rows."""
    return [
        _unwrapped(argument) if type(argument) is GatheredWeight else argument
        for argument in arguments
    ]


def for_saving(tensors: Any) -> Any:
    """A hook on saved tensors, such as that of `save_on_cpu`, can copy only the packed rows."""
    return tensors if saved_tensors_hooks() is None else for_pass(tensors)
