"""`graph.DelayedScaling`, held to a list of numbers and `octavo.quantize`."""

import copy
import io
import math

import pytest
import torch

from checks import assert_equal, assert_same_bits, pattern
from delayed import Reference, growing, rounded_by
from emulation import E4M3, E5M2
from graphs import assert_same_passes, both_passes
from octavo._tools.delayed_linear import DelayedLinear
from octavo.graph import DelayedScaling
from samples import FLOAT_DTYPES, NOT_FINITE, each

both_kinds = each("gradient", [False, True])


def assert_follows(module, reference, inputs):
    for x in inputs:
        assert_same_bits(rounded_by(module, x), reference(x))
        assert module.amax_history.tolist() == reference.amax_history


def pair(device="cpu", history=3, gradient=False):
    module = DelayedScaling(history, gradient=gradient).to(device)
    return module, Reference(history, E5M2 if gradient else E4M3)


@both_kinds
@each("dtype", FLOAT_DTYPES)
@each("history", [1, 3])
def test_the_scale_fits_the_last_calls_and_at_first_its_own(device, gradient, dtype, history):
    inputs = growing(4, device, dtype)
    assert_follows(*pair(device, history, gradient), inputs + inputs[::-1] + inputs[:1] * 2)


@both_kinds
@each("dtype", [E4M3, E5M2])
def test_either_kind_takes_either_dtype(gradient, dtype):
    assert_follows(DelayedScaling(2, dtype, gradient=gradient), Reference(2, dtype), growing(2))


def test_each_kind_leaves_the_other_pass_alone():
    x, incoming = growing(2)
    x.requires_grad_()
    DelayedScaling()(x).backward(incoming)
    assert_same_bits(x.grad, incoming)
    module = DelayedScaling(gradient=True)
    assert_same_bits(module(x), x)
    assert module.amax_history.tolist() == [0] * 16


@both_kinds
@each("value", NOT_FINITE)
@each("calls_before", [0, 1])
def test_an_overflow_shows_in_the_result_but_not_in_the_history(
    device, gradient, value, calls_before
):
    module, reference = pair(device, gradient=gradient)
    inputs = growing(3, device)
    assert_follows(module, reference, inputs[:calls_before])
    inputs[1][0, 0] = value
    assert_equal(rounded_by(module, inputs[1]).isnan(), ~inputs[1].isfinite())
    assert_follows(module, reference, inputs[2:])


@both_kinds
@each("shape", [(4, 4), (0, 4)])
def test_zeros_and_empty_tensors_leave_no_trace(device, gradient, shape):
    module, reference = pair(device, 1, gradient)
    zeros = torch.zeros(shape, device=device)
    for x in growing(2, device):
        assert_equal(rounded_by(module, zeros), zeros)
        assert_follows(module, reference, [x])


@both_kinds
@each("size", [1e-30, 1e-16, 1e30])
def test_tiny_and_huge_tensors_are_as_accurate_as_any(gradient, size):
    assert_follows(*pair(gradient=gradient), [x * size for x in growing(2)])


@both_kinds
def test_a_subnormal_amax_gives_a_finite_result(gradient):
    x = torch.tensor([0, 1e-44, -1e-39])
    assert rounded_by(DelayedScaling(gradient=gradient), x).isfinite().all()


@both_kinds
def test_eval_mode_rounds_and_records_nothing(gradient):
    module, reference = pair(gradient=gradient)
    for x in growing(3):
        assert_same_bits(rounded_by(module.eval(), 4 * x), copy.deepcopy(reference)(4 * x))
        assert_follows(module.train(), reference, [x])


@each("mode", [torch.no_grad, torch.inference_mode])
def test_training_mode_records_without_autograd(mode):
    module, reference = pair()
    inputs = growing(3)
    with mode():
        assert_follows(module, reference, inputs[:2])
    assert_follows(module, reference, inputs[2:])


