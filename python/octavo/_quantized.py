"""FP8 data with its scales."""

import torch
from torch import Tensor

from octavo import _core, _granularity, _host
from octavo._checks import FLOAT_DTYPES, FP8_DTYPES, check_dtype, check_matrices, check_tensor
from octavo._granularity import Granularity
from octavo._layout import as_stack
from octavo._operator import operator


def _outputs(data: Tensor, scale: Tensor, granularity: str, dtype: torch.dtype) -> Tensor:
    return data.new_empty(size=data.shape, dtype=dtype)


@operator(
    "dequantize(Tensor data, Tensor scale, str granularity, ScalarType dtype) -> Tensor", _outputs
)
def _dequantize(data: Tensor, scale: Tensor, granularity: str, dtype: torch.dtype) -> Tensor:
    out = _outputs(data, scale, granularity, dtype)
    _core.dequantize(_host, as_stack(data), as_stack(scale), _granularity.IN_CORE[granularity], out)
    return out


class Quantized:
    """FP8 `data` of [..., rows, columns], whose real values are `data * scale`.

    `scale` is float32, with one entry for each group of `granularity`. Any strides will do.
    """

    # The name that pickles record.
    __module__ = "octavo"
    __slots__ = ("_data", "_granularity", "_scale")

    def __init__(self, data: Tensor, scale: Tensor, granularity: Granularity) -> None:
        granularity = _granularity.BY_NAME[_granularity.name_of("Quantized", granularity)]
        check_tensor("Quantized", "data", data, FP8_DTYPES)
        check_tensor("Quantized", "scale", scale, (torch.float32,))
        check_matrices("Quantized", "data", data)
        wanted = _granularity.scale_shape(data.shape, granularity)
        if scale.shape != wanted:
            raise ValueError(
                f"octavo.Quantized: scale has the shape {list(scale.shape)}, but data of "
                f"{list(data.shape)} with granularity {granularity!r} needs {list(wanted)}"
            )
        if scale.device != data.device:
            raise ValueError(
                f"octavo.Quantized: scale is on {scale.device}, but data is on {data.device}; "
                "move them to one device"
            )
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
        return Quantized(self._data.mT, scale, _granularity.transposed(self._granularity))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The real values, with any strides. Finite ones beyond the range of `dtype` saturate."""
        check_dtype("dequantize", "dtype", dtype, FLOAT_DTYPES)
        if self._data.stride(-2) == 1 and self._data.stride(-1) != 1:
            # The kernel reads along rows, so column-major codes go through it as they lie.
            return self.mT.dequantize(dtype).mT
        name = _granularity.name_of("dequantize", self._granularity)
        return _dequantize(self._data, self._scale, name, dtype)

    def __reduce__(self) -> tuple[object, ...]:
        return Quantized, (self._data, self._scale, self._granularity)

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={list(self.shape)}, dtype={self._data.dtype}, "
            f"granularity={self._granularity!r}, device='{self._data.device}')"
        )


torch.serialization.add_safe_globals([Quantized])
