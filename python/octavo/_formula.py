"""Autograd for a layer with one output, through the dispatcher or past it."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from octavo._engine import entry_of, refuse_function_transforms
from octavo._operator import is_direct

Results = tuple[Any, ...]


def register_formula(
    name: str, save: Callable[..., None], backward: Callable[..., tuple[Tensor | None, ...]]
) -> None:
    """Gives an operator the `backward` of its `autograd.Function`, which has one input more."""

    def operator_backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return backward(ctx, *gradients)[:-1]

    torch.library.register_autograd(
        f"octavo::{name}_forward", operator_backward, setup_context=save
    )


class Formula:
    """Ties two passes together. The forward one gives the output, then what it leaves for backward.

    Args:
        name: that of the forward operator, less `_forward`.
        forward: that operator.
        run_forward: the function behind it.
        save: as a `setup_context`.
        backward: gives a gradient or None for each of the operator's arguments, and one more None.
        reports: how many results after the output are for the caller too. They have no gradient.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Results],
        run_forward: Callable[..., Results],
        save: Callable[[Any, tuple[Any, ...], Results], None],
        backward: Callable[..., tuple[Tensor | None, ...]],
        reports: int = 0,
    ) -> None:
        def save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
            save(ctx, inputs, output)
            ctx.mark_non_differentiable(*(saved for saved in output[1:] if saved is not None))
            ctx.set_materialize_grads(False)

        def run_and_save(ctx: Any, *inputs: Any) -> Any:
            """The last input is the function that runs the pass."""
            arguments = inputs[:-1]
            output = inputs[-1](*arguments)
            save(ctx, arguments, output)
            if not reports:
                return output[0]
            ctx.mark_non_differentiable(*output[1 : 1 + reports])
            ctx.set_materialize_grads(False)
            return output[: 1 + reports]

        register_formula(name, save_for_operator, backward)
        # The same formula without the dispatcher, whose host time eager mode can't afford.
        passes = {"forward": staticmethod(run_and_save), "backward": staticmethod(backward)}
        self._function: Any = type(f"_{name.title()}", (torch.autograd.Function,), passes)
        self._forward, self._run_forward = forward, run_forward
        self._for_caller = slice(1 + reports) if reports else 0
        #: Takes the operator's arguments and `run_forward`, if `is_direct` holds of the tensors.
        self.enter: Callable[..., Tensor] = entry_of(self._function)

    def apply(self, operation: str, *arguments: Any) -> Tensor:
        """The output of a layer without reports, for the operator's arguments."""
        return cast("Tensor", self.run(operation, *arguments))

    def run(self, operation: str, *arguments: Any) -> Any:
        """The same, but with reports a tuple of the output and those."""
        if torch.compiler.is_compiling():
            return self._forward(*arguments)[self._for_caller]
        refuse_function_transforms(operation)
        if is_direct([argument for argument in arguments if isinstance(argument, Tensor)]):
            return self.enter(*arguments, self._run_forward)
        return self._function.apply(*arguments, self._forward)
