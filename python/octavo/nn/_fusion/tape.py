"""Sees every call of PyTorch inside a scope, and decides what is recorded and what is computed."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from octavo._bridge import torch_internals
from octavo._bridge.checks import FLOAT_DTYPES, PLAIN_TYPES
from octavo._layers.fused import can_fuse_norm
from octavo.nn._fusion import expressions, norms, recording, regime, traces
from octavo.nn._fusion.deferred import Deferred, force, tensors_in
from octavo.nn._fusion.execution import Execution
from octavo.nn._fusion.nodes import Given, Node, Normalization, Product, reached
from octavo.nn._fusion.operations import RECORDED, Kind, kind_of, writes_by_option
from octavo.nn._fusion.planning import Planner
from octavo.nn._fusion.traces import Step

# Of a chain of deferred values, which is planned by recursion.
_MAX_DEPTH = 48
# A tape keeps its values, so a long loop starts a new one from time to time.
_MAX_NODES = 256
_CONSTANTS = frozenset(
    map(type, (1, 1.0, True, "", None, ..., torch.float, torch.device("cpu"), torch.Size()))
)


class _UnrecordableError(Exception):
    pass


def current() -> "Tape | None":
    mode = torch_internals.innermost_function_mode()
    return mode if type(mode) is Tape else None


def _before_custom_function(arguments: tuple[Any, ...]) -> None:
    """Autograd reads the arguments of a `torch.autograd.Function` past any mode."""
    tape = current()
    for tensor in tensors_in(arguments):
        force(tensor)
        if tape is not None:
            # Such as a Triton kernel that works in place.
            tape.flush_readers_of(tensor)


def _before_compiled_function() -> None:
    """Dynamo can't trace a deferred tensor, and which of them the function takes is unknown."""
    if (tape := current()) is not None:
        tape.compute(None)


