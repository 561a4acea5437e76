"""What a chain of calls makes of a head's logits, and the fused call that gives a loss on them.

It reads only shapes and dtypes, so it serves deferred tensors and a compiler's fake ones alike.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from octavo._bridge import torch_internals
from octavo._bridge.checks import FLOAT_DTYPES, is_wrapper
from octavo._layers.cross_entropy import REDUCTIONS, linear_cross_entropy
from octavo.nn._fusion.operations import spellings

MAX_LOSSES = 2
"""Of one call of a head. Each may hold a gradient of the weight until the backward pass."""

# Products of a few such factors stay far inside float32's range.
_FACTORS = (2.0**-24, 2.0**24)
_NO_CLASS = -(2**62)


def _spellings(names: str) -> list[Any]:
    """Dynamo's graphs also hold Python's own operators."""
    return spellings(names, operator)


_SUMS = _spellings("add __add__ __radd__")
_PRODUCTS = _spellings("mul __mul__ __rmul__")
_TANHS = _spellings("tanh")
_LOG_SOFTMAXES = _spellings("log_softmax")
_COMMUTATIVE = frozenset(_SUMS + _PRODUCTS)


class Call(NamedTuple):
    """A call of PyTorch's, without the logits that are its first argument."""

    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def __call__(self, logits: Tensor) -> Any:
        return self.function(logits, *self.arguments, **self.options)

    def named(self, *names: str) -> dict[str, Any]:
        return dict(zip(names, self.arguments, strict=False)) | self.options


def derivative_of(call: Call) -> Callable[[Tensor, Tensor], Tensor] | None:
    """From the gradient and the result, for the recorded calls that save their result."""
    if call.function in _TANHS:
        return torch.ops.aten.tanh_backward
    if call.function in _LOG_SOFTMAXES:
        return functools.partial(torch_internals.log_softmax_gradient, call.named("dim").get("dim"))
    return None


def split_call(
    function: Any, arguments: Any, options: dict[str, Any], is_logits: Callable[[Any], bool]
) -> tuple[Any, Call] | None:
    """The logits and the rest of a call, if they are its first argument or might as well be."""
    if function in _COMMUTATIVE and len(arguments) == 2 and not options and is_logits(arguments[1]):
        return arguments[1], Call(function, (arguments[0],), options)
    if not arguments and "input" in options:
        arguments = (options["input"],)
        options = {name: each for name, each in options.items() if name != "input"}
    if not arguments or not is_logits(arguments[0]):
        return None
    return arguments[0], Call(function, tuple(arguments[1:]), options)


def _reshaped(x: Tensor, *leading: int) -> Tensor:
    return x.reshape(*leading, x.shape[-1])


class Formula(NamedTuple):
    """`cap * tanh(scale * z)`, or `scale * z`, where z is the head's output plus `offsets`."""

    axis: int
    """Of the classes."""
    moves: tuple[Call, ...] = ()
    """They do to the rows of the head's input what was done to the rows of the logits."""
    offsets: tuple[Tensor, ...] = ()
    scale: float = 1.0
    cap: float | None = None
    log_sign: int = 0
    """1 after a log-softmax, and -1 once that is negated."""

    def after(self, call: Call, x: Tensor, y: Tensor) -> "Formula | None":
        """The formula of `y = call(x)`, for a function in `RULES`."""
        is_alike = y.dtype in FLOAT_DTYPES and y.device == x.device
        return RULES[call.function](self, call, x, y) if is_alike else None

    def moved(self, move: Call, axis: int) -> "Formula":
        return self._replace(axis=axis, moves=(*self.moves, move))

    def times(self, factor: float) -> "Formula | None":
        product = factor * (self.scale if self.cap is None else self.cap)
        if self.log_sign or not _FACTORS[0] <= product <= _FACTORS[1]:
            return None
        return self._replace(scale=product) if self.cap is None else self._replace(cap=product)

    def loss(self, call: Call, logits: Tensor) -> "Loss | None":
        """What `call(logits)` is, for a function in `LOSSES`."""
        return LOSSES[call.function](self, call, logits)


def _copy(formula: Formula, *_: object) -> Formula:
    return formula


def _keeps_classes_last(formula: Formula, x: Tensor, y: Tensor) -> bool:
    is_last = formula.axis == x.ndim - 1 and y.ndim > 0 and y.dtype == x.dtype
    return is_last and bool(y.shape[-1] == x.shape[-1])


def _view(formula: Formula, call: Call, x: Tensor, y: Tensor) -> Formula | None:
    sizes: Any = (*call.arguments, *call.options.values())
    sizes = sizes[0] if isinstance(sizes[0], (tuple, list)) else sizes
    if not _keeps_classes_last(formula, x, y) or isinstance(sizes[0], torch.dtype):
        return None
    return formula.moved(Call(_reshaped, tuple(sizes[:-1]), {}), y.ndim - 1)


