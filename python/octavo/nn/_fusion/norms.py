"""Tells by its values whether a module is an RMSNorm or a LayerNorm, however it is spelled."""

import copy
import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from octavo import _core
from octavo._bridge import torch_internals
from octavo._bridge.checks import PLAIN_TYPES
from octavo._layers.fused import Norm
from octavo.nn._fusion.expressions import interned

# Smooth ones. With a clamp, a selection or a look at the values, a probe would prove nothing.
# Nor would it of the gradient, with `detach`.
_OPERATOR_NAMES = """
    add add_ sub sub_ mul mul_ div div_ pow rsqrt sqrt reciprocal mean sum var var_mean neg
    linalg_vector_norm native_layer_norm _fused_rms_norm _to_copy clone alias view
    _unsafe_view expand unsqueeze squeeze ones ones_like
"""
_OPERATORS = frozenset(_OPERATOR_NAMES.split())
_MODULE_STATE = frozenset(vars(torch.nn.Module())) - {"training"} | {
    "_is_hf_initialized",
    "_octavo_fused",
}
_SETTINGS = frozenset((bool, int, float, str, type(None), tuple, torch.Size, torch.dtype))
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)
_TOLERANCE = 1e-4
_MIN_EPSILON_ROW, _ROW_SIZES = 2.0**-24, (1.0, 1e-3, 1e3)
# For 16-bit rows, whose squares must stay within float16's range.
_NARROW_TOLERANCE, _MIN_NARROW_ROW = 0.03, 2.0**-8


class Form(NamedTuple):
    """A `Norm` with the places of its parameters among all that its module has."""

    weight: int | None
    epsilon: float
    weight_offset: float
    bias: int | None
    is_centered: bool

    def of(self, parameters: Sequence[Any]) -> Norm:
        weight, epsilon, weight_offset, bias, is_centered = self
        return Norm(
            None if weight is None else parameters[weight],
            epsilon,
            weight_offset,
            None if bias is None else parameters[bias],
            is_centered,
        )


def _settings(module: torch.nn.Module) -> Any:
    """All that its forward could branch on, so that a change of any has it probed again.

    None unless they are all plain values.
    """
    return _core.settings_of(module, _MODULE_STATE, _SETTINGS)


def _with_parameters(module: torch.nn.Module, values: dict[str, Tensor]) -> torch.nn.Module:
    twin = copy.copy(module)
    torch_internals.replace_parameters(twin, values)
    return twin


def _is_self_contained(module: torch.nn.Module, forward: Any) -> bool:
    """Whether it reads only its parameters and its plain attributes."""
    function = inspect.unwrap(forward)
    if not inspect.isfunction(function) or any(
        True for _ in (*module.children(), *module.buffers())
    ):
        return False
    outside = inspect.getclosurevars(function)
    return _settings(module) is not None and all(
        isinstance(value, _CODE)
        for value in (*outside.globals.values(), *outside.nonlocals.values())
    )


def _epsilon(module: torch.nn.Module, y: Tensor, x: Tensor) -> float:
    """From rows so small that it is all of the divisor. An attribute has its exact value."""
    measured = ((x.norm() / y.norm()) ** 2 - x.square().mean()).item()
    known = (value for _, value in _settings(module) if type(value) is float)
    return next(
        (each for each in known if abs(each - measured) <= 1e-3 * each), float(f"{measured:.4g}")
    )


def _probe(module: torch.nn.Module, forward: Any, width: int, rank: int) -> Form | None:
    names = [name for name, _ in module.named_parameters()]
    shapes = {parameter.shape for parameter in module.parameters()}
    if len(names) > 2 or shapes - {(width,)} or not _is_self_contained(module, forward):
        return None
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def run(x: Tensor, values: dict[str, Tensor]) -> Tensor:
        rows = x.view(*(min(len(x), 2),) * (rank - 2), -1, width)
        twin = _with_parameters(module, {name: each.to(x.dtype) for name, each in values.items()})
        before = dict(vars(twin))
        with (
            torch.enable_grad(),
            torch_internals.only_operators(_OPERATORS),
            torch.autocast("cpu", enabled=False),
        ):
            y: Tensor = forward(twin, rows.clone())
        # A fused block would skip whatever it notes in its attributes.
        is_pure = all(name in before and before[name] is each for name, each in vars(twin).items())
        fits = is_pure and y.shape == rows.shape
        return (y.reshape(x.shape) if fits else torch.zeros_like(x)).double()

    def is_alike_in_16_bits(row: Tensor, values: dict[str, Tensor]) -> bool:
        """Its epsilon may depend on the dtype."""
        wanted = run(row, values)
        errors = (run(row.to(each), values) - wanted for each in (torch.bfloat16, torch.float16))
        return all(error.norm() <= _NARROW_TOLERANCE * wanted.norm() for error in errors)

    # Every leading axis is longer than 1, so that a mean over one shows.
    sizes = torch.tensor(_ROW_SIZES * 2 ** max(rank - 2, 0), device="cpu")
    x = (normal(len(sizes), width) + 0.5) * sizes[:, None]
    values = {name: normal(width) for name in names}
    found = run(x, values)
    roles = [*itertools.permutations([*names, None, None][:2])]
    for (weight, bias), offset, is_centered in itertools.product(roles, (0.0, 1.0), (False, True)):
        if weight is None and offset:
            continue
        neutral = {
            name: torch.full(
                (width,), 1 - offset if name == weight else 0.0, dtype=torch.float32, device="cpu"
            )
            for name in names
        }
        tiny = (x[:1] - x[0].mean()) * _MIN_EPSILON_ROW
        epsilon = _epsilon(module, run(tiny, neutral), tiny.double())
        rows = x.double() - is_centered * x.double().mean(-1, keepdim=True)
        wanted = rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        wanted = wanted * (1 if weight is None else offset + values[weight]) + (
            0 if bias is None else values[bias]
        )
        if 0 < epsilon < 1 and torch.allclose(found, wanted, _TOLERANCE, _TOLERANCE):
            row = x[:1] * max(epsilon**0.5, _MIN_NARROW_ROW)
            places: Any = {name: i for i, name in enumerate(torch_internals.own_parameters(module))}
            form = Form(places.get(weight), epsilon, offset, places.get(bias), is_centered)
            return form if is_alike_in_16_bits(row, neutral) else None
    return None


