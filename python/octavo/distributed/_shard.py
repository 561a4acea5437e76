"""The tensor subclass through which FSDP2 lets a weight choose what it sends."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import gathered
from octavo._bridge.checks import NO_TORCH_FUNCTION, LayerWeight
from octavo._bridge.gathered import GatheredWeight
from octavo._bridge.strides import has_padded_rows
from octavo._bridge.torch_internals import PIN_MEMORY, TO_COPY, tree_map_only
from octavo._models.convert import dispatched
from octavo._ops.quantize import quantize, quantize_rows_into

_aten = torch.ops.aten
# What sharding, moving and materializing a parameter take. All else, such as an optimizer's state,
# comes out plain.
_KEEP_THE_CLASS = frozenset(
    (
        PIN_MEMORY,
        TO_COPY,
        _aten.alias,
        _aten.as_strided,
        _aten.clone,
        _aten.constant_pad_nd,
        _aten.detach,
        _aten.empty_like,
        _aten.new_zeros,
        _aten.slice,
        _aten.split,
        _aten.view,
    )
)


class _ShapeOfRows(tuple[int, ...]):
    def __ne__(self, other: Any) -> bool:
        return len(self) != len(other) or self[0] != other[0]


class _PaddedShard(Tensor):
    """So that all ranks send alike, FSDP wants uneven shards in the very shape of the longest.

    That leaves no room for scales. This one's shape is compared by its count of rows alone.
    """

    __torch_function__ = NO_TORCH_FUNCTION

    def size(self) -> _ShapeOfRows:  # type: ignore[override]
        return _ShapeOfRows(self.shape)


@functools.cache
def _input_record() -> Any:
    """Later releases of PyTorch take an input of any shape, as an `AllGatherInput`."""
    try:
        return importlib.import_module("torch.distributed.fsdp.experimental").AllGatherInput
    except (ImportError, AttributeError):
        return None


def _check_layer(layer: torch.nn.Module) -> bool:
    """Returns whether its weights are [experts, in_features, out_features]."""
    recipe = getattr(layer, "recipe", None)
    if recipe != gathered.RECIPE:
        now = "is no longer converted" if recipe is None else f"now has the recipe {recipe!r}"
        raise RuntimeError(
            f"octavo.distributed: the weight of a {type(layer).__name__} is gathered in FP8 for "
            f"{gathered.RECIPE!r}, but the layer {now}; convert it to {gathered.RECIPE!r} again, "
            "or load its state_dict into a new model"
        )
    return dispatched.is_transposed(layer)


def _pack(shard: Tensor, whole: torch.Size, ranks: int, is_transposed: bool) -> Any:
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
        (longest, *rows, gathered.packed_length(features)), dtype=gathered.PACKED
    )
    if length > 0:
        _quantize(shard.mT if is_transposed else shard, packed[:length])
    if record := _input_record():
        return record(packed, dim=0)
    return packed if whole[0] % ranks == 0 else packed.as_subclass(_PaddedShard)


def _quantize(rows: Tensor, packed: Tensor) -> None:
    features = rows.shape[-1]
    codes = gathered.codes_of(packed, features)
    if has_padded_rows(codes):
        scale = quantize_rows_into(rows, codes)
    else:
        cast = quantize(rows, power_of_two=True)
        codes.copy_(cast.data)
        scale = cast.scale
    gathered.exponents_of(packed, features).copy_(scale)


class ShardedWeight(LayerWeight):
    """A float weight, or a rank's rows of one. Every operator computes with the plain tensor."""

    plain: Tensor
    _stays_frozen = False

    def __new__(cls, plain: Tensor) -> "ShardedWeight":
        layout = plain.shape, plain.stride(), plain.storage_offset()
        weight: ShardedWeight = cls._wrapping(plain, plain.dtype, *layout)
        weight.plain = plain
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> "ShardedWeight":
        return ShardedWeight(inner["plain"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedWeight({self.plain!r})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        arguments, options = tree_map_only(cls, unwrapped, (arguments, options or {}))
        # Autograd's layer, above this one, hands back the wrapper that was changed in place.
        result = operator(*arguments, **options)
        if operator.overloadpacket in _KEEP_THE_CLASS:
            return tree_map_only(Tensor, cls, result)
        return result

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        """PyTorch's would change the wrapper's shape and dtype, and leave the old values."""
        self.plain = unwrapped(values).detach()
        Tensor.data.__set__(self, ShardedWeight(self.plain))  # type: ignore[attr-defined]

    def to(self, *arguments: Any, **options: Any) -> Tensor:
        """FSDP moves a wrapper by `Parameter(weight.to(device))`, which would unfreeze it.

        So a mark follows that one copy through the two calls that `Parameter` makes.
        """
        moved: Any = super().to(*arguments, **options)
        is_frozen = _is_parameter(self) and not self.requires_grad
        if is_frozen and moved.device != self.device and not torch.is_grad_enabled():
            moved._stays_frozen = True
        return moved  # type: ignore[no-any-return]

    def detach(self) -> Tensor:
        detached: Any = super().detach()
        if self._stays_frozen:
            detached._stays_frozen = True
        return detached  # type: ignore[no-any-return]

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        stays_frozen = vars(self).pop("_stays_frozen", False)
        return super().requires_grad_(requires_grad and not stays_frozen)

    @property
    def _fsdp_flattened(self) -> bool:
        """FSDP1 asks this of each parameter before it takes any."""
        raise RuntimeError(
            "octavo.distributed: FullyShardedDataParallel (FSDP1) was given a model with FP8 "
            "all-gather, but only FSDP2 can gather in FP8; use fully_shard, or leave out "
            "enable_fp8_all_gather"
        )

    def data_ptr(self) -> int:
        """Accelerate identifies parameters by it, and a wrapper's own is always 0."""
        return self.plain.data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _restored(self.plain.clone(), self.requires_grad, _is_parameter(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the values, such as a moving average, has to load without Octavo."""
        if not _is_parameter(self):
            return self.plain.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
        return _restored, (self.plain, self.requires_grad, True)

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: torch.nn.Module, policy: Any
    ) -> tuple[tuple[Any], Any]:
        """One tensor holds it all, because with a single rank FSDP drops any others."""
        is_transposed = _check_layer(module)
        rows = self.plain.to(policy.param_dtype or self.dtype)
        packed = _pack(rows, shape, mesh.size(), is_transposed)
        return (packed,), (shape, strides, is_transposed)

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], layout: Any, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """The weight is a view of FSDP's buffer, which FSDP frees and fills again in place."""
        if out is not None:
            return None
        shape, strides, is_transposed = layout
        return GatheredWeight(outputs[0][: shape[0]], shape, strides, dtype, is_transposed), ()


def unwrapped(tensor: Tensor) -> Tensor:
    return tensor.plain if isinstance(tensor, ShardedWeight) else tensor


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _restored(plain: Tensor, requires_grad: bool, is_parameter: bool) -> Tensor:
    weight = ShardedWeight(plain)
    if is_parameter:
        return torch.nn.Parameter(weight, requires_grad)
    return weight.requires_grad_(requires_grad)
