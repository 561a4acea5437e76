"""Works out what an operation on deferred tensors gives, without computing it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES
from octavo.nn._fusion.expressions import (
    LEADING,
    Expression,
    derived,
    interned,
    leaf,
    substituted,
)
from octavo.nn._fusion.nodes import Call, Given, Node
from octavo.nn._fusion.operations import Kind

_CAST_DTYPES = {
    Tensor.float: torch.float32,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
}


class Operation(NamedTuple):
    """A call with nodes in the place of its tensors."""

    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def operands(self) -> tuple[Node, ...]:
        found: list[Node] = []
        substituted((self.arguments, tuple(self.options.values())), Node, found.append)
        return tuple(found)

    def on(self, value_of: Callable[[Any], Any]) -> Any:
        options = {name: substituted(each, Node, value_of) for name, each in self.options.items()}
        return self.function(*substituted(self.arguments, Node, value_of), **options)

    def structure(self, expressions: dict[Node, Any]) -> object:
        """Can be hashed, and is the same for any count of tokens."""

        def frozen(value: Any) -> object:
            if type(value) is slice:
                return slice, value.start, value.stop, value.step
            if type(value) in (list, tuple):
                return type(value), *map(frozen, value)
            return expressions[value] if isinstance(value, Node) else value

        return self.function, frozen(self.arguments), frozen([*self.options.items()])

    def node(self, index: int, shape: Any, dtype: torch.dtype) -> Call:
        call = Call(index, self.operands(), shape, dtype)
        call.function, call.arguments, call.options = self
        return call


def _or_none(make: Callable[[], Any]) -> Any:
    """An operation that fails on a probe runs the plain way, and raises there if it is wrong."""
    try:
        return make()
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None


def _with_expression(node: Call, expression: Any, operands: dict[Node, Any]) -> Call:
    node.expression = expression
    for operand, own in operands.items():
        node.leaves |= {own: operand} if operand.is_leaf else operand.leaves
    return node


def _view_expressions(kind: Kind, call: Operation, shapes: Sequence[torch.Size]) -> list[Any]:
    """An expression for each result, or None where it moves the leading axes."""
    x = call.operands()[0]
    source, nothing = x.as_operand, [None] * len(shapes)
    if source is None or any(shape[: source.rank] != x.shape[: source.rank] for shape in shapes):
        return nothing
    trailing = shapes[0][source.rank :]
    # Short of heads, a reshape splits or merges what the patterns take as tokens and heads.
    is_short = source.rank < len(LEADING) or (source in source.views and len(trailing) <= 1)
    if kind is Kind.RESHAPE and is_short:
        return nothing

    def make() -> list[Expression | None]:
        probes: Any
        if kind is Kind.RESHAPE:
            probes = source.probe.reshape(LEADING + trailing)
        else:
            probes = call.on(lambda _: source.probe)
        probes = [probes] if isinstance(probes, Tensor) else probes
        return [derived([source], probe, source.dtype, is_view=True) for probe in probes]

    key = (source, trailing) if kind is Kind.RESHAPE else call.structure({x: source})
    found: list[Any] | None = interned(key, lambda: _or_none(make))
    return found if found is not None and len(found) == len(shapes) else nothing


def _views(kind: Kind, call: Operation, index: int) -> tuple[list[Call], Any] | None:
    x, *others = call.operands()
    outline = torch.empty(x.shape, dtype=x.dtype, device="meta")
    results = None if others else _or_none(lambda: call.on(lambda _: outline))
    parts = [results] if isinstance(results, Tensor) else results
    if not parts or any(part.dtype != x.dtype for part in parts):
        return None
    found = _view_expressions(kind, call, [part.shape for part in parts])
    whole = call.node(index, parts[0].shape, x.dtype)
    if isinstance(results, Tensor):
        return [whole], _with_expression(whole, found[0], {x: x.as_operand})
    nodes = []
    for i, (part, expression) in enumerate(zip(parts, found, strict=True)):
        item = Operation(operator.getitem, (whole, i), {}).node(index + 1 + i, part.shape, x.dtype)
        nodes.append(_with_expression(item, expression, {x: x.as_operand}))
    # The tuple of all parts is no leaf, or the parts' expressions would seem to end at it.
    whole.expression = next(filter(None, found), None)
    return [whole, *nodes], tuple(nodes)


def _operand_expression(node: Node, first: Node, rank: int) -> Expression | None:
    """None unless it has the leading axes of `first`, which an ordinary tensor may broadcast."""
    is_given, count = type(node) is Given, len(first.shape) - rank
    if not is_given:
        own = node.as_operand
        return own if own and own.rank == rank and node.shape[:rank] == first.shape[:rank] else None
    leading, trailing = node.shape[:-count], node.shape[-count:]
    pairs = zip(reversed(leading), reversed(first.shape[:rank]), strict=False)
    fits = len(trailing) == count and len(leading) <= rank and all(a in (1, b) for a, b in pairs)
    is_float = node.dtype in FLOAT_DTYPES or node.dtype is torch.complex64
    return leaf(node.index, rank, trailing, node.dtype, True) if fits and is_float else None


def _arithmetic(call: Operation, index: int, device: torch.device) -> Call | None:
    first = next(each for each in call.operands() if type(each) is not Given)
    if first.as_operand is None:
        return None
    rank = first.as_operand.rank
    operands: dict[Node, Any] = {x: _operand_expression(x, first, rank) for x in call.operands()}
    if None in operands.values():
        return None

    def empty(node: Node) -> Tensor:
        """On the real device, whose autocast has a say in the dtype. No kernel runs."""
        return torch.empty((0,) * rank + operands[node].trailing, dtype=node.dtype, device=device)

    def make() -> Expression | None:
        probe, outline = call.on(lambda node: operands[node].probe), call.on(empty)
        # A new axis, as of a stack, may be as long as the probe's leading one that it displaces.
        if outline.shape != (0,) * rank + probe.shape[rank:]:
            return None
        return derived([*operands.values()], probe, outline.dtype, is_view=False)

    autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    key = call.structure(operands), autocast and torch.get_autocast_dtype(device.type), device.type
    expression = interned(key, lambda: _or_none(make))
    if expression is None:
        return None
    node = call.node(index, first.shape[:rank] + expression.trailing, expression.dtype)
    return _with_expression(node, expression, operands)


def _cast(call: Operation, index: int, device: torch.device) -> tuple[list[Call], Any] | None:
    """A fused block rounds once, at its end, so a cast only tells the dtype."""
    x, *targets = (*call.arguments, *call.options.values())
    dtype = _CAST_DTYPES.get(call.function, x.dtype)
    for target in targets:
        if isinstance(target, (torch.dtype, Node)):
            dtype = getattr(target, "dtype", target)
        elif not isinstance(target, torch.device) or target != device:
            return None
    if type(x) is Given or dtype == x.dtype:
        return None if type(x) is Given else ([], x)
    source = x.as_operand
    if source is None or dtype not in FLOAT_DTYPES or x.dtype not in FLOAT_DTYPES:
        return None
    expression = interned((source, dtype), lambda: derived([source], source.probe, dtype, False))
    node = Operation(Tensor.to, (x, dtype), {}).node(index, x.shape, dtype)
    return expression and ([node], _with_expression(node, expression, {x: source}))


def record(
    kind: Kind, call: Operation, index: int, device: torch.device
) -> tuple[list[Call], Any] | None:
    """The new nodes, from `index` on, and those of the result. None if it can't be deferred."""
    if kind is Kind.CAST:
        return _cast(call, index, device)
    if kind is not Kind.ARITHMETIC:
        return _views(kind, call, index)
    node = _arithmetic(call, index, device)
    return None if node is None else ([node], node)
