"""Fake quantization whose scale comes from earlier calls, so that a tensor is read only once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from octavo._bridge.checks import FLOAT_DTYPES, FP8_DTYPES, check_dtype, check_tensor
from octavo.graph._calls import Calls, read_all_records, read_peak, record
from octavo.graph._fake_quantize import fake_quantize, fake_quantize_gradient, round_trip

_OPERATION = "graph.DelayedScaling"


def _finite_amax(x: Tensor) -> Tensor:
    """0 stands for one that says nothing of later tensors, as after a loss scaler's overflow."""
    return x.abs().max().float().nan_to_num(0.0, 0.0)


def _scale(peak: Tensor, amax: Tensor | None, largest: float) -> Tensor:
    """`amax` stands in for the peak of an empty history. With neither, the scale is 1."""
    if amax is not None:
        peak = torch.where(peak > 0, peak, amax)
    # The least scale whose inverse is finite. Under `dynamic=True` a named float is a symbol, which
    # Dynamo fails to pass to a second checkpoint.
    return (peak / largest).clamp(min=2.0**-126).masked_fill(peak == 0, 1.0)


def _scale_and_amax(
    x: Tensor, find_scale: Callable[[Tensor | None], Tensor], steady: bool
) -> tuple[Tensor, Tensor]:
    """A steady scale comes first, so that the product which computes `x` can round it too."""
    if steady:
        return find_scale(None), _finite_amax(x)
    amax = _finite_amax(x)
    return find_scale(amax), amax


class _RoundAndRecordGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        history: Tensor,
        token: Tensor,
        dtype: torch.dtype,
        steady: bool,
        training: bool,
    ) -> Tensor:
        # Not saved: a hook might copy it, and autograd would refuse one that has been changed.
        ctx.history, ctx.token = history, token
        ctx.dtype, ctx.steady, ctx.training = dtype, steady, training
        ctx.is_compiled = torch.compiler.is_compiling()
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            find = partial(_scale, ctx.history.max(), largest=torch.finfo(ctx.dtype).max)
            scale, amax = _scale_and_amax(gradient, find, ctx.steady)
            if ctx.training:
                record(ctx.history, ctx.token, amax, True, ctx.is_compiled)
        return round_trip(gradient, scale, ctx.dtype), None, None, None, None, None


class DelayedScaling(torch.nn.Module):
    """`fake_quantize`, with the scale that fits the largest amax of the last calls.

    In training mode each call records its amax in the float32 buffer `amax_history`, newest first,
    unless that is zero or not finite. While the history is empty, a call uses its own amax. A call
    that gradient checkpointing repeats uses the scale of its first run, and records nothing.

    Args:
        history: How many calls are remembered.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`. Without it, e5m2 only for a gradient.
        gradient: Makes it `fake_quantize_gradient`. The history is then that of the gradients, and
            the backward pass reads and records it.
    """

    amax_history: Tensor

    def __init__(
        self, history: int = 16, dtype: torch.dtype | None = None, *, gradient: bool = False
    ) -> None:
        if not hasattr(history, "__index__") or isinstance(history, bool):
            raise TypeError(f"octavo.{_OPERATION}: history is {history!r}, but must be an integer")
        if history < 1:
            raise ValueError(f"octavo.{_OPERATION}: history is {history}, but must be at least 1")
        if dtype is None:
            dtype = torch.float8_e5m2 if gradient else torch.float8_e4m3fn
        check_dtype(_OPERATION, "dtype", dtype, FP8_DTYPES)
        super().__init__()
        self.dtype = dtype
        self.gradient = bool(gradient)
        self.register_buffer("amax_history", torch.zeros(history, dtype=torch.float32))
        self._start_calls(steady=False)

    def reset_parameters(self) -> None:
        """Empties the history."""
        self.amax_history.zero_()
        self._start_calls(steady=False)

    def forward(self, x: Tensor) -> Tensor:
        history, token = self.amax_history, self._calls.token
        check_tensor(_OPERATION, "x", x, FLOAT_DTYPES)
        if x.device != history.device:
            raise ValueError(
                f"octavo.{_OPERATION}: x is on {x.device}, but amax_history is on "
                f"{history.device}; move the module with .to()"
            )
        if x.numel() == 0:  # it has no amax, but its products still need FP8 operands
            return (fake_quantize_gradient if self.gradient else fake_quantize)(x, 1.0, self.dtype)
        if torch.compiler.is_compiling():
            read_all_records()
        # A scale that can't depend on x lets a compiler take the amax and the codes from one read.
        steady = torch.compiler.is_compiling() and self._calls.steady
        if self.gradient:
            y: Tensor = _RoundAndRecordGradient.apply(  # type: ignore[no-untyped-call]
                x, history, token, self.dtype, steady, self.training
            )
            return y
        return fake_quantize(x, self._next_scale(x, steady), self.dtype)

    def _next_scale(self, x: Tensor, steady: bool) -> Tensor:
        history, token = self.amax_history, self._calls.token
        peak = read_peak(history, token, torch.is_grad_enabled())
        scale, amax = _scale_and_amax(x.detach(), partial(self._find_scale, peak), steady)
        if self.training:
            record(history, token, amax, False, torch.compiler.is_compiling())
        return scale

    def _find_scale(self, peak: Tensor, amax: Tensor | None) -> Tensor:
        arguments = (peak, amax, torch.finfo(self.dtype).max)
        if not torch.compiler.is_compiling():
            return _scale(*arguments)
        # Within a checkpoint, a compiler would recompute the peak in the backward pass, from a
        # history that has changed. What one checkpoint hands to another, it saves.
        scale: Tensor = checkpoint(_scale, *arguments, use_reentrant=False)
        return scale

    def extra_repr(self) -> str:
        return f"history={len(self.amax_history)}, dtype={self.dtype}, gradient={self.gradient}"

    def _start_calls(self, steady: bool) -> None:
        self._calls = Calls(self.amax_history.new_zeros(()), steady)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DelayedScaling":
        """The history follows the model's device, but not its dtype."""
        history = self.amax_history
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        device = self.amax_history.device
        if history.is_meta:
            self.amax_history = torch.zeros_like(history, device=device)
        else:
            self.amax_history = history.to(device)
        if device != history.device:
            self._calls.read_records()
            self._start_calls(steady=self._calls.steady and not history.is_meta)
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        # With assign=True the buffer is the checkpoint's own tensor.
        history = self.amax_history = self.amax_history.float()
        self._start_calls(steady=not history.is_meta and bool(history.any()))