def test_two_calls_in_a_step_record_their_gradients_as_they_come():
    module, reference = pair(gradient=True)
    leaves = [torch.zeros(8, 16, requires_grad=True) for _ in range(2)]
    outputs = [module(leaf) for leaf in leaves]
    for leaf, output, incoming in zip(leaves, outputs, growing(2), strict=True):
        output.backward(incoming)
        assert_same_bits(leaf.grad, reference(incoming))


def test_a_history_that_was_written_by_hand_counts():
    module = DelayedScaling(2)
    module.amax_history.fill_(448)
    assert module(torch.tensor([1.1, 1000])).tolist() == [1.125, 448]


def loaded(module, **options):
    other = DelayedScaling(len(module.amax_history), gradient=module.gradient)
    other.load_state_dict(copy.deepcopy(module.state_dict()), **options)
    return other


def assigned_on_meta(module):
    with torch.device("meta"):
        return loaded(module, assign=True)


def pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@both_kinds
@each("restore", [loaded, assigned_on_meta, pickled, copy.deepcopy])
def test_a_copy_goes_on_where_the_original_was(gradient, restore):
    module, reference = pair(gradient=gradient)
    inputs = growing(4)
    assert_follows(module, reference, inputs[:2])
    assert list(module.state_dict()) == ["amax_history"]
    assert_follows(restore(module), copy.deepcopy(reference), inputs[2:])
    assert_follows(module, reference, inputs[2:])


@each("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_history_stays_float32_and_unrounded(device, dtype):
    module = DelayedScaling(2)
    module(torch.tensor([1e5 * math.pi]))
    history = module.amax_history.clone()
    torch.nn.Sequential(module).to(device, dtype)
    assert module.amax_history.device.type == device
    assert_same_bits(module.amax_history, history)
    module.load_state_dict({"amax_history": torch.ones(2, dtype=dtype)}, assign=True)
    assert_same_bits(module.amax_history, torch.ones(2))


@both_kinds
def test_it_runs_on_the_meta_device_and_comes_from_there_empty(poisoned_memory, gradient):
    with torch.device("meta"):
        module, reference = pair("meta", gradient=gradient)
        assert rounded_by(module, torch.empty(3, 4)).shape == (3, 4)
    assert_follows(module.to_empty(device="cpu"), reference, growing(2))
    module.reset_parameters()
    assert module.amax_history.tolist() == [0] * 3


@pytest.mark.gpu
@both_kinds
def test_the_host_never_waits(gradient):
    module, inputs = DelayedScaling(gradient=gradient).cuda(), growing(2, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for x in inputs:
            rounded_by(module, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.amax_history.count_nonzero() == 2


@pytest.mark.gpu
@both_kinds
def test_a_captured_call_follows_the_history(gradient):
    module, reference = pair("cuda", gradient=gradient)
    static = torch.zeros(8, 16, device="cuda")
    rounded_by(module, static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = rounded_by(module, static)
    for x in growing(4, "cuda"):
        static.copy_(x)
        graph.replay()
        assert_same_bits(result, reference(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: DelayedScaling(0), ValueError, "history is 0, but must be at least 1"),
        (lambda: DelayedScaling(1.5), TypeError, "history is 1.5, but must be an integer"),
        (lambda: DelayedScaling(True), TypeError, "history is True, but must be an integer"),
        (lambda: DelayedScaling(4, torch.half), TypeError, "dtype is torch.float16, but must be"),
        (lambda: DelayedScaling()(torch.tensor([1])), TypeError, "x is torch.int64, but must be"),
        (lambda: DelayedScaling().to("meta")(torch.ones(1)), ValueError, "x is on cpu, but…meta"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=pattern(f"graph.DelayedScaling: {message}")):
        call()


def test_a_layer_compiles_with_every_size_dynamic():
    torch.compiler.reset()
    layer = DelayedLinear(torch.nn.Linear(32, 16))
    twin = copy.deepcopy(layer)
    compiled = torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)
    x = torch.randn(48, 32, requires_grad=True)
    assert_same_passes(both_passes(compiled, [x]), both_passes(twin, [x]))
    assert_equal(layer.round_input.amax_history, twin.round_input.amax_history)
