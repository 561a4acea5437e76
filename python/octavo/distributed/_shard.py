"""The tensor subclass through which FSDP2 lets a weight choose what it sends."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from octavo._checks import LayerWeight
from octavo._gathered import GatheredWeight
from octavo.distributed import _packing

_aten = torch.ops.aten
# What sharding, moving and materializing a parameter take. All else, such as an optimizer's state,
# comes out plain.
_KEEP_THE_CLASS = frozenset(
    (
        _aten._pin_memory,
        _aten._to_copy,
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

    def data_ptr(self) -> int:
        """Accelerate tells parameters apart by it, and a wrapper's own is always 0."""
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
        is_transposed = _packing.check_layer(module)
        rows = self.plain.to(policy.param_dtype or self.dtype)
        packed = _packing.pack(rows, shape, mesh.size(), is_transposed)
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
