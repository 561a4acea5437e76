"""Turns a rank's rows of a weight into what it sends."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from octavo import _gathered
from octavo._convert import dispatched
from octavo._layout import has_padded_rows
from octavo._quantize import quantize, quantize_rows_into


class _ShapeOfRows(tuple[int, ...]):
    def __ne__(self, other: Any) -> bool:
        return len(self) != len(other) or self[0] != other[0]


class _PaddedShard(Tensor):
    """So that all ranks send alike, FSDP wants uneven shards in the very shape of the longest.

    That leaves no room for scales. This one's shape is compared by its count of rows alone.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def size(self) -> _ShapeOfRows:  # type: ignore[override]
        return _ShapeOfRows(self.shape)


def _for_fsdp(packed: Tensor, is_even: bool) -> Any:
    """Later releases of PyTorch have a record for an input of a shape of its own."""
    if record := _input_record():
        return record(packed, dim=0)
    return packed if is_even else packed.as_subclass(_PaddedShard)


@functools.cache
def _input_record() -> Any:
    try:
        return importlib.import_module("torch.distributed.fsdp.experimental").AllGatherInput
    except (ImportError, AttributeError):
        return None


def check_layer(layer: torch.nn.Module) -> bool:
    """Returns whether its weights are [experts, in_features, out_features]."""
    recipe = getattr(layer, "recipe", None)
    if recipe != _gathered.RECIPE:
        now = "is no longer converted" if recipe is None else f"now has the recipe {recipe!r}"
        raise RuntimeError(
            f"octavo.distributed: the weight of a {type(layer).__name__} is gathered in FP8 for "
            f"{_gathered.RECIPE!r}, but the layer {now}; convert it to {_gathered.RECIPE!r} again, "
            "or load its state_dict into a new model"
        )
    return dispatched.is_transposed(layer)


def pack(shard: Tensor, whole: torch.Size, ranks: int, is_transposed: bool) -> Any:
    """The packed rows of `shard`, padded to the length of the longest rank's."""
    if shard.ndim == len(whole) and shard.shape[1:] != whole[1:]:
        raise ValueError(
            f"octavo.distributed: a weight of {list(whole)} is sharded into {list(shard.shape)}, "
            "but FP8 all-gather needs sharding by rows; have shard_placement_fn give Shard(0)"
        )
    length = len(shard)
    longest = max(length, -(-whole[0] // ranks))
    *rows, features = (whole[2], whole[1]) if is_transposed else whole[1:]
    packed = shard.new_empty(
        (longest, *rows, _gathered.packed_length(features)), dtype=_gathered.PACKED
    )
    if length > 0:
        _quantize(shard.mT if is_transposed else shard, packed[:length])
    return _for_fsdp(packed, whole[0] % ranks == 0)


def _quantize(rows: Tensor, packed: Tensor) -> None:
    features = rows.shape[-1]
    codes = _gathered.codes_of(packed, features)
    if has_padded_rows(codes):
        scale = quantize_rows_into(rows, codes)
    else:
        cast = quantize(rows, power_of_two=True)
        codes.copy_(cast.data)
        scale = cast.scale
    _gathered.exponents_of(packed, features).copy_(scale)
