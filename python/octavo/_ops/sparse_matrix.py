"""2:4 sparse FP8 data with its metadata and scales, and the cast that makes it in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.checks import (
    FLOAT_DTYPES,
    check_choice,
    check_dtype,
    check_matrices,
    check_one_device,
    check_tensor,
)
from octavo._bridge.operator import operator
from octavo._bridge.strides import as_stack, empty_codes, kept_shape, metadata_bytes
from octavo._ops.quantize import scale_tensor

Parts = tuple[Tensor, Tensor, Tensor, int]
PARTS_SCHEMA = "Tensor data, Tensor metadata, Tensor scale, SymInt columns"

_OPERATION = "sparse.Sparse"

_SPARSIFY = "sparse.sparsify"
_ACTIVATIONS = dict(_core.SparseActivation.__members__)
_KEEPS = dict(_core.Keep.__members__)


def in_core(data: Tensor, metadata: Tensor, scale: Tensor, columns: int) -> Parts:
    return as_stack(data), metadata, as_stack(scale), columns


def _outputs(
    data: Tensor, metadata: Tensor, scale: Tensor, columns: int, dtype: torch.dtype
) -> Tensor:
    return data.new_empty(size=(*data.shape[:-1], columns), dtype=dtype)


@operator(
    f"sparse_dequantize({PARTS_SCHEMA}, ScalarType dtype) -> Tensor",
    _outputs,
    operation="dequantize",
)
def _dequantize(
    data: Tensor, metadata: Tensor, scale: Tensor, columns: int, dtype: torch.dtype
) -> Tensor:
    out = _outputs(data, metadata, scale, columns, dtype)
    _core.dequantize_sparse(host, in_core(data, metadata, scale, columns), out)
    return out


def _transposed(shape: Sequence[int]) -> torch.Size:
    return torch.Size((*shape[:-2], shape[-1], shape[-2]))


@dataclass(frozen=True, eq=False, repr=False)
class Sparse:
    """FP8 of [..., rows, columns], with two values of each four along a row. `sparsify` makes one.

    `scale` is float32, with one entry for each row. `data` and `metadata` are opaque: their layout
    may change with any release, so they are not for storage.
    """

    data: Tensor
    metadata: Tensor
    scale: Tensor
    shape: torch.Size
    _is_transposed: bool = False

    def __post_init__(self) -> None:
        """Checks shapes, dtypes and devices. The core checks alignment before any launch."""
        if not isinstance(self.shape, torch.Size):
            kind = type(self.shape).__name__
            raise TypeError(f"octavo.{_OPERATION}: shape is a {kind}, but must be a torch.Size")
        if len(self.shape) < 2 or any(length < 0 for length in self.shape):
            raise ValueError(
                f"octavo.{_OPERATION}: shape is {list(self.shape)}, but must be "
                "[..., rows, columns]"
            )
        by_rows = _transposed(self.shape) if self._is_transposed else self.shape
        scale_shape = (*by_rows[:-1], 1)
        if self._is_transposed:
            scale_shape = _transposed(scale_shape)
        # Dynamo can't ask the core for these sizes, and the core checks them before any launch.
        if not torch.compiler.is_dynamo_compiling():
            self._check_part("data", self.data, torch.float8_e4m3fn, kept_shape(by_rows))
            self._check_part("metadata", self.metadata, torch.uint8, (metadata_bytes(by_rows),))
        self._check_part("scale", self.scale, torch.float32, scale_shape)
        check_one_device(_OPERATION, self.data, self.metadata, self.scale)

    def _check_part(
        self, name: str, part: Tensor, dtype: torch.dtype, shape: tuple[int, ...]
    ) -> None:
        check_tensor(_OPERATION, name, part, (dtype,))
        if part.shape != shape:
            raise ValueError(
                f"octavo.{_OPERATION}: {name} has the shape {list(part.shape)}, but a Sparse of "
                f"{list(self.shape)} needs {list(shape)}; octavo.sparse.sparsify makes one"
            )

    @property
    def mT(self) -> "Sparse":
        """A transposed view, which is sparse and scaled by columns: a weight, for `matmul`."""
        shape = _transposed(self.shape)
        return Sparse(self.data, self.metadata, self.scale.mT, shape, not self._is_transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real values, and zeros where pruned. Finite ones beyond `dtype`'s range saturate."""
        check_dtype("dequantize", "dtype", dtype, FLOAT_DTYPES)
        values = _dequantize(*self._parts(), dtype)
        return values.mT if self._is_transposed else values

    def _parts(self) -> Parts:
        """The arguments for an operator, which takes the matrix untransposed."""
        if self._is_transposed:
            return self.data, self.metadata, self.scale.mT, self.shape[-2]
        return self.data, self.metadata, self.scale, self.shape[-1]

    def __repr__(self) -> str:
        along = "columns" if self._is_transposed else "rows"
        return f"Sparse(shape={list(self.shape)}, along={along!r}, device='{self.data.device}')"


def _empty_parts(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return (
        empty_codes(x, kept_shape(x.shape), torch.float8_e4m3fn),
        x.new_empty(size=(metadata_bytes(x.shape),), dtype=torch.uint8),
        x.new_empty(size=(*x.shape[:-1], 1), dtype=torch.float32),
    )


@operator(
    "sparsify(Tensor x, str activation, str keep, Tensor? scale) -> (Tensor, Tensor, Tensor)",
    _empty_parts,
    operation=_SPARSIFY,
)
def _sparsify(
    x: Tensor, activation: str, keep: str, given_scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    data, metadata, scale = _empty_parts(x)
    if given_scale is not None:
        # A copy, because callers go on to update their scale in place.
        scale.copy_(given_scale.detach())
    out = in_core(data, metadata, scale, x.shape[-1])
    options = _ACTIVATIONS[activation], _KEEPS[keep], given_scale is not None
    _core.sparsify(host, as_stack(x), out, *options)
    return data, metadata, scale


def sparsify(
    x: Tensor,
    *,
    activation: str = "identity",
    keep: str = "magnitude",
    scale: Tensor | float | None = None,
) -> Sparse:
    """Keeps two of each four neighbours in a row, and casts them to e4m3 by rows, without autograd.

    The lower index wins a tie. A NaN or an infinity outranks every finite value.

    Args:
        x: [..., rows, columns]; any view in float32, float16 or bfloat16.
        activation: Applied first: "identity", or "relu2" for max(x, 0)².
        keep: Ranks by "magnitude", or by signed "value".
        scale: Used instead of finding scales: float32 of [..., rows, 1], or one number.
    """
    check_tensor(_SPARSIFY, "x", x, FLOAT_DTYPES)
    check_matrices(_SPARSIFY, "x", x)
    check_choice(_SPARSIFY, "activation", activation, _ACTIVATIONS)
    check_choice(_SPARSIFY, "keep", keep, _KEEPS)
    given = None if scale is None else scale_tensor(_SPARSIFY, x, "row", scale)
    return Sparse(*_sparsify(x, activation, keep, given), x.shape)