def _regroup(formula: Formula, call: Call, x: Tensor, y: Tensor) -> Formula | None:
    return formula.moved(call, y.ndim - 1) if _keeps_classes_last(formula, x, y) else None


def _transpose(formula: Formula, call: Call, x: Tensor, _: Tensor) -> Formula:
    marked = torch.empty([1 + (axis == formula.axis) for axis in range(x.ndim)], device="meta")
    return formula.moved(call, call(marked).shape.index(2))


def _along_axis(formula: Formula, call: Call, x: Tensor, y: Tensor) -> Formula | None:
    axis = call.named("dim").get("dim")
    if type(axis) is not int or axis % x.ndim == formula.axis:
        return None
    return formula.moved(call, formula.axis - (axis % x.ndim < formula.axis) * (x.ndim - y.ndim))


def is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _axes_taken(item: object) -> int | None:
    if item is None or item is ...:
        return 0
    if isinstance(item, Tensor):
        return item.ndim if is_mask(item) else 1
    return 1 if type(item) in (int, torch.SymInt, slice) else None


def _index(formula: Formula, call: Call, x: Tensor, y: Tensor) -> Formula | None:
    index = call.arguments[0]
    items = [*index] if type(index) is tuple else [index]
    taken: list[Any] = [*map(_axes_taken, items)]
    if None in taken:
        return None
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    rest = x.ndim - sum(taken)
    items[at : at + 1], taken[at : at + 1] = [slice(None)] * rest, [1] * rest
    place = next(i for i in range(len(items)) if sum(taken[: i + 1]) > formula.axis)
    own, later = items[place], items[place + 1 :]
    is_whole = type(own) is slice and own.start is own.stop is own.step is None
    # A tensor among later indices may move its axes to the front.
    if not is_whole or any(isinstance(item, Tensor) for item in later):
        return None
    return formula.moved(call, y.ndim - 1 - sum(i is None or type(i) is slice for i in later))


def _number(call: Call) -> float | None:
    is_number = len(call.arguments) == 1 and type(call.arguments[0]) in (int, float, torch.SymFloat)
    return float(call.arguments[0]) if is_number and not call.options else None


def _multiply(formula: Formula, call: Call, *_: object) -> Formula | None:
    return formula.times(factor) if (factor := _number(call)) else None


def _divide(formula: Formula, call: Call, *_: object) -> Formula | None:
    return formula.times(1 / divisor) if (divisor := _number(call)) else None


def _tanh(formula: Formula, call: Call, *_: object) -> Formula | None:
    is_first = formula.cap is None and not formula.log_sign and not call.options
    return formula._replace(cap=1.0) if is_first else None


def is_row_of(row: Tensor, x: Tensor) -> bool:
    """Whether it is broadcast along all axes of `x` but the last."""
    is_row = 0 < row.ndim <= x.ndim and row.numel() == row.shape[-1] == x.shape[-1]
    return bool(is_row) and row.device == x.device


def _add(formula: Formula, call: Call, x: Tensor, _: Tensor) -> Formula | None:
    offset = call.arguments[0] if len(call.arguments) == 1 and not call.options else None
    is_bare = formula.scale == 1 and formula.cap is None and not formula.log_sign
    if not (is_bare and isinstance(offset, Tensor) and offset.dtype in FLOAT_DTYPES):
        return None
    if formula.axis != x.ndim - 1 or not is_row_of(offset, x):
        return None
    return formula._replace(offsets=(*formula.offsets, offset))


def _is_over_classes(formula: Formula, axis: object, x: Tensor) -> bool:
    return type(axis) is int and axis in (formula.axis, formula.axis - x.ndim)


def _log_softmax(formula: Formula, call: Call, x: Tensor, _: Tensor) -> Formula | None:
    fits = _is_over_classes(formula, call.named("dim").get("dim"), x) and formula.log_sign >= 0
    return formula._replace(log_sign=1) if fits else None


def _negate(formula: Formula, call: Call, *_: object) -> Formula | None:
    is_log = formula.log_sign and not call.options
    return formula._replace(log_sign=-formula.log_sign) if is_log else None


Rule = Callable[[Formula, Call, Tensor, Tensor], Formula | None]
_FUNCTIONS_OF: dict[Rule, list[Any]] = {
    _copy: [Tensor.to, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.contiguous],
    _view: _spellings("view reshape"),
    _regroup: _spellings("flatten squeeze unsqueeze"),
    _transpose: _spellings("transpose permute movedim swapaxes"),
    _along_axis: _spellings("narrow select"),
    _index: _spellings("__getitem__"),
    _multiply: _PRODUCTS,
    _divide: _spellings("div __truediv__"),
    _tanh: _TANHS,
    _add: _SUMS,
    _log_softmax: _LOG_SOFTMAXES,
    _negate: _spellings("neg __neg__"),
}
RULES = {function: rule for rule, functions in _FUNCTIONS_OF.items() for function in functions}


