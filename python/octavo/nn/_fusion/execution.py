"""Carries out plans on the tensors of one call of a scope."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from octavo._bridge import torch_internals
from octavo._layers import fused
from octavo._layers.fused import Residual
from octavo._layers.rotary import rotate_heads
from octavo.nn._fusion.nodes import Call, Node
from octavo.nn._fusion.patterns import Gate
from octavo.nn._fusion.recording import Operation

COPIES_INPUTS = "_octavo_copies_inputs"
"""An attribute of a scope that is known to change a norm's input in place."""


class Plan(NamedTuple):
    actions: list[tuple[Callable[..., None], tuple[Any, ...]]]
    """Methods of `Execution`, with their arguments."""
    fusions: list[tuple[Node, list[str]]]
    """Layers, and what they are fused with."""


class Sum(NamedTuple):
    """result = residual + multiplier * a block's output."""

    residual: Node
    multiplier: float
    result: Node


class Layers(NamedTuple):
    """Projections, or with a gate an MLP."""

    layers: list[Any]
    x: Node
    norm: Node | None
    gate: Gate | None
    sum: Sum | None
    results: list[Node]


class Heads(NamedTuple):
    """One of q and k."""

    result: Node
    source: Node
    """What is normalized, or else rotated."""
    norm: Node | None
    is_transposed: bool
    """Whether the source has its heads before its tokens."""


class Rotary(NamedTuple):
    """What q and k must have in common."""

    tables: tuple[Node, ...]
    sizes: tuple[int, int, int]
    """The batch, its tokens, and a head."""
    source_dtype: torch.dtype
    dtype: torch.dtype
    pairs: bool
    half_tables: bool
    over_all_heads: bool
    heads_first: bool


def _have_own_graphs(weights: Sequence[Any]) -> bool:
    """As heads on frozen features do. A program may call `backward` once for each of them."""
    return torch.is_grad_enabled() and sum(getattr(w, "requires_grad", False) for w in weights) > 1


class _Observer(threading.local):
    notify: Callable[[object, list[str]], None] | None = None


_OBSERVER = _Observer()


@contextlib.contextmanager
def observing(notify: Callable[[object, list[str]], None]) -> Iterator[None]:
    """`notify` gets each fused layer, or the id of a float one's weight, and its fusions."""
    _OBSERVER.notify = notify
    try:
        yield
    finally:
        _OBSERVER.notify = None


def _without_repeats(mask: Any) -> Any:
    """Attention makes a float copy of a boolean mask, and saves that with all its repeats."""
    if type(mask) is not Tensor or mask.dtype is not torch.bool or mask.ndim != 4:
        return mask
    return mask[:1] if mask.stride(0) == 0 else mask