class Tape(TorchFunctionMode):
    """One call of a scope. Whatever the program still holds at its end is computed then."""

    def __init__(self, scope: torch.nn.Module, device: torch.device, watched: list[Any]) -> None:
        #: The parts whose hooks might take their parameters away, so that nothing of theirs waits.
        self.watched = frozenset(watched)
        self._scope, self.device = scope, device
        self._read_regime = regime.reader(device)
        self._regime = regime.Regime(*self._read_regime())
        self._is_open = True
        self._start()

    def _start(self) -> None:
        self._trace = traces.root((self.device, self._regime.autocast))
        self._execution = Execution(self._scope, self._regime.saved_tensors_hooks is not None)
        self._given: dict[int, Node] = {}

    @staticmethod
    def is_available() -> bool:
        if torch_internals.is_transformed():
            return False
        if torch_internals.is_dynamo_loaded():
            torch_internals.watch_compiled_calls(_before_compiled_function)
        torch_internals.watch_script_functions(_before_custom_function)
        return torch_internals.watch_custom_functions(_before_custom_function)

    def run(self, forward: Any, *arguments: Any, **options: Any) -> Any:
        try:
            with self:
                result = forward(*arguments, **options)
            self.compute(None, is_last=True)
            return result
        finally:
            self._is_open = False

    def is_current_regime(self) -> bool:
        return self._read_regime() == self._regime

    def _take(self, key: object, find: Callable[[], Step]) -> Any:
        """Goes on to the trace after an event, which `find` works out if it is new."""
        step = self._trace.steps.get(key)
        if step is None:
            with expressions.unobserved():
                step = self._trace.steps[key] = find()
        self._trace = step.trace
        return step.result

    # Computing.

    def _held(self) -> tuple[int, ...]:
        handles = self._execution.handles
        return tuple([i for i in self._trace.open if i in handles and handles[i]() is not None])

    def compute(self, node: Node | None, is_last: bool = False) -> None:
        """Without a node, all that the program holds. `is_last` if the scope has returned."""
        if not self._is_open:
            raise RuntimeError(
                "octavo: this tensor has no values, since the module that began it raised"
            )
        before, indices = self._trace, self._held()

        def find() -> Step:
            held = [before.nodes[i] for i in indices]
            # The last first, so that a pattern isn't cut short by a value within it. But a value
            # that outlives the scope may be asked for its gradient, so its readers must read it.
            return Planner(before, held).step([node] if node else held if is_last else held[::-1])

        plan = self._take((node, indices, is_last), find)
        self._is_open = False
        with torch_internals.without_function_modes():
            if self._read_regime() == self._regime:
                self._execution.run(plan)
            else:
                with self._regime.restored(self.device):
                    self._execution.run(plan)
        self._is_open = True

    def _reads(self, node: Node, memory: Tensor) -> bool:
        is_open, execution = self._trace.is_open, self._execution
        read = [
            (execution.parameters if is_open(each) else execution.values).get(each.index)
            for each in reached([node], is_open)
        ]
        return any(torch_internals.shares_memory(each, memory) for each in tensors_in(read))

    def flush_readers_of(self, tensor: Tensor) -> None:
        # While it computes, the custom functions are its own blocks.
        if not self._is_open:
            return
        with torch_internals.without_function_modes():
            for node in [self._trace.nodes[i] for i in reversed(self._held())]:
                if node not in self._trace.computed and self._reads(node, tensor):
                    self.compute(node)

    # Recording.

    def _node_of(self, x: Any) -> Node | None:
        """Call it without modes. None for a tensor that no node may read."""
        if type(x) is Deferred and x.tape is self:
            return x.node
        node = self._given.get(id(x))
        if node is not None:
            return node
        force(x)
        if type(x) is not Tensor or x.is_nested or x.layout is not torch.strided:
            return None
        key = Given, x.shape, x.dtype, x.requires_grad, x.device

        def find() -> Step:
            given = Given(len(self._trace.nodes), (), x.shape, x.dtype)
            given.requires_grad = x.requires_grad
            is_here = x.device == self.device
            return Step(self._trace.adding(given), given) if is_here else Step(self._trace, None)

        if (node := self._take(key, find)) is not None:
            self._given[id(x)], self._execution.values[node.index] = node, x
        return node

    def _defer(self, node: Node) -> Tensor:
        tensor: Deferred = torch_internals.make_wrapper_subclass(
            Deferred, node.shape, dtype=node.dtype, device=self.device
        )
        tensor.node, tensor.tape = node, self
        self._execution.handles[node.index] = weakref.ref(tensor)
        if node.is_deep:
            self.compute(node)
        return tensor

    def _adding(self, nodes: Any, result: Any) -> Step:
        trace = self._trace.adding(*nodes)
        for node in nodes:
            node.is_deep = trace.depth_of(node) > _MAX_DEPTH and node is result
        return Step(trace, result)

    def _input(self, x: Any) -> Node | None:
        """Of a norm or a layer."""
        if self._read_regime() != self._regime:
            return None
        if len(self._trace.nodes) > _MAX_NODES:
            self.compute(None)
            self._start()
        node = self._node_of(x)
        return node if node is not None and node.shape and node.dtype in FLOAT_DTYPES else None

    def linear(
        self, layer: Any, x: Any, weight: Any, bias: Any, recipe: str | None, input_rule: object
    ) -> Tensor | None:
        """None if the caller is to compute it, which also reports wrong arguments."""
        with torch_internals.without_function_modes():
            source, shape = self._input(x), weight.shape
            if source is None or len(shape) != 2 or shape[1] != source.shape[-1]:
                return None

            def find() -> Step:
                dtype = self._regime.autocast or source.dtype
                node = Product(
                    len(self._trace.nodes), (source,), source.shape[:-1] + shape[:1], dtype
                )
                node.recipe, node.input_rule = recipe, input_rule
                return self._adding([node], node)

            node = self._take((source, shape, recipe, input_rule), find)
            self._execution.parameters[node.index] = layer, weight, bias
            return self._defer(node)

    def normalize(self, x: Any, candidate: norms.Candidate) -> Tensor | None:
        """None if it is no norm, or none that a kernel takes."""
        with torch_internals.without_function_modes():
            source = self._input(x)
            if source is None or (key := candidate.key()) is None:
                return None

            def find() -> Step:
                shape = (0,) * (len(source.shape) - 1) + source.shape[-1:]
                empty = torch.empty(shape, dtype=source.dtype, device=self.device)
                form, dtype = candidate.examine(empty)
                if dtype is None or not can_fuse_norm(empty, candidate.norm(form)):
                    return Step(self._trace, (None, None))
                node = Normalization(len(self._trace.nodes), (source,), source.shape, dtype)
                return Step(self._adding([node], node).trace, (node, form))

            node, form = self._take((source, key), find)
            if node is None:
                return None
            self._execution.parameters[node.index] = candidate.norm(form)
            return self._defer(node)

    def _key(self, argument: Any) -> object:
        kind = type(argument)
        if kind in _CONSTANTS:
            return argument
        if kind is tuple or kind is list:
            return kind, *map(self._key, argument)
        if kind is slice:
            bounds = argument.start, argument.stop, argument.step
            if _CONSTANTS.issuperset(map(type, bounds)):
                return kind, bounds
        elif (node := self._node_of(argument)) is not None:
            return node
        raise _UnrecordableError

    def _operation(self, kind: Kind, function: Any, arguments: Any, options: Any) -> Any:
        try:
            key: Any = function, *map(self._key, arguments)
            if options:
                key = key, *options, *map(self._key, options.values())
        except _UnrecordableError:
            return None

        def find() -> Step:
            given = expressions.substituted(arguments, Tensor, self._node_of)
            named = {
                k: expressions.substituted(v, Tensor, self._node_of) for k, v in options.items()
            }
            call = recording.Operation(function, given, named)
            is_deferred = any(type(each) is not Given for each in call.operands())
            found = is_deferred and recording.record(
                kind, call, len(self._trace.nodes), self.device
            )
            return self._adding(*found) if found else Step(self._trace, None)

        count = len(self._trace.nodes)
        result = self._take(key, find)
        if type(result) is tuple:
            return tuple(map(self._defer, result))
        # An older node is the operand of a cast that changes nothing.
        return result and (self._defer(result) if result.index >= count else arguments[0])

    def _are_unwatched(self, parameters: Any) -> bool:
        parts = (part for part in self._scope.modules() if part not in self.watched)
        known = {id(each) for part in parts for each in part.parameters(recurse=False)}
        return known.issuperset(map(id, tensors_in(parameters)))

    def _plain_linear(self, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
        are_plain = type(weight) in PLAIN_TYPES and (bias is None or type(bias) in PLAIN_TYPES)
        return self.linear(None, input, weight, bias, None, None) if are_plain else None

    # What PyTorch calls.

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if torch.compiler.is_compiling():
            return function(*arguments, **options)
        kind, result = kind_of(function), None
        if kind is Kind.DROPOUT and (not options["training"] or options["p"] == 0):
            return arguments[0]
        if kind is Kind.WRITE or (options and writes_by_option(options)):
            self._before_write(function, arguments, options)
        elif kind in RECORDED:
            if Deferred in types and self._read_regime() == self._regime:
                result = self._operation(kind, function, arguments, options)
        elif kind is Kind.LINEAR or kind is Kind.NORM:
            result = self._layer(kind, function, arguments, options)
        elif kind is Kind.GRADIENT:
            self._before_hook(arguments[0])
        if result is not None:
            return result
        if Deferred in types or kind is Kind.CONSTRUCTOR:
            for tensor in tensors_in((*arguments, *options.values())):
                force(tensor)
        return self._execution.plainly(function, arguments, options)

    def _layer(self, kind: Kind, function: Any, arguments: Any, options: Any) -> Tensor | None:
        if self.watched and not self._are_unwatched((*arguments[1:], *options.values())):
            return None
        if kind is Kind.LINEAR:
            return self._plain_linear(*arguments, **options)
        return self.normalize(arguments[0], norms.FunctionCall(function, arguments, options))

    def _before_hook(self, x: Tensor) -> None:
        handles = self._execution.handles.items()
        if any(each() is x and self._trace.nodes[i] in self._trace.skipped for i, each in handles):
            raise RuntimeError(
                f"octavo: in {type(self._scope).__name__}, a fused block has already run past this "
                "tensor, so its gradient would lack that block's part; call register_hook or "
                "retain_grad before the tensor is used, or convert(model, fuse=False)"
            )

    def _before_write(self, function: Any, arguments: Any, options: dict[str, Any]) -> None:
        tensors = list(tensors_in((*arguments, *options.values())))
        for tensor in tensors:
            force(tensor)
        if "out" in options:
            tensors = list(tensors_in([options["out"]]))
        elif not torch_internals.is_mutating_operator(function):
            tensors = list(tensors_in(arguments[:1])) or tensors
        for tensor in tensors:
            self.flush_readers_of(tensor)
            self._execution.before_write(tensor)
            # Its shape, or its need of a gradient, may change too.
            self._given.pop(id(tensor), None)
