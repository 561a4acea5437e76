"""A block is declared once. Its operators, their counts and its autograd follow from that."""

import itertools
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from octavo._bridge import autograd, split_backward
from octavo._bridge.block_operators import Request, Signature, register_backward, register_forward
from octavo._bridge.checks import PLAIN_TYPES
from octavo._bridge.fields import Fields, Flat, picker, spreader
from octavo._bridge.gathered import for_saving
from octavo._bridge.replay import CoreCall, record
from octavo._bridge.strides import is_column_major
from octavo._bridge.torch_internals import is_plain_eager, records_derivatives
from octavo._core import signature

Inputs = TypeVar("Inputs", bound=tuple[Any, ...])
Outputs = TypeVar("Outputs", bound=tuple[Any, ...])

# Of one block. A model has a few for each count of tokens.
_MAX_CACHED_CALLS = 256


class _Saving(NamedTuple):
    """What autograd keeps of a call, for one choice of the inputs that need gradients."""

    pick: Callable[[Flat], Flat]
    """Takes the input tensors and the outputs. Autograd spends time even on a None."""
    spread: Callable[[Flat], Flat]
    constants: list[int]
    """The returned outputs that are there, and have no gradient."""
    edges: list[int]
    """The input that each of `ctx.next_functions` belongs to."""
    request: Request
    replays: dict[Any, Callable[[Flat], Flat]] | None
    """Of the backward pass, if the forward pass went past the dispatcher."""
    for_arguments: Callable[[Flat], Flat]
    """Takes the gradients, the first result's, which an addend gets as it is, and a None."""
    passes_input: bool
    result_count: int
    """Of the results that are there."""


class _Call:
    """What is known of the calls with one signature and one set of options."""

    __slots__ = ("options", "pick", "run", "savings", "spread")

    def __init__(self, _layouts: bytes, options: Flat) -> None:
        self.options = options
        #: Its forward pass, once its arguments have been checked.
        self.run: Any = None
        #: To the tensors that are there, which are all that autograd gets, and back.
        self.pick: Any = None
        self.spread: Any = None
        self.savings: dict[tuple[bool, ...], _Saving] = {}