class Execution:
    def __init__(self, scope: torch.nn.Module, has_saving_hooks: bool) -> None:
        self._scope, self._has_saving_hooks = scope, has_saving_hooks
        # All three by the index of a node.
        self.values: dict[int, Any] = {}
        self.parameters: dict[int, Any] = {}
        self.handles: dict[int, weakref.ref[Any]] = {}
        # What a rotation has read, and doesn't save.
        self._unsaved: list[Tensor] = []
        # By the id of a norm's input: that, the autograd node that saves it, and it as passed on.
        self._normalized: dict[int, tuple[Tensor, Any, Tensor | None]] = {}

    def run(self, plan: Plan) -> None:
        for action, arguments in plan.actions:
            action(self, *arguments)
        if _OBSERVER.notify is not None:
            for node, fusions in plan.fusions:
                layer, weight, _ = self.parameters[node.index]
                _OBSERVER.notify(layer or id(weight), fusions)

    def _settle(self, node: Node, value: Any) -> None:
        """Nothing else may hold `value`: the deferred tensor takes its place."""
        handle = self.handles.get(node.index)
        if handle is not None and (tensor := handle()) is not None:
            # A dispatch mode may have kept what an operator gave.
            is_shared = torch_internals.has_dispatch_mode()
            torch_internals.become(tensor, value.view_as(value) if is_shared else value)
            # Any other attributes are the program's.
            del tensor.node, tensor.tape
            value = tensor
        self.values[node.index] = value

    def plainly(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        """A call of the program's own, on tensors that fused blocks may have made."""
        if function is functional.scaled_dot_product_attention:
            if "attn_mask" in options:
                options = options | {"attn_mask": _without_repeats(options["attn_mask"])}
            arguments = (
                *arguments[:2],
                *map(self._apart_from_joined, arguments[2:3]),
                *arguments[3:],
            )
        elif function is Tensor.view:
            # A fused block may have laid its result out otherwise than the plain code would.
            try:
                return function(*arguments, **options)
            except RuntimeError:
                function = Tensor.reshape
        return function(*arguments, **options)

    def _apart_from_joined(self, v: Tensor) -> Tensor:
        """As a view, v would keep q and k in memory as they were before their rotation."""
        is_joined = type(v) is Tensor and any(
            torch_internals.shares_memory(v, x) for x in self._unsaved
        )
        return v.clone() if is_joined and v.requires_grad else v

    def before_write(self, tensor: Tensor) -> None:
        """A plain norm may have saved a float32 copy of its input, so a program may change that."""
        for key, (x, grad_fn, _) in list(self._normalized.items()):
            if torch_internals.shares_memory(x, tensor):
                del self._normalized[key]
                # Under a checkpoint nothing is saved yet, and the second run will save a copy.
                vars(self._scope)[COPIES_INPUTS] = True
                if not self._has_saving_hooks:
                    torch_internals.save_copy_instead(grad_fn, x)

    # The input of a norm, which its block saves, and passes on to a later residual sum.

    def _should_pass(self, x: Tensor) -> bool:
        return x.requires_grad and id(x) not in self._normalized

    def _own(self, x: Tensor) -> Tensor:
        copies = COPIES_INPUTS in vars(self._scope) and torch.is_grad_enabled()
        return x.clone() if copies else x

    def _note_saved(self, x: Tensor, results: Sequence[Tensor], passes: bool) -> None:
        if (grad_fn := results[0].grad_fn) is not None:
            self._normalized.setdefault(id(x), (x, grad_fn, results[-1] if passes else None))

    def _residual(self, terms: Sum) -> Residual:
        x = self.values[terms.residual.index]
        passed = self._normalized.get(id(x), (None, None, None))[2]
        return Residual(x if passed is None else passed, terms.multiplier)

    # Actions.

    def call(self, node: Call) -> None:
        x = self.values[node.operands[0].index]
        if len(node.operands) == 1 and node.arguments and node.arguments[0] is node.operands[0]:
            result = self.plainly(node.function, (x, *node.arguments[1:]), node.options)
        else:
            call = Operation(node.function, node.arguments, node.options)
            result = call.on(lambda each: self.values[each.index])
        # A hook on saved tensors may have kept the result.
        is_shared = result is x or (self._has_saving_hooks and isinstance(result, Tensor))
        self._settle(node, result.view_as(result) if is_shared else result)

    def split(self, whole: Node, parts: list[Node]) -> None:
        pieces = self.values[whole.index].split([part.shape[-1] for part in parts], -1)
        for part, piece in zip(parts, pieces, strict=True):
            if piece.grad_fn is not None:
                torch_internals.allow_writes(piece)
            self._settle(part, piece)

    def add(self, branch: Node, terms: Sum) -> None:
        self._settle(terms.result, self._residual(terms).x + self.values[branch.index])

    def linear(self, node: Node) -> None:
        _, weight, bias = self.parameters[node.index]
        self._settle(node, functional.linear(self.values[node.source.index], weight, bias))

    def activate(self, node: Node, sources: list[Node], gate: Gate) -> None:
        first, *up = (self.values[each.index] for each in sources)
        y = fused.activate(first, up[0] if up else None, gate.activation, form=gate.form)
        self._settle(node, y)

    def normalize(self, node: Node, terms: Sum | None) -> None:
        x, norm = self.values[node.source.index], self.parameters[node.index]
        residual = terms and self._residual(terms)
        passes = terms is None and self._should_pass(x)
        results = fused.normalize(
            self._own(x), norm, dtype=node.dtype, residual=residual, passes_input=passes
        )
        self._note_saved(x, results, passes)
        self._settle(terms.result if terms else node, results[0])

    def layers(self, block: Layers) -> None:
        layers, x_node, norm_node, gate, terms, targets = block
        _, weights, biases = zip(*[self.parameters[each.index] for each in layers], strict=True)
        x = read = self.values[x_node.index]
        if not (x.requires_grad or gate or norm_node) and _have_own_graphs(weights):
            for layer in layers:
                self.layers(Layers([layer], x_node, None, None, None, [layer]))
            return
        residual, norm, passes = terms and self._residual(terms), None, False
        if norm_node is not None:
            norm, read = self.parameters[norm_node.index], self._own(x)
            if gate and terms and self.values[terms.residual.index] is x:
                residual = Residual(read, terms.multiplier)
            else:
                passes = self._should_pass(x)
        options = {"recipe": layers[0].recipe, "dtype": layers[0].dtype, "passes_input": passes}
        if gate:
            options["activation"], options["form"] = gate.activation, gate.form
        else:
            options["input_is_kept"] = not norm and torch_internals.is_saved_by_its_producer(x)
        run: Any = fused.mlp if gate else fused.project
        results = run(read, weights, biases, norm=norm, residual=residual, **options)
        if norm is not None:
            self._note_saved(x, results, passes)
        for target, result in zip(targets, results, strict=False):
            self._settle(target, result)

    def _tables(self, rotary: Rotary) -> list[Tensor]:
        """Cosines and sines, of [batch or 1, tokens, features]."""
        tables = [self.values[each.index] for each in rotary.tables]
        tokens, found = rotary.sizes[1], []
        for table in tables if len(tables) == 2 else (tables[0].real, tables[0].imag):
            padded = table[(None,) * (4 - table.ndim)] if table.ndim < 4 else table
            rows = padded.select(1 if rotary.heads_first else 2, 0)
            found.append(rows if rows.shape[1] == tokens else rows.expand(-1, tokens, -1))
        return found

    def rotate(self, both: list[Heads], rotary: Rotary) -> None:
        xs: list[Tensor] = []
        norms: list[Any] = []
        for _, source, norm, is_transposed in both:
            x = self.values[source.index]
            if rotary.over_all_heads:
                x = x.unflatten(-1, (-1, rotary.sizes[2]))
            xs.append(x.transpose(1, 2) if is_transposed else x)
            norms.append(norm and self.parameters[norm.index])
            if norm is None:
                self._unsaved.append(x)
        results = rotate_heads(
            xs,
            *self._tables(rotary),
            norms=norms,
            over_all_heads=rotary.over_all_heads,
            pairs=rotary.pairs,
            half_tables=rotary.half_tables,
            dtype=rotary.dtype,
        )
        for each, y in zip(both, results, strict=True):
            self._settle(each.result, y.transpose(1, 2) if rotary.heads_first else y)

    def normalize_heads(self, node: Node) -> None:
        x, norm = self.values[node.source.index], self.parameters[node.index]
        is_transposed = x.stride(1) < x.stride(2)
        xs = [x.transpose(1, 2) if is_transposed else x]
        (y,) = rotate_heads(xs, None, None, norms=[norm], dtype=node.dtype)
        self._settle(node, y.transpose(1, 2) if is_transposed else y)
