"""Fuses under torch.compile, where nothing needs deferring: the compiler drops what nobody reads.

So each value is traced the plain way, with a note of where it came from, and a linear layer whose
input has a note reads that note's source. Rotations and residual sums are left to the compiler.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from octavo._bridge import torch_internals
from octavo._bridge.autograd import output_dtype
from octavo._layers import fused
from octavo._layers.fused import Norm
from octavo.nn import _fusion_guards as guards
from octavo.nn._fusion import lora, norms
from octavo.nn._fusion.operations import is_write_by_name, writes_by_option

_MULTIPLICATIONS = (torch.mul, Tensor.mul, Tensor.__mul__)
_RECTIFIERS = (functional.relu, torch.relu, Tensor.relu)
_SQUARES = (torch.square, Tensor.square)
_CHUNKS = (torch.chunk, Tensor.chunk)
_HOOKS = (Tensor.register_hook, Tensor.retain_grad)


class _Normalized(NamedTuple):
    x: Tensor
    norm: Norm


class _Projected(NamedTuple):
    x: Tensor
    weight: Any
    bias: Tensor | None
    recipe: str
    half: int | None = None


class _Activated(NamedTuple):
    activation: str
    gate: _Projected
    up: _Projected | None = None


class _Notes(TorchFunctionMode):
    def __init__(self, groups: list[list[Any]]) -> None:
        self.groups, self.graph = groups, torch_internals.traced_graph_id()
        self.is_grad_enabled = torch.is_grad_enabled()
        self.notes: list[tuple[Tensor, Any]] = []
        #: Outputs that were computed with those of another layer: the layer, the output, its note.
        self.ready: list[tuple[Any, Tensor, _Projected]] = []

    def note_of(self, tensor: Any) -> Any:
        if isinstance(tensor, Tensor) and torch.is_grad_enabled() == self.is_grad_enabled:
            for known, note in self.notes:
                if known is tensor:
                    return note
        return None

    def add(self, tensor: Tensor, note: Any) -> None:
        if note is not None and torch.is_grad_enabled() == self.is_grad_enabled:
            self.notes.append((tensor, note))

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        result = function(*arguments, **options)
        if self.graph != torch_internals.traced_graph_id():
            return result
        if is_write_by_name(function) or writes_by_option(options) or function in _HOOKS:
            if self.notes or self.ready:
                self.notes, self.ready = [], []
        elif function in _CHUNKS:
            note = self.note_of(arguments[0])
            if (
                isinstance(note, _Projected)
                and note.half is None
                and len(result) == 2
                and 2 * result[1].shape[-1] == arguments[0].shape[-1]
            ):
                self.add(result[0], _Projected(*note[:4], 0))
                self.add(result[1], _Projected(*note[:4], 1))
        elif function in (functional.layer_norm, functional.rms_norm):
            if arguments and (found := norms.as_called(function, arguments, options)):
                self.add(result, _Normalized(arguments[0], found))
        elif isinstance(result, Tensor) and len(arguments) > 0:
            self.add(result, self._elementwise(function, arguments, options))
        return result

    def _elementwise(self, function: Any, arguments: Any, options: Any) -> _Activated | None:
        note = self.note_of(arguments[0])
        if function in _MULTIPLICATIONS and len(arguments) == 2:
            other = self.note_of(arguments[1])
            first, up = (note, other) if isinstance(note, _Activated) else (other, note)
            if isinstance(first, _Activated) and first.up is None and isinstance(up, _Projected):
                return _Activated(first.activation, first.gate, up)
        elif isinstance(note, _Projected):
            if function is functional.silu:
                return _Activated("silu", note)
            if function is functional.gelu:
                return _Activated(
                    "gelu_tanh" if options.get("approximate") == "tanh" else "gelu", note
                )
            if function in _RECTIFIERS:
                return _Activated("relu", note)
        elif (
            isinstance(note, _Activated)
            and function in _SQUARES
            and note.activation == "relu"
            and note.up is None
        ):
            return _Activated("relu2", note.gate)
        return None

    def _input(self, x: Tensor) -> tuple[Tensor, Norm | None]:
        note = self.note_of(x)
        if isinstance(note, _Normalized) and fused.can_fuse_norm(note.x, note.norm):
            return note.x, note.norm
        return x, None

    def _mlp(self, hidden: Tensor, down: _Projected) -> Tensor | None:
        note = self.note_of(hidden)
        if not isinstance(note, _Activated) or not fused.can_fuse_gate(hidden.shape[-1]):
            return None
        gate, up = note.gate, note.up
        if up is None and gate.half is None:
            form, layers = "plain", [gate]
        elif up is not None and up.x is gate.x and gate.half is None and up.half is None:
            form, layers = "gated", [gate, up]
        elif (
            up is not None
            and up.x is gate.x
            and up.weight is gate.weight
            and {gate.half, up.half} == {0, 1}
        ):
            form, layers = "up_gate" if gate.half else "gate_up", [gate]
        else:
            return None
        if any(
            each.recipe != down.recipe
            or guards.input_rule(each.weight, None) != guards.input_rule(down.weight, None)
            for each in layers
        ):
            return None
        x, norm = self._input(gate.x)
        weights, biases = (
            [each.weight for each in (*layers, down)],
            [each.bias for each in (*layers, down)],
        )
        options: Any = {"activation": note.activation, "recipe": down.recipe, "form": form}
        return fused.mlp(x, weights, biases, norm=norm, dtype=output_dtype(hidden), **options)[0]

    def linear(
        self, layer: Any, x: Tensor, weight: Any, bias: Tensor | None, recipe: str
    ) -> Tensor:
        own = _Projected(x, weight, bias, recipe)
        with torch_internals.without_function_modes():
            # An exported graph would keep the projections that the MLP computes again.
            is_kept = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
            y = None if is_kept else self._mlp(x, own)
            if y is None:
                y, note = self._projection(layer, own)
                self.add(y, note)
        return y

    def _projection(self, layer: Any, own: _Projected) -> tuple[Tensor, _Projected]:
        """The note has the weight that gave the output, since an adapter's holds its seed."""
        is_usual = torch.is_grad_enabled() == self.is_grad_enabled
        for i, (known, _, note) in enumerate(self.ready):
            if is_usual and known is layer and note.x is own.x:
                return self.ready.pop(i)[1:]
        layers, parameters = [layer], None
        for group in self.groups if is_usual else ():
            if group[0] is layer and (parameters := _parameters_of(group)) is not None:
                layers = group
        weights, biases, _ = parameters or ([own.weight], [own.bias], None)
        x, norm = self._input(own.x)
        ys = fused.project(
            x, weights, biases, norm=norm, recipe=own.recipe, dtype=output_dtype(own.x)
        )
        notes = [_Projected(own.x, *each, own.recipe) for each in zip(weights, biases, strict=True)]
        self.ready += list(zip(layers[1:], ys[1:], notes[1:], strict=True))
        return ys[0], notes[0]


