"""Finds the FP8 weights among a checkpoint's tensors, and reads them with their scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo._layers.weight import BLOCK, FrozenWeight, frozen_scale_shape
from octavo._models.checkpoint.schemes import Scheme
from octavo._models.checkpoint.shards import Shards
from octavo._ops.granularities import Granularity

_CODES = "F8_E4M3"
_EXPONENTS = "F8_E8M0"
_SCALE_DTYPES = ("F64", "F32", "F16", "BF16", _EXPONENTS, "U8")
_SMALLEST_SCALE = 2.0**-126


def scale_names(weight: str) -> tuple[str, ...]:
    short = weight.removesuffix("weight") + "scale"
    return f"{weight}_scale", f"{weight}_scale_inv", short, f"{weight}_weight_scale"


def input_scale_names(weight: str) -> tuple[str, ...]:
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return f"{stem}input_scale", f"{stem}activation_scale"


class _Scaling(NamedTuple):
    granularity: Granularity
    parts: int
    shape: tuple[int, ...]

    def fits_loosely(self, scale: Tensor, transposed: bool) -> bool:
        """Whether `scale` fits but for axes of length 1. A row must not pass for a column."""
        if self.granularity == BLOCK:
            return False
        is_clear = self.granularity == "tensor" or transposed or scale.dim() < len(self.shape)
        return is_clear and [n for n in scale.shape if n != 1] == [n for n in self.shape if n != 1]


class StoredWeights:
    def __init__(self, shards: Shards, scheme: Scheme) -> None:
        self.shards, self._scheme = shards, scheme
        self._scales: dict[str, str] = {}
        self._input_scales: dict[str, str | None] = {}
        for name, (_, dtype, shape) in shards.entries.items():
            if dtype.startswith("F8_") and dtype != _EXPONENTS:
                self._add(name, dtype, shape)
            elif len(shape) > 1 and (scale := self._first_of(scale_names(name)[:2])):
                raise shards.fault(name, f"is {dtype}, but beside {scale} it must be {_CODES}")
        #: These are read with their weight, or not at all.
        self.scale_tensors = {*self._scales.values(), *self._input_scales.values()}

    def __contains__(self, name: str) -> bool:
        return name in self._scales

    def _first_of(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self.shards.entries), None)

    def _add(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        if dtype != _CODES or len(shape) not in (2, 3):
            raise self.shards.fault(
                name, f"is {dtype} of {list(shape)}, but FP8 weights must be matrices of {_CODES}"
            )
        if (scale := self._first_of(scale_names(name))) is None:
            raise self.shards.fault(
                name, f"is FP8, but there is no {' or '.join(scale_names(name)[:2])}"
            )
        self._scales[name] = scale
        self._input_scales[name] = self._first_of(input_scale_names(name))

    def _read_scale(self, name: str) -> Tensor:
        dtype = self.shards.entries[name].dtype
        if dtype not in _SCALE_DTYPES:
            raise self.shards.fault(name, f"is {dtype}, but a scale must be a float")
        stored = self.shards.read(name)
        if dtype == "U8":
            stored = stored.view(torch.float8_e8m0fnu)
        scale = stored.to(torch.float32, copy=True)
        if not scale.isfinite().all():
            raise self.shards.fault(name, "has a value that is not finite")
        return scale

    def _read_input_scale(self, weight: FrozenWeight, name: str) -> Tensor | None:
        choices = {
            kind.is_static for kind in self._scheme.kinds if kind.granularity == weight.granularity
        }
        stored = self._input_scales[name]
        if stored is None and choices == {True}:
            wanted = input_scale_names(name)[0]
            raise self.shards.fault(
                name, f"has static input scales by the config, but there is no {wanted}"
            )
        if stored is None or True not in choices:
            return None
        scale, experts = self._read_scale(stored), weight.shape[:-2]
        if scale.numel() not in (1, experts.numel(), experts.numel() * weight.parts):
            raise self.shards.fault(
                stored, f"has the shape {list(scale.shape)}, but must be one value for each matrix"
            )
        if not (scale >= _SMALLEST_SCALE).all():
            raise self.shards.fault(stored, "has a value that is not positive")
        if not experts:
            return scale.reshape(())
        of_experts = scale.reshape(min(scale.numel(), experts[0]), -1)
        return of_experts.expand(*experts, weight.parts).contiguous()

    def _scalings(self, shape: torch.Size, parts: int) -> list[_Scaling]:
        """The scalings that the config allows. A stack's `parts` may share a scale or not."""
        return [
            _Scaling(granularity, count, frozen_scale_shape(shape, granularity, count))
            for granularity in (kind.granularity for kind in self._scheme.kinds)
            for count in (parts, 1)
            # Blocks run over all of a stored matrix, whatever its parts are.
            if count == 1 or granularity != BLOCK or shape[-2] % (count * BLOCK[0]) == 0
        ]

    def _read_codes(self, name: str) -> Tensor:
        codes = self.shards.read(name)
        # The two NaNs are the largest byte with a sign and the largest without one.
        if codes.numel() and (
            codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF
        ):
            raise self.shards.fault(name, "has a NaN; quantize the original again")
        return codes

    def _with_positive_scales(self, weight: FrozenWeight, name: str) -> FrozenWeight:
        """Some writers give a scale of 0 to a row of zeros."""
        is_bad = weight.scale <= 0
        if not is_bad.any():
            return weight
        for covered in weight._replace(scale=is_bad.float()).matrices():
            if covered.dequantize(torch.bfloat16).any():
                raise self.shards.fault(
                    self._scales[name],
                    "has a value that is not positive, for codes that are not zero; quantize the "
                    "original again",
                )
        return weight._replace(scale=weight.scale.masked_fill(is_bad, _SMALLEST_SCALE))

    def read(self, name: str, transposed: bool = False, parts: int = 1) -> FrozenWeight:
        """A stack may be `transposed` in the file, and have that many `parts` in the model."""
        scale_name = self._scales[name]
        scale, codes = self._read_scale(scale_name), self._read_codes(name)
        # ModelOpt gives blocks two more axes of length 1, and a whole stack one scale.
        if scale.dim() == 4:
            scale = scale.squeeze((1, 3))
        if codes.dim() == 3 and scale.numel() == 1:
            scale = scale.reshape(1, 1, 1).repeat(len(codes), 1, 1)
        if transposed:
            codes, scale = codes.mT, scale.mT if scale.dim() == 3 else scale
        scalings = self._scalings(codes.shape, parts)
        fitting = [each for each in scalings if each.shape == scale.shape] or [
            each for each in scalings if each.fits_loosely(scale, transposed)
        ]
        if not fitting:
            needs = dict.fromkeys(
                f"{list(each.shape)} by {each.granularity!r}" for each in scalings
            )
            raise self.shards.fault(
                scale_name,
                f"has the shape {list(self.shards.entries[scale_name].shape)}, but a weight of "
                f"{list(codes.shape)} needs {' or '.join(needs)}",
            )
        granularity, parts, shape = fitting[0]
        limit = self._scheme.amax_limit
        weight = FrozenWeight(codes, scale.reshape(shape), granularity, parts, limit)
        input_scale = self._read_input_scale(weight, name)
        is_tensorwise = (
            granularity == "tensor"
            and codes.dim() == 2
            and input_scale is None
            and any(kind.is_tensorwise for kind in self._scheme.kinds)
        )
        weight = weight._replace(input_scale=input_scale, is_tensorwise=is_tensorwise)
        return self._with_positive_scales(weight, name)

    def dequantized(self, name: str, dtype: torch.dtype, transposed: bool) -> Tensor:
        """For a layer that can't be frozen. FBGEMM's stacks are [experts, inputs, outputs]."""
        transposed |= (
            self._scheme.method == "fbgemm_fp8" and len(self.shards.entries[name].shape) == 3
        )
        weight = self.read(name, transposed)
        values = torch.empty(weight.shape, dtype=dtype)
        for place, matrix in zip(
            values.view(-1, *weight.shape[-2:]), weight.matrices(), strict=True
        ):
            place.copy_(matrix.dequantize(dtype))
        return values.mT if transposed else values
