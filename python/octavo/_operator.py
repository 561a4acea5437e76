"""Makes a call of the core a PyTorch operator, and skips the dispatcher where nothing needs it."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from octavo import _core
from octavo._checks import PLAIN_TYPES, check_one_device
from octavo._gathered import GatheredWeight, for_pass

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("octavo", "DEF")
_OPTION_TYPES = frozenset((type(None), bool, int, float, str, torch.dtype))


def _is_misaligned(tensor: torch.Tensor) -> bool:
    """A weight that is mapped from a checkpoint file, such as GPT-2's, may start at any byte."""
    return tensor.is_cpu and tensor.data_ptr() % tensor.itemsize != 0


def _aligned(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor) and _is_misaligned(argument):
        return argument.detach().clone()
    return argument


def is_direct(tensors: list[Any]) -> bool:
    """Whether nothing traces the call, and these are tensors that the core can read as they lie."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    ) and _core.can_read(PLAIN_TYPES, tensors)


def operator(
    schema: str,
    outputs: Callable[..., Any],
    *,
    differentiable: bool = False,
    operation: str = "",
    one_device: bool = True,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Registers a function under `schema`. `outputs` takes its arguments and only allocates.

    Errors call it `operation`, by default its own name.
    """
    name = schema.partition("(")[0]
    # Users know a pass by its layer's name, and fused layers as `linear`.
    layer = name.removesuffix("_forward").removesuffix("_backward").replace("fused", "linear")

    def outputs_on_one_device(*arguments: Any) -> Any:
        # One meta tensor brings a call here, which would hand back memory that nothing wrote.
        if one_device:
            check_one_device(operation or layer, *arguments)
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
            tensors = [argument for argument in arguments if type(argument) not in _OPTION_TYPES]
            if is_direct(tensors):
                return function(*arguments)
            if not torch.compiler.is_compiling() and GatheredWeight in map(type, tensors):
                # Its own dispatch does the same, in several times the host time.
                return call(*for_pass(arguments, differentiable))
            return dispatched(*arguments)

        return cast("Callable[Arguments, Result]", call)

    return register
