"""2:4 sparse FP8 data with its metadata and scales."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._checks import FLOAT_DTYPES, check_dtype, check_one_device, check_tensor
from octavo._layout import as_stack, kept_shape, metadata_bytes
from octavo._operator import operator

Parts = tuple[Tensor, Tensor, Tensor, int]
PARTS_SCHEMA = "Tensor data, Tensor metadata, Tensor scale, SymInt columns"

_OPERATION = "sparse.Sparse"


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
    _core.dequantize_sparse(_host, in_core(data, metadata, scale, columns), out)
    return out


def _turned(shape: Sequence[int]) -> torch.Size:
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
        """Alignment is left to the core, which checks it before any launch."""
        if not isinstance(self.shape, torch.Size):
            kind = type(self.shape).__name__
            raise TypeError(f"octavo.{_OPERATION}: shape is a {kind}, but must be a torch.Size")
        if len(self.shape) < 2 or any(length < 0 for length in self.shape):
            raise ValueError(
                f"octavo.{_OPERATION}: shape is {list(self.shape)}, but must be "
                "[..., rows, columns]"
            )
        by_rows = _turned(self.shape) if self._is_transposed else self.shape
        scale_shape = (*by_rows[:-1], 1)
        if self._is_transposed:
            scale_shape = _turned(scale_shape)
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
        shape = _turned(self.shape)
        return Sparse(self.data, self.metadata, self.scale.mT, shape, not self._is_transposed)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real values, and zeros where pruned. Finite ones beyond `dtype`'s range saturate."""
        check_dtype("dequantize", "dtype", dtype, FLOAT_DTYPES)
        values = _dequantize(*self._parts(), dtype)
        return values.mT if self._is_transposed else values

    def _parts(self) -> Parts:
        """For an operator, which takes the matrix as it was before any transposing."""
        if self._is_transposed:
            return self.data, self.metadata, self.scale.mT, self.shape[-2]
        return self.data, self.metadata, self.scale, self.shape[-1]

    def __repr__(self) -> str:
        along = "columns" if self._is_transposed else "rows"
        return f"Sparse(shape={list(self.shape)}, along={along!r}, device='{self.data.device}')"
