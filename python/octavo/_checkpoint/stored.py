"""Finds the FP8 weights among a checkpoint's tensors, and reads them with their scales."""

import torch
from torch import Tensor

from octavo._checkpoint.schemes import Scheme
from octavo._checkpoint.shards import Shards
from octavo._granularity import Granularity
from octavo._weight import BLOCK, FrozenWeight, frozen_scale_shape

_CODES = "F8_E4M3"
_EXPONENTS = "F8_E8M0"
_SCALE_DTYPES = ("F64", "F32", "F16", "BF16", _EXPONENTS, "U8")


def scale_names(weight: str) -> tuple[str, ...]:
    return f"{weight}_scale", f"{weight}_scale_inv", weight.removesuffix("weight") + "scale"


def input_scale_names(weight: str) -> tuple[str, ...]:
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return f"{stem}input_scale", f"{stem}activation_scale"


def _fits(scale: Tensor, wanted: tuple[int, ...], granularity: Granularity, turned: bool) -> bool:
    """Writers differ in their axes of length 1, but a row of scales must not pass for a column."""
    if scale.shape == wanted or granularity == BLOCK:
        return scale.shape == wanted
    is_loose = granularity == "tensor" or turned or scale.dim() < len(wanted)
    return is_loose and [n for n in scale.shape if n != 1] == [n for n in wanted if n != 1]


class StoredWeights:
    def __init__(self, shards: Shards, scheme: Scheme) -> None:
        self._shards, self._scheme = shards, scheme
        self._scales: dict[str, str] = {}
        self._input_scales: dict[str, str | None] = {}
        for name, (_, dtype, shape) in shards.entries.items():
            if dtype.startswith("F8_") and dtype != _EXPONENTS:
                self._add(name, dtype, shape)
            elif len(shape) > 1 and (scale := self._first_of(scale_names(name)[:2])):
                raise shards.fault(name, f"is {dtype}, but beside {scale} it must be {_CODES}")
        #: The tensors that are read with a weight, or not at all.
        self.companions = {*self._scales.values(), *self._input_scales.values()}

    def __contains__(self, name: str) -> bool:
        return name in self._scales

    def _first_of(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in self._shards.entries), None)

    def _add(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        if dtype != _CODES or len(shape) not in (2, 3):
            raise self._shards.fault(
                name, f"is {dtype} of {list(shape)}, but FP8 weights must be matrices of {_CODES}"
            )
        if (scale := self._first_of(scale_names(name))) is None:
            raise self._shards.fault(
                name, f"is FP8, but there is no {' or '.join(scale_names(name)[:2])}"
            )
        self._scales[name] = scale
        self._input_scales[name] = self._first_of(input_scale_names(name))

    def _read_scale(self, name: str) -> Tensor:
        dtype = self._shards.entries[name].dtype
        if dtype not in _SCALE_DTYPES:
            raise self._shards.fault(name, f"is {dtype}, but a scale must be a float")
        scale = self._shards.read(name)
        scale = (scale.view(torch.float8_e8m0fnu) if dtype == "U8" else scale).to(
            torch.float32, copy=True
        )
        if not scale.isfinite().all():
            raise self._shards.fault(name, "has a value that is not finite")
        return scale

    def _read_input_scale(self, weight: FrozenWeight, name: str) -> Tensor | None:
        choices = {
            is_static for each, is_static in self._scheme.kinds if each == weight.granularity
        }
        stored = self._input_scales[name]
        if stored is None and choices == {True}:
            wanted = input_scale_names(name)[0]
            raise self._shards.fault(
                name, f"has static input scales by the config, but there is no {wanted}"
            )
        if stored is None or True not in choices:
            return None
        scale, experts = self._read_scale(stored), weight.shape[:-2]
        if scale.numel() not in (1, experts.numel(), experts.numel() * weight.parts):
            raise self._shards.fault(
                stored, f"has the shape {list(scale.shape)}, but must be one value for each matrix"
            )
        if not (scale >= 2.0**-126).all():
            raise self._shards.fault(stored, "has a value that is not positive")
        if not experts:
            return scale.reshape(())
        return (
            scale.reshape(min(scale.numel(), experts[0]), -1)
            .expand(*experts, weight.parts)
            .contiguous()
        )

    def read(self, name: str, turned: bool = False, parts: int = 1) -> FrozenWeight:
        """A stack may be `turned` in the file, and have that many `parts` in the model."""
        scale_name = self._scales[name]
        scale, codes = self._read_scale(scale_name), self._shards.read(name)
        if turned:
            codes, scale = codes.mT, scale.mT if scale.dim() == 3 else scale
        options = [
            (granularity, count, frozen_scale_shape(codes.shape, granularity, count))
            for granularity, _ in self._scheme.kinds
            for count in (parts, 1)
            # Blocks run over all of a stored matrix, whatever its parts are.
            if count == 1 or granularity != BLOCK or codes.shape[-2] % (count * BLOCK[0]) == 0
        ]
        for granularity, count, wanted in sorted(options, key=lambda each: each[2] != scale.shape):
            if _fits(scale, wanted, granularity, turned):
                limit = self._scheme.amax_limit
                weight = FrozenWeight(codes, scale.reshape(wanted), granularity, count, limit)
                return weight._replace(input_scale=self._read_input_scale(weight, name))
        needs = " or ".join({f"{list(shape)} by {each!r}": None for each, _, shape in options})
        found = list(self._shards.entries[scale_name].shape)
        raise self._shards.fault(
            scale_name, f"has the shape {found}, but a weight of {list(codes.shape)} needs {needs}"
        )

    def dequantized(self, name: str, dtype: torch.dtype) -> Tensor:
        """For a layer that can't be frozen. FBGEMM's stacks are [experts, inputs, outputs]."""
        turned = self._scheme.method == "fbgemm_fp8" and len(self._shards.entries[name].shape) == 3
        weight = self.read(name, turned)
        values = torch.empty(weight.shape, dtype=dtype)
        for place, matrix in zip(
            values.view(-1, *weight.shape[-2:]), weight.matrices(), strict=True
        ):
            place.copy_(matrix.dequantize(dtype))
        return values.mT if turned else values
