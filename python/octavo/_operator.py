"""Makes a call of the core a PyTorch operator, and skips the dispatcher where nothing needs it."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("octavo", "DEF")
_PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_OPTION_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))


def _is_misaligned(tensor: torch.Tensor) -> bool:
    """A weight that is mapped from a checkpoint file, such as GPT-2's, may start at any byte."""
    return tensor.is_cpu and tensor.data_ptr() % tensor.itemsize != 0


def _aligned(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor) and _is_misaligned(argument):
        return argument.detach().clone()
    return argument


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether something is tracing the call, or the core can't read a tensor as it lies."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for argument in arguments:
        kind = type(argument)
        if kind in _OPTION_TYPES:
            continue
        if kind not in _PLAIN_TYPES or argument.is_neg() or argument._is_zerotensor():
            return True
        if not argument.is_cuda and (argument.is_meta or _is_misaligned(argument)):
            return True
    return False


def operator(
    schema: str, outputs: Callable[..., Any], *, differentiable: bool = False
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Registers a function under `schema`. `outputs` takes its arguments and only allocates."""
    name = schema.partition("(")[0]
    operation = name.removesuffix("_forward").removesuffix("_backward")

    def outputs_on_one_device(*arguments: Any) -> Any:
        devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
        # One meta tensor brings a call here, which would hand back memory that nothing wrote.
        if len(devices) > 1:
            places = " and ".join(sorted(map(str, devices)))
            raise ValueError(
                f"octavo.{operation}: the tensors are on {places}; move them to one device"
            )
        return outputs(*arguments)

    def register(function: Callable[..., Any]) -> Callable[Arguments, Result]:
        def on_aligned_tensors(*arguments: Any) -> Any:
            return function(*map(_aligned, arguments))

        _LIBRARY.define(schema)
        _LIBRARY.impl(name, on_aligned_tensors, "CompositeExplicitAutograd")
        # A differentiable operator gets its formula from `torch.library.register_autograd`.
        if not differentiable:
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"octavo::{name}", outputs_on_one_device, lib=_LIBRARY)
        dispatched = getattr(torch.ops.octavo, name).default

        def call(*arguments: Any) -> Any:
            return (dispatched if _needs_dispatcher(arguments) else function)(*arguments)

        return cast("Callable[Arguments, Result]", call)

    return register