class Loss(NamedTuple):
    """A call on logits that `linear_cross_entropy` can give."""

    formula: Formula
    target: Tensor | None
    """None stands for any class, where all count alike."""
    options: dict[str, Any]
    dtype: torch.dtype | None = None
    """Of the plain call's result, where that doesn't follow from the logits and autocast."""
    keeps_axis: bool = False
    factor: int = 1

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """In float32. `x` is the head's input, in the dtype of its output."""
        axis, moves, offsets, scale, cap, _ = self.formula
        for move in moves:
            x = move(x)
        x = x if axis == x.ndim - 1 else x.movedim(axis, -1)
        for offset in offsets:
            bias = offset.flatten() if bias is None else bias.float() + offset.flatten()
        target = self.target
        if target is None:
            target = x.new_zeros(x.shape[:-1], dtype=torch.int64)
        elif target.ndim == x.ndim:
            target = target.squeeze(axis)
        # The head's own autocast has chosen the dtype of x.
        with torch.autocast(x.device.type, enabled=False):
            scale *= cap or 1
            loss = linear_cross_entropy(
                x, weight, target, bias, logit_scale=scale, softcap=cap, **self.options
            )
        loss = loss if self.factor == 1 else loss * self.factor
        return loss.unsqueeze(axis) if self.keeps_axis else loss


def _are_classes(target: object, shape: tuple[int, ...], logits: Tensor) -> bool:
    if not isinstance(target, Tensor) or is_wrapper(type(target)) or target.dtype != torch.int64:
        return False
    return target.device == logits.device and tuple(target.shape) == shape


def _class_loss(formula: Formula, given: dict[str, Any], logits: Tensor) -> Loss | None:
    target, ignored = given.get("target"), given.get("ignore_index", -100)
    reduction, smoothing = given.get("reduction", "mean"), given.get("label_smoothing", 0.0)
    if (
        formula.axis != 1
        or not _are_classes(target, (logits.shape[0], *logits.shape[2:]), logits)
        or any(given.get(name) is not None for name in ("weight", "size_average", "reduce"))
        or reduction not in REDUCTIONS
        or type(ignored) not in (int, torch.SymInt)
        or type(smoothing) not in (int, float, torch.SymFloat)
        or not 0 <= float(smoothing) <= 1
    ):
        return None
    options = {"ignore_index": int(ignored), "label_smoothing": float(smoothing)}
    return Loss(formula, target, {**options, "reduction": reduction})


_CLASS_LOSS_NAMES = ("target", "weight", "size_average", "ignore_index", "reduce", "reduction")


def _cross_entropy(formula: Formula, call: Call, logits: Tensor) -> Loss | None:
    given = call.named(*_CLASS_LOSS_NAMES, "label_smoothing")
    return _class_loss(formula, given, logits) if formula.log_sign >= 0 else None


def _nll_loss(formula: Formula, call: Call, logits: Tensor) -> Loss | None:
    given = call.named(*_CLASS_LOSS_NAMES)
    return _class_loss(formula, given, logits) if formula.log_sign > 0 else None


def _gather(formula: Formula, call: Call, logits: Tensor) -> Loss | None:
    """With `_sum`, this is how transformers' Trainer spells label smoothing."""
    given, axis = call.named("dim", "index"), formula.axis
    shape = (*logits.shape[:axis], 1, *logits.shape[axis + 1 :])
    fits = given.keys() == {"dim", "index"} and _is_over_classes(formula, given["dim"], logits)
    if formula.log_sign >= 0 or not fits or not _are_classes(given["index"], shape, logits):
        return None
    options = {"ignore_index": _NO_CLASS, "reduction": "none"}
    return Loss(formula, given["index"], options, logits.dtype, keeps_axis=True)


def _sum(formula: Formula, call: Call, logits: Tensor) -> Loss | None:
    given = call.named("dim", "keepdim")
    axis, keeps_axis = given.pop("dim", None), bool(given.pop("keepdim", False))
    dtype = given.pop("dtype", None)
    fits = not given and dtype in (None, *FLOAT_DTYPES) and _is_over_classes(formula, axis, logits)
    if formula.log_sign >= 0 or not fits:
        return None
    # Of the autocasts, only CUDA's sums in float32.
    is_widened = logits.is_cuda and torch.is_autocast_enabled("cuda")
    dtype = dtype or (torch.float32 if is_widened else logits.dtype)
    options = {"label_smoothing": 1.0, "reduction": "none"}
    return Loss(formula, None, options, dtype, keeps_axis, int(logits.shape[formula.axis]))


LOSSES: dict[Any, Callable[[Formula, Call, Tensor], Loss | None]] = {
    functional.cross_entropy: _cross_entropy,
    functional.nll_loss: _nll_loss,
    **dict.fromkeys((torch.gather, Tensor.gather), _gather),
    **dict.fromkeys((torch.sum, Tensor.sum), _sum),
}
