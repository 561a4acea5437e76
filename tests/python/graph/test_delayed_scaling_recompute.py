"""Checkpointed, compiled or both, `graph.DelayedScaling` gives the bits of plain eager mode."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from checks import assert_same_bits
from delayed import growing, rounded_by
from octavo.graph import DelayedScaling
from samples import each


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Block(torch.nn.Module):
    """The weight's gradient is made of the rounded input, so a recomputed one shows in it."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((8, 16), 3.0))
        self.input, self.output = DelayedScaling(4), DelayedScaling(4, gradient=True)

    def forward(self, x):
        return self.output(self.input(x) * self.weight)


def reentrant(function):
    return functools.partial(checkpoint, function, use_reentrant=True)


def non_reentrant(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


def selective(function):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return lambda x: checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def compiled(function):
    return torch.compile(lambda x: function(x), fullgraph=True, backend="aot_eager")


def once(block, wrap):
    call = wrap(block)
    return lambda xs: call(xs[0]).backward(xs[1])


def twice_in_one_region(block, wrap):
    call = wrap(lambda x: block(block(x)))
    return lambda xs: call(xs[0]).backward(xs[1])


def twice_in_a_row(block, wrap):
    call = wrap(block)
    return lambda xs: call(call(xs[0])).backward(xs[1])


def pipelined(block, wrap):
    call = wrap(block)

    def step(xs):
        first, second = call(xs[0]), call(xs[1])
        first.backward(xs[0])
        third = call(xs[2])
        second.backward(xs[1])
        third.backward(xs[2])

    return step


def retained(block, wrap):
    call = wrap(block)

    def step(xs):
        y = call(xs[0])
        y.backward(xs[1], retain_graph=True)
        y.backward(xs[2])

    return step


def assert_trains_alike(device, schedule, wrappers):
    plain = Block().to(device)
    block = copy.deepcopy(plain)
    steps = (
        schedule(plain, lambda function: function),
        schedule(block, lambda inner: functools.reduce(lambda f, wrap: wrap(f), wrappers, inner)),
    )
    inputs = growing(9, device)
    for start in range(0, 9, 3):
        for step in steps:
            step([x.clone().requires_grad_() for x in inputs[start : start + 3]])
        # Terms may be added in another order, but another scale would saturate a third of them.
        torch.testing.assert_close(block.weight.grad, plain.weight.grad)
        for name, history in plain.named_buffers():
            assert_same_bits(block.get_buffer(name), history, name)
        plain.zero_grad()
        block.zero_grad()


@each("schedule", [once, twice_in_one_region, twice_in_a_row, pipelined, retained])
@each("wrapper", [reentrant, non_reentrant])
def test_a_recomputation_uses_the_forward_scale_and_records_nothing(device, schedule, wrapper):
    assert_trains_alike(device, schedule, [wrapper])


@each("inner", [reentrant, non_reentrant])
@each("outer", [reentrant, non_reentrant])
def test_checkpoints_nest(device, inner, outer):
    assert_trains_alike(device, once, [inner, outer])


@each(
    ("schedule", "wrappers"),
    [
        (twice_in_one_region, (non_reentrant, compiled)),
        (pipelined, (selective, compiled)),
        (pipelined, (compiled, reentrant)),
        (pipelined, (compiled, non_reentrant)),
    ],
)
def test_compiled_with_a_checkpoint_inside_or_around(device, schedule, wrappers):
    assert_trains_alike(device, schedule, wrappers)


@each("gradient", [False, True])
def test_compiled_code_reads_the_amax_for_its_scale_only_until_one_was_recorded(gradient):
    """1.1 is exact at its own scale, but not at that of an empty history."""
    module, x = DelayedScaling(gradient=gradient), torch.full((8, 16), 1.1)
    call = compiled(module)

    def takes_its_own_amax():
        module.amax_history.zero_()
        return torch.allclose(rounded_by(module, x, call), x)

    assert takes_its_own_amax()
    assert not takes_its_own_amax()
    with torch.compiler.set_stance("fail_on_recompile"):
        module.reset_parameters()
        module.load_state_dict({"amax_history": torch.ones(16)})
        assert not takes_its_own_amax()
        module.load_state_dict({"amax_history": torch.zeros(16)})
        assert takes_its_own_amax()


def test_a_hook_that_offloads_saved_tensors_leaves_the_history_in_place():
    module = DelayedScaling(3, gradient=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        rounded_by(module, torch.ones(4))
        rounded_by(module, 2 * torch.ones(4), compiled(module))
    assert module.amax_history.tolist() == [2, 1, 0]
