"""FP8 data with its scales."""

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.checks import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    check_dtype,
    check_matrices,
    check_tensor,
)
from octavo._bridge.frozen_codes import FrozenCodes
from octavo._bridge.operator import operator
from octavo._bridge.strides import as_stack
from octavo._ops import granularities
from octavo._ops.granularities import Granularity


def _outputs(data: Tensor, scale: Tensor, granularity: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(size=data.shape, dtype=dtype)


@operator(
    "dequantize(Tensor data, Tensor scale, str granularity, ScalarType dtype) -> Tensor", _outputs
)
def _dequantize(data: Tensor, scale: Tensor, granularity: str, dtype: torch.dtype) -> Tensor:
    out = _outputs(data, scale, granularity, dtype)
    _core.dequantize(host, as_stack(data), as_stack(scale), granularities.IN_CORE[granularity], out)
    return out


def check_scale_shape(
    operation: str, name: str, scale: Tensor, x_name: str, x: Tensor, granularity: Granularity
) -> None:
    wanted = granularities.scale_shape(x.shape, granularity)
    if scale.shape != wanted:
        raise ValueError(
            f"octavo.{operation}: {name} has the shape {list(scale.shape)}, but {x_name} of "
            f"{list(x.shape)} with granularity {granularity!r} needs {list(wanted)}"
        )


def check_scale_device(operation: str, name: str, scale: Tensor, x_name: str, x: Tensor) -> None:
    if scale.device != x.device:
        raise ValueError(
            f"octavo.{operation}: {name} is on {scale.device}, but {x_name} is on {x.device}; "
            "move them to one device"
        )


class Quantized:
    """FP8 `data` of [..., rows, columns], whose real values are `data * scale`.

    `scale` is float32, with one entry for each group of `granularity`. Any strides will do.
    """

    # The name that pickles record.
    __module__ = "octavo"
    __slots__ = ("_data", "_granularity", "_scale")

    def __init__(self, data: Tensor, scale: Tensor, granularity: Granularity) -> None:
        granularity = granularities.BY_NAME[granularities.name_of("Quantized", granularity)]
        data = data.codes if isinstance(data, FrozenCodes) else data
        check_tensor("Quantized", "data", data, FP8_DTYPES)
        check_tensor("Quantized", "scale", scale, (torch.float32,))
        check_matrices("Quantized", "data", data)
        check_scale_shape("Quantized", "scale", scale, "data", data, granularity)
        check_scale_device("Quantized", "scale", scale, "data", data)
        self._data, self._scale, self._granularity = data, scale, granularity

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def scale(self) -> Tensor:
        return self._scale

    @property
    def granularity(self) -> Granularity:
        return self._granularity

    @property
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def mT(self) -> "Quantized":
        """A view with the last two dimensions, and so the granularity, transposed."""
        scale = self._scale if self._granularity == "tensor" else self._scale.mT
        return Quantized(self._data.mT, scale, granularities.transposed(self._granularity))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real values, with any strides. Finite ones beyond the range of `dtype` saturate."""
        check_dtype("dequantize", "dtype", dtype, FLOAT_DTYPES)
        if self._data.stride(-2) == 1 and self._data.stride(-1) != 1:
            # The kernel reads along rows, so column-major codes are transposed as a view.
            return self.mT.dequantize(dtype).mT
        name = granularities.name_of("dequantize", self._granularity)
        return _dequantize(self._data, self._scale, name, dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return Quantized, (self._data, self._scale, self._granularity)

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={list(self.shape)}, dtype={self._data.dtype}, "
            f"granularity={self._granularity!r}, device='{self._data.device}')"
        )


torch.serialization.add_safe_globals([Quantized])
