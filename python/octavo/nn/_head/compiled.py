"""Fuses a head with its loss under torch.compile, as a pass over the graph that Dynamo captures.

The head is traced the plain way and marked, so whatever the pass doesn't know stays right. Logits
that the graph only returns are taken out of it, and are deferred when it has run.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg
from torch.nn import functional

from octavo._bridge import torch_internals
from octavo.nn._head import logits, pending
from octavo.nn._head.formula import (
    LOSSES,
    MAX_LOSSES,
    RULES,
    Call,
    Formula,
    Loss,
    is_mask,
    split_call,
)

_MIN_ROWS = "octavo_head_min_rows"
_READERS_OF_WEIGHTS = (functional.linear, functional.embedding)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _function(node: Node) -> Any:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None)
    if node.target is getattr:
        return getattr(getattr(Tensor, str(node.args[1]), None), "__get__", None)
    return node.target if node.op == "call_function" else None


class _Template:
    """A structure with nodes in it, to be filled with their values when the graph runs."""

    def __init__(self, structure: Any) -> None:
        self.nodes: list[Node] = []
        self._structure = map_arg(structure, self._getter)

    def _getter(self, node: Node) -> Any:
        self.nodes.append(node)
        return operator.itemgetter(len(self.nodes) - 1)

    def filled(self, values: Any) -> Any:
        def fill(each: Any) -> Any:
            return each(values) if type(each) is operator.itemgetter else each

        return map_aggregate(self._structure, fill)


class _Uses:
    """What a graph does with one head's logits, up to their first reader."""

    def __init__(self, root: Node, formula: Formula, min_size: int) -> None:
        self.formulas = {root: formula}
        #: For each recorded node, its operand and its call.
        self.steps: dict[Node, tuple[Node, Call]] = {}
        self.losses: dict[Node, Loss] = {}
        self.is_read = False
        self._min_size = min_size
        self._node_of: dict[int, Node] = {}
        for node in root.graph.nodes:
            is_use = any(each in self.formulas for each in node.all_input_nodes)
            if is_use and node.op != "output" and not self._takes(node):
                self.is_read = True
                break

    def _value_of(self, node: Node) -> Any:
        if isinstance(value := _example(node), (Tensor, torch.SymInt)):
            self._node_of[id(value)] = node
        return value

    def _is_member(self, argument: object) -> bool:
        return isinstance(argument, Node) and argument in self.formulas

    def _takes(self, node: Node) -> bool:
        function = _function(node)
        if function in logits.METADATA:
            return True
        found = split_call(function, node.args, dict(node.kwargs), self._is_member)
        if found is None or any(map(self._is_member, _Template(found[1]).nodes)):
            return False
        source, call = found
        x, y, formula = _example(source), _example(node), self.formulas[source]
        traced: Any = map_arg(call, self._value_of)
        if not isinstance(y, Tensor) or y.requires_grad != x.requires_grad:
            return False
        if function in LOSSES:
            is_worthwhile = len(self.losses) < MAX_LOSSES and x.numel() >= self._min_size
            if is_worthwhile and (loss := formula.loss(traced, x)):
                with_nodes: Any = map_aggregate(
                    loss, lambda each: self._node_of.get(id(each), each)
                )
                self.losses[node] = with_nodes._replace(dtype=y.dtype)
        elif function in RULES and _can_wait(traced) and (after := formula.after(traced, x, y)):
            self.formulas[node], self.steps[node] = after, found
        return node in self.losses or node in self.steps

    def leading_to(self, results: list[Node]) -> list[Node]:
        """The recorded nodes that `results` need, in order."""
        needed = set(results)
        for node, (source, _) in reversed(self.steps.items()):
            needed |= {source} if node in needed else set()
        return [node for node in self.steps if node in needed]


def _can_wait(call: Call) -> bool:
    """Not with a tensor that the graph writes to, or a mask, whose count only the data tells."""
    tensors = (each for each in torch_internals.tree_leaves(call) if isinstance(each, Tensor))
    return not any(is_mask(each) or torch_internals.version_of(each) for each in tensors)


def _copied(node: Any, dtype: torch.dtype) -> Any:
    """The compiler drops a copy unless the graph writes to the original."""
    if node is None:
        return None
    copy = node.graph.call_method("to", (node, dtype), {"copy": True})
    copy.meta["example_value"] = _example(node).to(dtype, copy=True)
    return copy


def _replace_loss(node: Node, loss: Loss, operands: tuple[Any, ...]) -> None:
    template = _Template((loss, operands))

    def head_with_loss(*values: Any) -> Tensor:
        filled, given = template.filled(values)
        result: Tensor = filled(*given).to(filled.dtype)
        return result

    node.op, node.target = "call_function", head_with_loss
    node.args, node.kwargs = tuple(template.nodes), {}
    template.nodes.clear()


class _Returned(NamedTuple):
    """Logits that a graph returned, as places in its results and calls on the head's output."""

    operands: tuple[Any, ...]
    min_rows: int
    needs_gradient: bool
    steps: list[tuple[int, Call]]
    places: list[tuple[int, int]]

    def deferred(self) -> Iterator[tuple[int, Tensor]]:
        x, weight, bias = self.operands
        watch_inputs()
        with torch.set_grad_enabled(self.needs_gradient):
            # A CUDA graph reuses the memory of its results.
            x, bias = logits.copies(x, bias, x.dtype)
            values: list[Tensor] = [logits.defer(x, weight, bias, self.min_rows)]
            for source, call in self.steps:
                values.append(call(values[source]))
        return ((place, values[i]) for place, i in self.places)


