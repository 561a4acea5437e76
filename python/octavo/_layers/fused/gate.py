"""An MLP's activation and its product with up, on their own."""

import functools
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.block import Block
from octavo._bridge.checks import FLOAT_DTYPES, check_choice, check_tensor
from octavo._bridge.fields import Flat
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import as_padded_matrix
from octavo._layers.fused.operands import suits_kernels

_OPERATION = "activate"


def _squared_relu(x: Tensor) -> Tensor:
    rectified = x.relu()
    # Autocast would widen the result of `square`.
    return rectified * rectified


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "relu2": _squared_relu,
}
CORE_ACTIVATIONS = dict(_core.Activation.__members__)
FORMS = dict(_core.MlpForm.__members__)
#: The forms in which gate and up are the halves of one tensor.
JOINED = ("gate_up", "up_gate")


def check_activation(operation: str, activation: object) -> None:
    check_choice(operation, "activation", activation, ACTIVATIONS)


def can_fuse_gate(hidden_features: int) -> bool:
    """If not, `mlp` and `activate` run the activation in PyTorch."""
    return suits_kernels(hidden_features, _core.MAX_GATED_FEATURES)


def hidden_width(form: str, first_width: int) -> int:
    return first_width // 2 if form in JOINED else first_width


def core_gate(
    activation: str, form: str, first: Tensor | None, second: Tensor | None
) -> tuple[_core.Activation, _core.MlpForm, Tensor | None, Tensor | None]:
    return (
        CORE_ACTIVATIONS[activation],
        FORMS[form],
        None if first is None else as_padded_matrix(first),
        None if second is None else as_padded_matrix(second),
    )


def _check_operands(gate: Tensor, up: Tensor | None, form: str) -> None:
    check_tensor(_OPERATION, "gate", gate, FLOAT_DTYPES)
    if gate.ndim == 0 or (form in JOINED and gate.shape[-1] % 2 != 0):
        wanted = "[..., 2 * hidden_features]" if form in JOINED else "[..., hidden_features]"
        raise ValueError(f"octavo.{_OPERATION}: gate is {list(gate.shape)}, but must be {wanted}")
    if up is None:
        return
    if form != "gated":
        raise ValueError(
            f"octavo.{_OPERATION}: up came with the form {form!r}, but only 'gated' takes one; "
            "pass None"
        )
    check_tensor(_OPERATION, "up", up, FLOAT_DTYPES)
    if up.shape != gate.shape or up.dtype != gate.dtype:
        raise ValueError(
            f"octavo.{_OPERATION}: gate is {gate.dtype} of {list(gate.shape)} and up is {up.dtype} "
            f"of {list(up.shape)}, but they must share a dtype and a shape; convert one of them"
        )


class _Inputs(NamedTuple):
    gate: Tensor
    up: Tensor | None
    activation: str
    form: str


class _Outputs(NamedTuple):
    y: Tensor


class _Gate(Block[_Inputs, _Outputs]):
    inputs, outputs = _Inputs, _Outputs
    reads: ClassVar = {"gate": ("gate", "up"), "up": ("gate", "up")}

    def check(self, given: _Inputs) -> None:
        check_activation(_OPERATION, given.activation)
        check_choice(_OPERATION, "form", given.form, FORMS)
        _check_operands(given.gate, given.up, given.form)

    def sizes(self, given: _Inputs) -> tuple[int, ...]:
        shape = given.gate.shape
        return *shape[:-1], hidden_width(given.form, shape[-1])

    def allocate(self, given: _Inputs, sizes: tuple[int, ...]) -> _Outputs:
        return _Outputs(given.gate.new_empty(size=sizes))

    def forward(self, given: _Inputs, sizes: tuple[int, ...], out: _Outputs) -> CoreCall:
        return partial(
            _core.gate_forward, host, core_gate(given.activation, given.form, *given[:2]), out.y
        )

    def backward(
        self,
        given: _Inputs,
        sizes: tuple[int, ...],
        out: _Outputs,
        incoming: Flat,
        gradients: _Inputs,
    ) -> CoreCall:
        gate = core_gate(given.activation, given.form, *given[:2])
        return partial(
            _core.gate_backward, host, gate, as_padded_matrix(incoming[0]), gradients[:2]
        )


_GATE = _Gate(_OPERATION)


def activate(gate: Tensor, up: Tensor | None, activation: str, *, form: str = "gated") -> Tensor:
    """activation(gate) * up, or without `up` just activation(gate). It saves only its inputs.

    In the forms "gate_up" and "up_gate", `gate` holds both, as the halves of its last dimension.
    """
    given = _Inputs(gate, up, activation, "plain" if form == "gated" and up is None else form)
    is_row = isinstance(gate, Tensor) and gate.ndim > 0
    hidden = hidden_width(form, gate.shape[-1]) if is_row else 0
    if can_fuse_gate(hidden):
        y: Tensor = _GATE(given)
        return y
    _GATE.check(given)
    if form in JOINED:
        first, second = gate.split([hidden, hidden], -1)
        gate, up = (first, second) if form == "gate_up" else (second, first)
    activated = ACTIVATIONS[activation](gate)
    return activated if up is None else activated * up
