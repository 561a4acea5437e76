"""Sorts PyTorch's functions by what a tape does with them."""

import enum
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from octavo._bridge import torch_internals


class Kind(enum.IntEnum):
    ARITHMETIC = enum.auto()
    """Smooth but for ReLU, so that a probe tells what it computes. No clamp, no selection."""
    CAST = enum.auto()
    RESHAPE = enum.auto()
    SELECTION = enum.auto()
    """Other views of one tensor."""
    LINEAR = enum.auto()
    NORM = enum.auto()
    WRITE = enum.auto()
    """It may change or free its arguments' memory."""
    CONSTRUCTOR = enum.auto()
    """PyTorch doesn't announce the tensors among its data."""
    GRADIENT = enum.auto()
    """It asks for its argument's gradient."""
    BACKWARD = enum.auto()
    OTHER = enum.auto()


RECORDED = frozenset((Kind.ARITHMETIC, Kind.CAST, Kind.RESHAPE, Kind.SELECTION))


def spellings(names: str, *other_homes: object) -> list[Any]:
    """The functions and methods of PyTorch that have these names."""
    homes = (torch, Tensor, functional, *other_homes)
    return [getattr(home, name) for name in names.split() for home in homes if hasattr(home, name)]


_KINDS = {
    function: kind
    for kind, functions in {
        Kind.ARITHMETIC: spellings(
            "add sub mul div neg pow square addcmul __add__ __radd__ __sub__ __rsub__ __mul__ "
            "__rmul__ __truediv__ __neg__ __pow__ silu gelu relu sigmoid tanh erf cat concat stack "
            "view_as_complex view_as_real"
        ),
        Kind.CAST: [*spellings("to type_as"), Tensor.float, Tensor.half, Tensor.bfloat16],
        Kind.RESHAPE: spellings("view reshape flatten unflatten unsqueeze squeeze contiguous"),
        Kind.SELECTION: spellings("__getitem__ narrow chunk split unbind transpose permute"),
        Kind.LINEAR: [functional.linear],
        Kind.NORM: [functional.layer_norm, functional.rms_norm],
        Kind.CONSTRUCTOR: spellings("tensor as_tensor asarray new_tensor"),
        Kind.GRADIENT: [Tensor.register_hook, Tensor.retain_grad],
        Kind.BACKWARD: [torch.autograd.grad, Tensor.backward],
    }.items()
    for function in functions
}
_WRITES = frozenset(("__setitem__", "__set__", "untyped_storage", "storage", "numpy", "data_ptr"))


@functools.lru_cache(maxsize=4096)
def kind_of(function: Any) -> Kind:
    if function in _KINDS:
        return _KINDS[function]
    # A collective writes to its first argument.
    if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
        return Kind.WRITE
    is_write = is_write_by_name(function) or torch_internals.is_mutating_operator(function)
    return Kind.WRITE if is_write else Kind.OTHER


def is_write_by_name(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name.startswith("__i"):
        return name not in ("__int__", "__index__", "__invert__", "__iter__")
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def writes_by_option(options: dict[str, Any]) -> bool:
    return options.get("out") is not None or bool(options.get("inplace"))