class Block(Generic[Inputs, Outputs]):
    """A subclass declares a block, and an instance registers it. Calling that runs the block.

    `inputs` has the differentiable tensors first, then other tensors, then options. `outputs` has
    the results first, then the reports, then what only the backward pass reads. Where results and
    inputs are tuples, each result depends on its own member of those.
    """

    inputs: ClassVar[type]
    outputs: ClassVar[type]
    #: For each differentiable input, the inputs and outputs that its gradient reads.
    reads: ClassVar[Mapping[str, Collection[str]]]
    #: The inputs that each multiply every row. The count of operations follows from them.
    weights: ClassVar[tuple[str, ...]] = ()
    results: ClassVar[tuple[str, ...]] = ("y",)
    #: Outputs for the caller that have no gradient.
    reports: ClassVar[tuple[str, ...]] = ()
    #: An input that is added to the first result. Its gradient takes no work and no memory.
    addend: ClassVar[str | None] = None
    #: Whether the last option is `passes_input`, which only `autograd.can_pass` may set. The call
    #: then also returns the first input, for a connection that skips the block. `incoming` ends
    #: with the gradient of that or None, which `backward` adds to the input's.
    has_skip: ClassVar[bool] = False

    def check(self, given: Inputs) -> None:
        """Of shapes and dtypes, so it is skipped for a signature that has passed."""

    def sizes(self, given: Inputs) -> Any:
        """For the methods below, from shapes and options alone. With weights, it has `.rows`."""
        raise NotImplementedError

    def allocate(self, given: Inputs, sizes: Any) -> Outputs:
        raise NotImplementedError

    def forward(self, given: Inputs, sizes: Any, out: Outputs) -> CoreCall:
        """The call of the core that fills `out`."""
        raise NotImplementedError

    def backward(
        self, given: Inputs, sizes: Any, out: Outputs, incoming: Flat, gradients: Inputs
    ) -> CoreCall:
        """The call of the core that fills those of `gradients` that aren't None."""
        raise NotImplementedError

    def kept(self, read: set[str], given: set[str]) -> set[str]:
        """Of the tensors that the needed gradients read, those that they do in this call.

        `given` names the inputs, options and outputs that aren't None.
        """
        return read

    def __init__(self, name: str, operation: str = "") -> None:
        """`operation` is the name by which users know the block, for errors."""
        self._operation = operation or name
        inputs, outputs = Fields(self.inputs), Fields(self.outputs)
        self._signature = Signature(
            inputs,
            outputs,
            tensors=sum(slot.is_tensor for slot in inputs.slots),
            differentiable=[slot for slot in inputs.slots if slot.field in self.reads],
            results=[slot for slot in outputs.slots if slot.field in self.results],
            weights=[i for i, slot in enumerate(inputs.slots) if slot.field in self.weights],
        )
        self._returned = sum(slot.field in self.results + self.reports for slot in outputs.slots)
        self._for_caller = slice(self._returned) if self._returned > 1 else 0
        self._call_for = lru_cache(_MAX_CACHED_CALLS)(_Call)
        self._forward_operator = register_forward(self, self._signature, name, self._operation)
        self._backward_operator = register_backward(self, self._signature, name, self._operation)

        def setup_context(ctx: Any, inputs: Flat, output: Any) -> None:
            count, output = self._signature.tensors, output if len(outputs.slots) > 1 else (output,)
            needs, returned = ctx.needs_input_grad, len(output)
            saving = self._plan_saving(needs, inputs[:count], inputs[count:], output, returned)
            self._save(ctx, saving._replace(passes_input=False), inputs[:count], output)

        def through_operator(ctx: Any, *flat: Any) -> Any:
            out, count = self._forward_operator(*flat), self._signature.tensors
            needs = ctx.needs_input_grad
            saving = self._plan_saving(needs, flat[:count], flat[count:], out, self._returned)
            return self._save(ctx, saving, for_saving(flat[:count]), out)

        torch.library.register_autograd(
            f"octavo::{name}_forward", self._differentiate, setup_context=setup_context
        )
        # The same formula without the dispatcher's autograd, whose host time eager can't afford.
        self._function = autograd.function(name, through_operator, self._differentiate)
        self._direct_function = autograd.function(name, self._direct, self._differentiate)
        self._enter_direct = autograd.entry_of(self._direct_function)

    def __call__(self, given: Inputs) -> Any:
        """The one result, or a flat tuple of the results, the reports and any passed input."""
        flat, count = self._signature.inputs.flatten(given), self._signature.tensors
        tensors, options = flat[:count], flat[count:]
        if is_plain_eager() and (layouts := signature(PLAIN_TYPES, tensors)) is not None:
            call = self._call_for(layouts, options)
            if call.run is None:
                self._prepare(call, given, tensors)
            if not records_derivatives():
                return call.run(tensors)[self._for_caller]
            if split_backward.is_pipelining():
                return split_backward.apply(self._direct_function, *call.pick(tensors), call)
            return self._enter_direct(*call.pick(tensors), call)
        self.check(given)
        if not torch.compiler.is_compiling():
            autograd.refuse_function_transforms(self._operation)
            if records_derivatives():
                if split_backward.is_pipelining():
                    return split_backward.apply(self._function, *flat)
                return self._function.apply(*flat)
        return self._forward_operator(*flat)[self._for_caller]

    def _prepare(self, call: _Call, given: Inputs, tensors: Flat) -> None:
        self.check(given)
        present = [i for i, tensor in enumerate(tensors) if tensor is not None]
        call.pick, call.spread = picker(present), spreader(present, len(tensors))

        def run_first(tensors: Flat) -> Flat:
            prepare = partial(self._signature.prepare_forward, self, call.options)
            out, call.run = record(prepare, tensors)
            return out

        call.run = run_first

    def _direct(self, ctx: Any, *arguments: Any) -> Any:
        call, needs = arguments[-1], ctx.needs_input_grad
        tensors = call.spread((*arguments, None))
        out = call.run(tensors)
        if (saving := call.savings.get(needs)) is None:
            saving = call.savings[needs] = self._plan_saving(
                call.spread(needs), tensors, call.options, out, self._returned, is_direct=True
            )
        return self._save(ctx, saving, tensors, out)

    def _plan_saving(
        self,
        needs: Flat,
        tensors: Flat,
        options: Flat,
        out: Flat,
        returned: int,
        is_direct: bool = False,
    ) -> _Saving:
        inputs, outputs, count, differentiable, results, weights = self._signature
        edges = [i for i, tensor in enumerate(tensors) if tensor is not None]
        needed = list(itertools.compress(differentiable, needs))
        read = {name for slot in needed for name in self.reads[slot.field]}
        values = zip(inputs.slots + outputs.slots, (*tensors, *options, *out), strict=True)
        kept = self.kept(read, {slot.field for slot, value in values if value is not None})
        slots, all_tensors = (*inputs.slots[:count], *outputs.slots), (*tensors, *out)
        saved = [i for i, s in enumerate(slots) if s.field in kept and all_tensors[i] is not None]
        constants = [
            i
            for i, slot in enumerate(outputs.slots[:returned] if returned > 1 else ())
            if out[i] is not None
            if slot not in results or all(each.member not in (None, slot.member) for each in needed)
        ]
        given = tensors[: len(differentiable)]
        addend = next((differentiable.index(s) for s in needed if s.field == self.addend), None)
        request = Request(
            options,
            tuple(None if tensor is None else tensor.shape for tensor in given),
            tuple(t.dtype if needs[i] and i != addend else None for i, t in enumerate(given)),
            [i for i in weights if needs[i] and given[i].ndim == 3 and is_column_major(given[i])],
        )
        arguments = [*edges, count] if is_direct else range(len(inputs.slots))
        sources = [-2 if i == addend else i if i < len(given) else -1 for i in arguments]
        return _Saving(
            picker(saved),
            spreader(saved, len(slots)),
            constants,
            edges,
            request,
            replays={} if is_direct else None,
            for_arguments=picker(sources),
            passes_input=self.has_skip and options[-1],
            result_count=sum(result is not None for result in out[: len(results)]),
        )

    def _save(self, ctx: Any, saving: _Saving, tensors: Flat, out: Flat) -> Any:
        ctx.save_for_backward(*saving.pick((*tensors, *out)))
        ctx.set_materialize_grads(False)
        ctx.saving = saving
        if saving.constants:
            ctx.mark_non_differentiable(*[out[i] for i in saving.constants])
        if saving.passes_input:
            return *out[: self._returned], tensors[0].detach()
        return out[self._for_caller]

    def _differentiate(self, ctx: Any, *incoming: Any) -> Flat:
        saving: _Saving = ctx.saving
        _, spread, _, edges, request, replays, for_arguments, passes_input, result_count = saving
        skip = incoming[-1] if passes_input else None
        incoming = incoming[: len(self._signature.results)]
        arrived = [gradient for gradient in incoming if gradient is not None]
        gradients: Flat = (None,) * len(request.dtypes)
        if not arrived:
            return for_arguments((skip, *gradients[1:], None, None))
        autograd.refuse_second_derivative(self._operation)
        unused = autograd.unused_gradients(ctx, arrived[0], request.shapes[0][-1])
        if unused or len(arrived) < result_count:
            request = self._narrowed(request, {edges[i] for i in unused}, incoming)
        if any(request.dtypes):
            tensors = incoming + (skip,) * self.has_skip + spread((*ctx.saved_tensors, None))
            gradients = self._find_gradients(request, replays, tensors)
        return for_arguments((*gradients, incoming[0], None))

    def _find_gradients(self, request: Request, replays: Any, tensors: Flat) -> Flat:
        gradients: Flat
        if (
            replays is None
            or not is_plain_eager()
            or (layouts := signature(PLAIN_TYPES, tensors)) is None
        ):
            gradients = self._backward_operator(*tensors, *request.as_arguments())
        elif replay := replays.get(key := (layouts, request.dtypes)):
            gradients = replay(tensors)
        else:
            prepare = partial(self._signature.prepare_backward, self, request)
            gradients, replays[key] = record(prepare, tensors)
        return gradients

    def _narrowed(self, request: Request, unused: set[int], incoming: Flat) -> Request:
        """Without the gradients that nobody wants, or whose result has got none."""
        dtypes = (
            None
            if i in unused or (slot.member is not None and incoming[slot.member] is None)
            else dtype
            for i, (slot, dtype) in enumerate(
                zip(self._signature.differentiable, request.dtypes, strict=True)
            )
        )
        return request._replace(dtypes=tuple(dtypes))