def _parameters_of(layers: list[Any]) -> guards.Parameters | None:
    """As `guards.parameters_of`, for layers that may have adapters."""
    found = [lora.adapted_parameters(each) if lora.is_lora(each) else None for each in layers]
    bases = [each if own is None else own[0] for each, own in zip(layers, found, strict=True)]
    if (parameters := guards.parameters_of(bases)) is None:
        return None
    bare, biases, recipe = parameters
    weights = [each if own is None else own[1] for each, own in zip(bare, found, strict=True)]
    return weights, biases, recipe


def current() -> _Notes | None:
    mode = torch_internals.innermost_function_mode()
    is_own = isinstance(mode, _Notes) and mode.graph == torch_internals.traced_graph_id()
    return mode if is_own else None  # type: ignore[return-value]


def run(forward: Any, scope: Any, groups: Any, arguments: Any, options: Any) -> Any:
    layers = [[getattr(scope, name) for name in group] for group in groups]
    if (outer := current()) is not None:
        outer.groups += layers
        return forward(scope, *arguments, **options)
    notes: Any = _Notes(layers)
    # Inside a checkpoint, Dynamo takes entering a mode for a side effect.
    torch_internals.with_side_effects(lambda: notes.__enter__())
    try:
        return forward(scope, *arguments, **options)
    finally:
        torch_internals.with_side_effects(lambda: notes.__exit__(None, None, None))


def norm(forward: Any, module: torch.nn.Module, description: tuple[Any, ...], x: Any) -> Any:
    y = forward(module, x)
    notes = current()
    if notes is not None and (found := norms.described(module, forward, description)):
        notes.add(y, _Normalized(x, found))
    return y