def _fuse(root: Node, results: list[Any]) -> _Returned | None:
    """Fuses the losses of one head. What it returns stands for the logits among `results`."""
    x, weight, bias = root.args
    y, min_rows = _example(root), root.meta.pop(_MIN_ROWS)
    if not isinstance(weight, Node) or any(
        user.target not in _READERS_OF_WEIGHTS and user.op != "output" for user in weight.users
    ):
        return None
    uses = _Uses(root, Formula(y.ndim - 1), min_rows * y.shape[-1])
    places = {i: node for i, node in enumerate(results) if node in uses.formulas}
    # Outside the graph, a log-softmax would lack its autocast.
    is_deferred = bool(places) and not any(uses.formulas[node].log_sign for node in places.values())
    is_deferred = is_deferred and not uses.is_read and bool(uses.losses or y.requires_grad)
    if not uses.losses and not is_deferred:
        return None
    with root.graph.inserting_before(root):
        operands = _copied(x, y.dtype), weight, _copied(bias, y.dtype)
    for node, loss in uses.losses.items():
        _replace_loss(node, loss, operands)
    if not is_deferred:
        return None
    order = [root, *uses.leading_to([*places.values()])]
    steps = [(order.index(uses.steps[node][0]), uses.steps[node][1]) for node in order[1:]]
    indices = [(place, order.index(node)) for place, node in places.items()]
    return _Returned(operands, min_rows, y.requires_grad, steps, indices)


def _drop_unused(root: Node) -> None:
    """The back end "eager" drops nothing by itself."""
    for user in list(root.users):
        if _function(user) in RULES and user.graph is root.graph and root in user.all_input_nodes:
            _drop_unused(user)
    if not root.users:
        root.graph.erase_node(root)


def _heads(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if _MIN_ROWS in node.meta]


def _compile_with_heads(compiler: Any, module: GraphModule, examples: list[Any]) -> Any:
    # A checkpoint's body is a graph of its own, whose results have to be tensors with values.
    for body in list(module.modules())[1:]:
        if isinstance(body, GraphModule) and (roots := _heads(body.graph)):
            for root in roots:
                _fuse(root, [])
                _drop_unused(root)
            body.recompile()
    graph, roots = module.graph, _heads(module.graph)
    output, inputs = graph.output_node(), graph.find_nodes(op="placeholder")
    results: list[Any] = [*output.args[0]]  # type: ignore[misc]
    template = _Template([each for root in roots if (each := _fuse(root, results))])
    taken = {place for each in template.filled(template.nodes) for place, _ in each.places}
    kept = [place for place in range(len(results)) if place not in taken]
    outputs = [results[place] for place in kept]
    outputs += [node for node in dict.fromkeys(template.nodes) if node not in inputs + outputs]
    output.args = (tuple(outputs),)
    for root in roots:
        _drop_unused(root)
    module.recompile()
    compiled = compiler(module, examples)
    if not taken:
        return compiled
    sources, count = [(inputs + outputs).index(node) for node in template.nodes], len(results)

    def run(*arguments: Any) -> tuple[Any, ...]:
        computed = compiled(*arguments)
        # The graph's own loss goes past the node of the logits, which would save the weight.
        for node in filter(None, {getattr(each, "grad_fn", None) for each in computed}):
            node.register_prehook(lambda _: pending.save_weights())
        values, by_place = (*arguments, *computed), dict(zip(kept, computed, strict=False))
        for returned in template.filled([values[i] for i in sources]):
            by_place.update(returned.deferred())
        return tuple(by_place[place] for place in range(count))

    return run


def _stays_deferred(given: Node) -> bool:
    """Whether the graph only takes a loss of these logits, or does nothing but what they record.

    Their formula may differ from call to call, so any axis may hold the classes.
    """
    work = [
        node
        for node in given.graph.nodes
        if node.op.startswith("call") and isinstance(_example(node), Tensor)
    ]
    candidates = (_Uses(given, Formula(axis), 0) for axis in range(_example(given).ndim))
    return any(not uses.is_read and (uses.losses or work == [*uses.steps]) for uses in candidates)


def _compile(compiler: Any, module: GraphModule, examples: list[Any]) -> Callable[..., Any]:
    inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    deferred = [node for node, given in inputs if type(given) is logits.Logits]
    if not deferred:
        return _compile_with_heads(compiler, module, examples)  # type: ignore[no-any-return]
    if all(map(_stays_deferred, deferred)):
        # A loss function has little else to compile, and run as it is, it fuses as eager code does.
        return lambda *arguments: module(*arguments)
    compiled = _compile_with_heads(compiler, module, examples)
    return lambda *arguments: compiled(*map(logits.ordinary, arguments))


@torch_internals.run_while_tracing
def mark_head(min_rows: int) -> bool:
    """Of the linear layer that Dynamo has traced last."""
    # An exported program has to return ordinary tensors.
    if torch.compiler.is_exporting():
        return False
    nodes = reversed(torch_internals.traced_graph().nodes)
    next(node for node in nodes if node.target is functional.linear).meta[_MIN_ROWS] = min_rows
    torch_internals.wrap_compiler(_compile)
    return True


@functools.cache
def watch_inputs() -> None:
    """Lets a compiled function take deferred logits."""
    torch_internals.trace_as_tensor(logits.Logits, lambda: torch_internals.wrap_compiler(_compile))