def _form(module: torch.nn.Module, forward: Any, width: int, rank: int) -> Form | None:
    try:
        return _probe(module, forward, width, rank)
    # Any module may come here, and fail in any way on an input that isn't meant for it.
    except Exception:
        return None


def _are_plain(parameters: Any) -> bool:
    return all(each is None or type(each) in PLAIN_TYPES for each in parameters)


def settings_key(module: torch.nn.Module, forward: Any) -> tuple[Any, ...] | None:
    """With its parameters' types, shapes and dtypes, all that its form depends on."""
    if (settings := _core.settings_of(module, _MODULE_STATE, _SETTINGS)) is None:
        return None
    # A subclass may inherit the forward, and override what that calls.
    return type(module), forward, settings, *torch_internals.own_parameters(module)


def form_of(module: torch.nn.Module, forward: Any, width: int, rank: int = 3) -> Form | None:
    """`forward` is that of the module's own class."""
    key, own = settings_key(module, forward), torch_internals.own_parameters(module).values()
    described = tuple([p if p is None else (type(p), p.shape, p.dtype) for p in own])
    try:
        hash(key)
    # A tuple among its settings may hold anything.
    except TypeError:
        return None
    form: Form | None = key and interned(
        (key, described, width, rank), lambda: _form(module, forward, width, rank)
    )  # type: ignore[assignment]
    return form


def describe(module: torch.nn.Module, forward: Any, width: int) -> tuple[Any, ...]:
    """For a compiler, which can't probe: the form, and all that it follows from."""
    twin = copy.copy(module)
    twin.training = not module.training
    form = form_of(module, forward, width)
    if form is None or form != form_of(twin, forward, width):
        return ()
    settings = tuple(each for each in _settings(module) if each[0] != "training")
    return tuple(form), forward, settings, tuple(torch_internals.own_parameters(module))


def described(module: torch.nn.Module, forward: Any, description: tuple[Any, ...]) -> Norm | None:
    if not description or description[1] is not forward:
        return None
    is_unchanged = all(getattr(module, name, None) == value for name, value in description[2])
    own = torch_internals.own_parameters(module)
    fits = is_unchanged and tuple(own) == description[3] and _are_plain(own.values())
    return Form(*description[0]).of([*own.values()]) if fits else None


def as_called(function: Any, arguments: Any, options: dict[str, Any]) -> Norm | None:
    """Of a call of PyTorch's `layer_norm` or `rms_norm`."""
    is_centered = function is functional.layer_norm
    names = ("weight", "bias", "eps") if is_centered else ("weight", "eps")
    given: Any = dict(zip(("input", "normalized_shape", *names), arguments, strict=False)) | options
    x, shape, weight, bias = (
        given.get(name) for name in ("input", "normalized_shape", "weight", "bias")
    )
    epsilon = given.get("eps", 1e-5 if is_centered else None)
    if epsilon is None and x.dtype is torch.float32:
        epsilon = torch.finfo(x.dtype).eps
    if epsilon is None or isinstance(shape, int) or tuple(shape) != x.shape[-1:]:
        return None
    if any(each is not None and each.shape != x.shape[-1:] for each in (weight, bias)):
        return None
    return Norm(weight, epsilon, 0.0, bias, is_centered)


class ModuleCall(NamedTuple):
    """A call that may be of a norm."""

    module: torch.nn.Module
    forward: Any

    def examine(self, empty: Tensor) -> tuple[Any, Sequence[Any], torch.dtype | None]:
        """Its form, its parameters, and its result's dtype, in which autocast has a say."""
        parameters = [*torch_internals.own_parameters(self.module).values()]
        if not _are_plain(parameters):
            return None, parameters, None
        form = form_of(self.module, self.forward, empty.shape[-1], empty.ndim)
        return form, parameters, form and _dtype_of(lambda: self.forward(self.module, empty))


class FunctionCall(NamedTuple):
    """As `ModuleCall`, of PyTorch's `layer_norm` or `rms_norm`."""

    function: Any
    others: tuple[Any, ...]
    options: dict[str, Any]
    norm: Norm

    def examine(self, empty: Tensor) -> tuple[Any, Sequence[Any], torch.dtype | None]:
        weight, epsilon, weight_offset, bias, is_centered = self.norm
        dtype = None
        if _are_plain((weight, bias)):
            dtype = _dtype_of(lambda: self.function(empty, *self.others, **self.options))
        return Form(0, epsilon, weight_offset, 1, is_centered), (weight, bias), dtype


Candidate = ModuleCall | FunctionCall


def _dtype_of(compute: Callable[[], Tensor]) -> torch.dtype | None:
    try:
        return compute().dtype
    except RuntimeError:
        return None
