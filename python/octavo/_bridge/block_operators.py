"""The two operators of a block, with their schemas, fake implementations and counts.

The forward operator takes the block's inputs, and gives its outputs. The backward operator takes

    the results' gradients | the tensors among inputs and outputs | the options | shapes | dtypes

where a tensor that no wanted gradient reads is None, and so is the dtype of a gradient that nobody
wants. A block that `has_skip` takes one more gradient after the results'. The operator gives a
gradient for each differentiable input.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from octavo._bridge.checks import FLOAT_DTYPES
from octavo._bridge.fields import Fields, Flat, Slot
from octavo._bridge.operator import operator
from octavo._bridge.replay import CoreCall, execute
from octavo._bridge.strides import empty_matrices

# A schema has at most 64 arguments. So the operator takes these by their numbers in one list, and
# all shapes in another.
_DTYPES = (None, *FLOAT_DTYPES)


class Request(NamedTuple):
    """What a backward pass takes besides tensors."""

    options: Flat
    shapes: Flat
    """Of each differentiable input, or None."""
    dtypes: Flat
    """Of each gradient that is wanted, or None."""
    column_major: Sequence[int]
    """The stacks whose gradients lie so, because autograd copies one that lies unlike its leaf."""

    def as_arguments(self) -> Flat:
        numbers = list(map(_DTYPES.index, self.dtypes))
        lengths = [length for shape in self.shapes for length in shape or ()]
        dimensions = [-1 if shape is None else len(shape) for shape in self.shapes]
        return *self.options, lengths, dimensions, numbers, self.column_major


class _Shaped(NamedTuple):
    """Stands in for an input that the backward pass may not have kept."""

    shape: Any


class Signature(NamedTuple):
    """What follows from a block's declaration."""

    inputs: Fields
    outputs: Fields
    tensors: int
    """How many of the inputs are."""
    differentiable: list[Slot]
    results: list[Slot]
    weights: list[int]

    def empty_gradients(self, incoming: Flat, request: Request) -> Flat:
        like = next(gradient for gradient in incoming if gradient is not None)
        return tuple(
            None if dtype is None else empty_matrices(like, shape, dtype, i in request.column_major)
            for i, (shape, dtype) in enumerate(zip(request.shapes, request.dtypes, strict=True))
        )

    def prepare_forward(self, block: Any, options: Flat, tensors: Flat) -> tuple[Flat, CoreCall]:
        given = self.inputs.nest(tensors + options)
        sizes = block.sizes(given)
        out = block.allocate(given, sizes)
        return self.outputs.flatten(out), block.forward(given, sizes, out)

    def prepare_backward(
        self, block: Any, request: Request, tensors: Flat
    ) -> tuple[Flat, CoreCall]:
        """`tensors` are the results' gradients, then the tensors among inputs and outputs."""
        count = len(self.results) + block.has_skip
        incoming, saved = tensors[:count], tensors[count:]
        gradients = self.empty_gradients(incoming, request)
        nest = self.inputs.nest
        given, out = (
            nest(saved[: self.tensors] + request.options),
            self.outputs.nest(saved[self.tensors :]),
        )
        padded = gradients + (None,) * (len(self.inputs.slots) - len(gradients))
        return gradients, block.backward(
            given, self.sizes(block, request, saved), out, incoming, nest(padded)
        )

    def sizes(self, block: Any, request: Request, saved: Flat) -> Any:
        stand_ins = [None if shape is None else _Shaped(shape) for shape in request.shapes]
        others = saved[len(stand_ins) : self.tensors]
        return block.sizes(self.inputs.nest((*stand_ins, *others, *request.options)))


def register_forward(
    block: Any, signature: Signature, name: str, operation: str
) -> Callable[..., Flat]:
    inputs, outputs = signature.inputs, signature.outputs
    # An operator with one output gives it bare.
    returned = 0 if len(outputs.slots) == 1 else slice(None)

    def fake(*flat: Any) -> Any:
        given = inputs.nest(flat)
        return outputs.flatten(block.allocate(given, block.sizes(given)))[returned]

    def run(*flat: Any) -> Any:
        prepare = partial(signature.prepare_forward, block, flat[signature.tensors :])
        return execute(prepare, flat[: signature.tensors])[returned]

    def multiply_adds(*flat: Any) -> Any:
        shapes = (flat[i].shape for i in signature.weights if flat[i] is not None)
        return block.sizes(inputs.nest(flat)).rows * sum(math.prod(each[-2:]) for each in shapes)

    arguments = ", ".join(f"{slot.type} {slot.name}" for slot in inputs.slots)
    results = ", ".join(f"Tensor {slot.name}" for slot in outputs.slots)
    call: Callable[..., Any] = operator(
        f"{name}_forward({arguments}) -> ({results})",
        fake,
        operation=operation,
        differentiable=True,
        multiply_adds=multiply_adds if signature.weights else None,
    )(run)
    return call if len(outputs.slots) > 1 else lambda *flat: (call(*flat),)


def register_backward(
    block: Any, signature: Signature, name: str, operation: str
) -> Callable[..., Flat]:
    slots, differentiable = signature.inputs.slots, signature.differentiable
    tensors = signature.tensors
    sections = (
        [f"Tensor? {slot.name}_gradient" for slot in signature.results]
        + ["Tensor? skip_gradient"] * block.has_skip,
        [f"Tensor? {slot.name}" for slot in (*slots[:tensors], *signature.outputs.slots)],
        [f"{slot.type} {slot.name}" for slot in slots[tensors:]],
    )
    ends = itertools.accumulate(map(len, sections), initial=0)
    split = itemgetter(*itertools.starmap(slice, itertools.pairwise(ends)), -4, -3, -2, -1)

    def read(flat: Flat) -> tuple[Flat, Flat, Request]:
        incoming, saved, options, lengths, dimensions, numbers, column_major = split(flat)
        rest = iter(lengths)
        shapes = tuple(None if n < 0 else [*itertools.islice(rest, n)] for n in dimensions)
        dtypes = tuple(_DTYPES[number] for number in numbers)
        return incoming, saved, Request(options, shapes, dtypes, column_major)

    def fake(*flat: Any) -> Flat:
        incoming, _, request = read(flat)
        return signature.empty_gradients(incoming, request)

    def run(*flat: Any) -> Flat:
        incoming, saved, request = read(flat)
        return execute(partial(signature.prepare_backward, block, request), incoming + saved)

    def multiply_adds(*flat: Any) -> Any:
        """A weight has a product for its own gradient, and one for those that read it."""
        incoming, saved, request = read(flat)
        _, shapes, dtypes, _ = request
        wanted = itertools.compress(differentiable, dtypes)
        is_read = {name for slot in wanted for name in block.reads[slot.field]}
        return signature.sizes(block, request, saved).rows * sum(
            math.prod(shapes[i][-2:]) * ((dtypes[i] is not None) + (slots[i].field in is_read))
            for i in signature.weights
            if shapes[i] is not None and incoming[slots[i].member or 0] is not None
        )

    lists = "SymInt[] lengths", "int[] dimensions", "int[] dtypes", "int[] column_major"
    arguments = ", ".join(itertools.chain(*sections, lists))
    return operator(
        f"{name}_backward({arguments}) -> ({', '.join(['Tensor'] * len(differentiable))})",
        fake,
        operation=operation,
        multiply_adds=multiply_adds if signature.weights else None,
    )(run)
