"""The parameter of a frozen layer. Its FP8 codes mean nothing without the layer's scales."""

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor

from octavo._bridge import torch_internals
from octavo._bridge.checks import LayerWeight, is_dtensor, with_local
from octavo._bridge.torch_internals import tree_leaves, tree_map_only

FROZEN_DTYPE = torch.float8_e4m3fn
WAY_OUT = "call octavo.unfreeze(model) first, or leave the layer out of freeze with filter="

_aten = torch.ops.aten
# With the views, these are what moving, sharding and broadcasting a parameter take.
_MOVES = frozenset(
    (
        torch_internals.PIN_MEMORY,
        torch_internals.TO_COPY,
        torch_internals.UNSAFE_VIEW,
        _aten.cat,
        _aten.clone,
        _aten.constant_pad_nd,
        _aten.flatten_dense_tensors,
        _aten.to,
        _aten.unflatten_dense_tensors,
    )
)
_READ_NOTHING = frozenset(
    (
        torch_internals.CAN_SHALLOW_COPY,
        _aten.empty_like,
        _aten.full_like,
        _aten.is_pinned,
        _aten.new_empty,
        _aten.new_empty_strided,
        _aten.new_full,
        _aten.new_ones,
        _aten.new_zeros,
        _aten.ones_like,
        _aten.rand_like,
        _aten.randn_like,
        _aten.record_stream,
        _aten.zeros_like,
    )
)


def refuse(operation: str) -> NoReturn:
    raise RuntimeError(
        f"octavo.freeze: {operation} takes a weight's values, but this weight is frozen, and holds "
        f"FP8 codes without their scales; {WAY_OUT}"
    )


class FrozenCodes(LayerWeight):
    """Can be viewed, copied, moved and sharded, but not cast, computed with or written."""

    codes: Tensor
    """What the layer's own passes read."""
    owner: object
    """Equal among the views and moves of one weight, whose scales fit them all. None fits any."""

    def __new__(
        cls, codes: Tensor, /, requires_grad: bool = False, owner: object = None, **_: object
    ) -> Any:
        """A parameter. accelerate makes one anew by its class, and may pass it all attributes."""
        if codes.dtype != FROZEN_DTYPE:
            refuse(f"assigning a tensor in {codes.dtype}")
        guarded = codes if isinstance(codes, FrozenCodes) else guard(codes.detach(), owner)
        return torch.nn.Parameter(guarded).requires_grad_(requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["codes"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> Any:
        return guard(inner["codes"])

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenCodes(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, torch.nn.Parameter):
            return FrozenCodes, (self.codes, self.requires_grad, self.owner)
        return guard, (self.codes, self.owner)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        rebuild, arguments = self.__reduce_ex__(None)
        return rebuild(*copy.deepcopy(arguments, memo))

    def fits(self, other: object) -> bool:
        """Whether `other` may take its place beside its scales."""
        return isinstance(other, FrozenCodes) and (
            self.owner is other.owner or self.owner is None or other.owner is None
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        kind, first, name = operator.overloadpacket, arguments[0], operator.name()
        given = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        owners = {each.owner for each in given if isinstance(each, cls)}
        owner = owners.pop() if len(owners) == 1 else None
        plain, options = tree_map_only(cls, unguard, (arguments, options or {}))

        if kind is _aten.copy_ and isinstance(first, cls) and first.fits(arguments[1]):
            operator(*plain, **options)
            return first
        if name == "c10d::broadcast_":
            # DistributedDataParallel's. As bytes, because gloo has no FP8.
            _, work = operator([each.view(torch.uint8) for each in plain[0]], *plain[1:], **options)
            return first, work
        if kind in _READ_NOTHING or (kind is _aten.equal and given[0].dtype == given[1].dtype):
            result = operator(*plain, **options)
        elif operator.is_view or kind in _MOVES:
            result = operator(*plain, **options)
            # A view as bytes is asked for the codes themselves.
            for each in () if kind is _aten.view else tree_leaves(result):
                if each.dtype != FROZEN_DTYPE:
                    refuse(f"a cast to {each.dtype}")
        else:
            refuse(name)
        return tree_map_only(
            Tensor, lambda each: guard(each, owner) if each.dtype == FROZEN_DTYPE else each, result
        )

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        if not self.fits(other):
            refuse("assigning to .data")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.codes = unguard(other)

    def is_floating_point(self) -> bool:
        """transformers and diffusers take a model's dtype from the first parameter that is."""
        return False

    def requires_grad_(self, mode: bool = True) -> Tensor:
        """FSDP moves a weight by `Parameter(weight.to(device))`, which mustn't make it train."""
        return super().requires_grad_(mode and isinstance(self, torch.nn.Parameter))

    def data_ptr(self) -> int:
        """Accelerate identifies parameters by it, and a wrapper's own is always 0."""
        return self.codes.data_ptr()

    def tolist(self) -> NoReturn:
        refuse("tolist")

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse("numpy")

    def __dlpack__(self, **_: object) -> NoReturn:
        refuse("DLPack")

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: torch.Size, strides: Any, module: torch.nn.Module, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        """The codes travel as bytes, whatever the policy's `param_dtype`."""
        rows = self.codes.view(torch.uint8)
        # FSDP wants as many from each rank, and only shards by rows can be uneven.
        if rows.shape[1:] == shape[1:] and (missing := -(-shape[0] // mesh.size()) - len(rows)):
            rows = torch.cat([rows, rows.new_zeros(missing, *shape[1:])])
        return (rows,), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], _: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """The weight is a view of FSDP's buffer, which FSDP frees and fills again in place."""
        return (guard(outputs[0].view(FROZEN_DTYPE), self.owner), ()) if out is None else None


def guard(codes: Any, owner: object = None) -> Any:
    """A tensor with the memory of `codes`. Of a DTensor, the local part is guarded."""
    if is_dtensor(codes):
        return with_local(codes, guard(codes.to_local(), owner))
    if isinstance(codes, FrozenCodes):
        codes = codes.codes
    layout = codes.shape, codes.stride(), codes.storage_offset()
    guarded = FrozenCodes._wrapping(codes, codes.dtype, *layout)
    guarded.codes, guarded.owner = codes, owner
    return guarded


def unguard(tensor: Any) -> Any:
    if is_dtensor(tensor):
        return with_local(tensor, unguard(tensor.to_local()))
    return tensor.codes if isinstance(tensor, FrozenCodes) else tensor
