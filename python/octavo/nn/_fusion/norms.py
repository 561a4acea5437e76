"""Tells by its values whether a module is an RMSNorm or a LayerNorm, however it is spelled."""

import copy
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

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
    """A `Norm` with the names of its parameters."""

    weight: str | None
    epsilon: float
    weight_offset: float
    bias: str | None
    is_centered: bool

    def of(self, module: torch.nn.Module) -> Norm:
        weight, bias = (name and getattr(module, name) for name in (self.weight, self.bias))
        return Norm(weight, self.epsilon, self.weight_offset, bias, self.is_centered)  # type: ignore[arg-type]


def _settings(module: torch.nn.Module) -> tuple[Any, ...]:
    """All that its forward could branch on, so that a change of any has it probed again."""
    return tuple([each for each in vars(module).items() if each[0] not in _MODULE_STATE])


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
    return all(type(value) in _SETTINGS for _, value in _settings(module)) and all(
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
            form = Form(weight, epsilon, offset, bias, is_centered)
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


def _described(parameters: Any) -> tuple[Any, ...]:
    return tuple([p if p is None else (type(p), p.shape, p.dtype) for p in parameters])


def _key(module: torch.nn.Module, forward: Any) -> tuple[Any, ...] | None:
    settings, parameters = _settings(module), torch_internals.own_parameters(module)
    if not _SETTINGS.issuperset([type(value) for _, value in settings]):
        return None
    # A subclass may inherit the forward, and override what that calls.
    return type(module), forward, settings, *parameters, _described(parameters.values())


def form_of(module: torch.nn.Module, forward: Any, width: int, rank: int = 3) -> Form | None:
    """`forward` is that of the module's own class."""
    key = _key(module, forward)
    try:
        hash(key)
    # A tuple among its settings may hold anything.
    except TypeError:
        return None
    form: Form | None = key and interned(
        (key, width, rank), lambda: _form(module, forward, width, rank)
    )  # type: ignore[assignment]
    return form


def describe(module: torch.nn.Module, forward: Any, width: int) -> tuple[Any, ...]:
    """For a compiler, which can't probe: the form, and the forward and settings that give it."""
    twin = copy.copy(module)
    twin.training = not module.training
    form = form_of(module, forward, width)
    if form is None or form != form_of(twin, forward, width):
        return ()
    settings = tuple(each for each in _settings(module) if each[0] != "training")
    return tuple(form), forward, settings


def described(module: torch.nn.Module, forward: Any, description: tuple[Any, ...]) -> Norm | None:
    if not description or description[1] is not forward:
        return None
    is_unchanged = all(getattr(module, name, None) == value for name, value in description[2])
    return (
        Form(*description[0]).of(module)
        if is_unchanged and _are_plain(module.parameters())
        else None
    )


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

    def key(self) -> object:
        """All that the other methods depend on. None if that can't be told."""
        return _key(self.module, self.forward)

    def examine(self, empty: Tensor) -> tuple[Any, torch.dtype | None]:
        """Its form, and the dtype of its result, which autocast on the real device has a say in."""
        if not _are_plain(self.module.parameters()):
            return None, None
        form = form_of(self.module, self.forward, empty.shape[-1], empty.ndim)
        return form, form and _dtype_of(lambda: self.forward(self.module, empty))

    def norm(self, form: Form) -> Norm:
        return form.of(self.module)


class FunctionCall:
    """As `ModuleCall`, of PyTorch's `layer_norm` or `rms_norm`."""

    def __init__(self, function: Any, arguments: Any, options: dict[str, Any]) -> None:
        self._call: Callable[[Tensor], Tensor] = lambda x: function(x, *arguments[1:], **options)
        self._norm: Any = as_called(function, arguments, options)

    def key(self) -> object:
        if self._norm is None:
            return None
        return _described((self._norm.weight, self._norm.bias)), self._norm.is_centered

    def examine(self, empty: Tensor) -> tuple[Any, torch.dtype | None]:
        is_plain = _are_plain((self._norm.weight, self._norm.bias))
        return None, _dtype_of(lambda: self._call(empty)) if is_plain else None

    def norm(self, _: object) -> Any:
        return self._norm


Candidate = ModuleCall | FunctionCall


def _dtype_of(compute: Callable[[], Tensor]) -> torch.dtype | None:
    try:
        return compute().dtype
    except RuntimeError:
        return None
