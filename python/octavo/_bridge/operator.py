"""Makes a call of the core a PyTorch operator, and skips the dispatcher where nothing needs it."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from octavo import _core
from octavo._bridge import products
from octavo._bridge.checks import PLAIN_TYPES, check_one_device
from octavo._bridge.gathered import GatheredWeight, for_pass
from octavo._bridge.torch_internals import is_plain_eager

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LIBRARY = torch.library.Library("octavo", "DEF")
_DIRECT_TYPES = frozenset(
    (*PLAIN_TYPES, type(None), bool, int, float, str, list, torch.dtype, torch.Size)
)


def _aligned(argument: Any) -> Any:
    """A weight that is mapped from a checkpoint file, such as GPT-2's, may start at any byte."""
    if isinstance(argument, torch.Tensor) and argument.data_ptr() % argument.itemsize != 0:
        return argument.detach().clone()
    return argument


def operator(
    schema: str,
    outputs: Callable[..., Any],
    *,
    operation: str = "",
    differentiable: bool = False,
    one_device: bool = True,
    multiply_adds: Callable[..., Any] | None = None,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Registers a function under `schema`.

    Args:
        schema: as for `torch.library`.
        outputs: takes the function's arguments, and only allocates.
        operation: what errors call it; by default its own name.
        differentiable: whether it gets a backward from `torch.library.register_autograd`.
        one_device: whether its tensors must share a device.
        multiply_adds: takes the function's arguments, if it holds products.
    """
    name = schema.partition("(")[0]

    def fake(*arguments: Any) -> Any:
        # A single meta argument dispatches here, and the call would return unwritten memory.
        if one_device:
            check_one_device(operation or name, *arguments)
        products.announce()
        return outputs(*arguments)

    def register(function: Callable[..., Any]) -> Callable[Arguments, Result]:
        _LIBRARY.define(schema)
        _LIBRARY.impl(
            name, lambda *given: function(*map(_aligned, given)), "CompositeExplicitAutograd"
        )
        if not differentiable:
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"octavo::{name}", fake, lib=_LIBRARY)
        packet = getattr(torch.ops.octavo, name)
        dispatched = packet.default
        if multiply_adds is not None:
            products.declare(packet, multiply_adds)

        def call(*arguments: Any) -> Any:
            if is_plain_eager() and _DIRECT_TYPES.issuperset(map(type, arguments)):
                try:
                    return function(*arguments)
                except (RuntimeError, ValueError, BufferError):
                    # The core refuses a meta, negated or misaligned tensor before it does any work.
                    # Asking only now lets the usual call describe each tensor once.
                    tensors = tuple(each for each in arguments if isinstance(each, torch.Tensor))
                    if _core.signature(PLAIN_TYPES, tensors) is not None:
                        raise
            elif not torch.compiler.is_compiling():
                if is_plain_eager() and GatheredWeight in map(type, arguments):
                    # Its own dispatch does the same, in several times the host time.
                    return call(*for_pass(arguments))
                products.announce()
            return dispatched(*arguments)

        return cast("Callable[Arguments, Result]", call)

    return register
