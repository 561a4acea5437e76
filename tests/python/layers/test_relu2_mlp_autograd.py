"""The squared-ReLU MLP in the rest of PyTorch: what it saves and skips, graphs, compiling."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from checks import assert_registered_well, assert_same_bits
from emulation import E4M3
from passes import OperatorLog, assert_same_results
from samples import each
from squared_relu import NAMES, leaves_of, mlp, mlp_tensors, run_mlp
from views import every_second_column

TOKENS, FEATURES, HIDDEN = 33, 48, 264
SIZES = TOKENS, FEATURES, HIDDEN

both_modes = each("sparse", [False, True])

INPUT_BYTES = TOKENS * (FEATURES + 4)
WEIGHT_SCALE_BYTES = 4 * (HIDDEN + FEATURES)
# Codes in rows of a multiple of 16, two steps of metadata, and a scale.
ACTIVATION_BYTES = TOKENS * (144 + 64 + 4)
# Up's output, and the scales of the weights and of the product.
DENSE_BYTES = TOKENS * (HIDDEN * 2 + 4) + WEIGHT_SCALE_BYTES


@each(
    "sparse, trained, inputs, expected",
    [
        (True, "x w0 w1 b0 b1", "w0 w1", INPUT_BYTES + WEIGHT_SCALE_BYTES + ACTIVATION_BYTES),
        (True, "x", "w0 w1", ACTIVATION_BYTES),
        (True, "w0", "w1", INPUT_BYTES + WEIGHT_SCALE_BYTES + ACTIVATION_BYTES),
        (True, "b0", "w1", ACTIVATION_BYTES),
        (True, "w1", "", ACTIVATION_BYTES),
        (True, "b1", "", 0),
        (False, "x", "w0 w1", DENSE_BYTES),
        (False, "w0", "w1", INPUT_BYTES + DENSE_BYTES),
        (False, "w1", "", DENSE_BYTES),
        (False, "b1", "", 0),
    ],
)
def test_saved_bytes(sparse, trained, inputs, expected):
    leaves, saved = leaves_of(mlp_tensors(*SIZES), trained=trained.split()), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        mlp(leaves, sparse)
    names = {tensor.data_ptr(): name for name, tensor in leaves.items()}
    assert [names[t.data_ptr()] for t in saved if t.data_ptr() in names] == inputs.split()
    assert sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in names) == expected


@each("others_are_frozen", [False, True])
@both_modes
def test_each_gradient_alone(device, sparse, others_are_frozen):
    tensors = mlp_tensors(*SIZES)
    expected = run_mlp(leaves_of(tensors, device), sparse)
    for name in NAMES:
        leaves = leaves_of(tensors, device, [name] if others_are_frozen else NAMES)
        y, _ = mlp(leaves, sparse)
        with OperatorLog() as log:
            (gradient,) = torch.autograd.grad(y, leaves[name], leaves["gradient"])
        ((outputs,),) = (calls for op, calls in log.outputs.items() if op.namespace == "octavo")
        assert sum(output is not None for output in outputs) == 1
        assert_same_bits(gradient, expected[name], name)


@both_modes
def test_the_output_may_be_changed_in_place_and_needs_no_autograd(device, sparse):
    def in_place(leaves, sparse):
        y, counts = mlp(leaves, sparse)
        return y.mul_(1), counts.mul_(1)

    leaves = leaves_of(mlp_tensors((3, 7), FEATURES, HIDDEN), device)
    expected = run_mlp(leaves, sparse)
    assert_same_results(run_mlp(leaves, sparse, in_place), expected)
    with torch.inference_mode():
        y, counts = mlp(leaves, sparse)
    assert_same_bits(y, expected["y"])
    assert_same_bits(counts, expected["counts"])


@each("reentrant", [False, True])
@both_modes
def test_checkpointing_gives_the_same_bits(device, sparse, reentrant):
    leaves = leaves_of(mlp_tensors(*SIZES), device)
    y = checkpoint(
        lambda x: mlp(leaves | {"x": x}, sparse)[0], leaves["x"], use_reentrant=reentrant
    )
    y.backward(leaves["gradient"])
    expected = run_mlp(leaves, sparse)
    for name in NAMES:
        assert_same_bits(leaves[name].grad, expected[name], name)


@both_modes
def test_saved_tensors_may_come_back_in_another_layout(device, sparse):
    def scattered(tensor):
        if tensor.dtype == E4M3:
            return tensor.contiguous().to(device)
        return every_second_column(tensor.to(device))

    leaves = leaves_of(mlp_tensors(TOKENS, 41, HIDDEN), device)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().cpu(), scattered):
        results = run_mlp(leaves, sparse)
    assert_same_results(results, run_mlp(leaves, sparse))


@both_modes
def test_meta_tensors_get_the_layouts_of_real_ones(sparse):
    tensors = mlp_tensors((3, 7), FEATURES, HIDDEN)
    real, meta = (run_mlp(leaves_of(tensors, place), sparse) for place in ("cpu", "meta"))
    for name, tensor in real.items():
        assert (meta[name].shape, meta[name].stride()) == (tensor.shape, tensor.stride())


def test_registration():
    leaves = leaves_of(mlp_tensors((3, 7), FEATURES, HIDDEN))
    arguments = *(leaves[name] for name in NAMES), torch.bfloat16, True
    forward = torch.ops.octavo.sparse_mlp_forward
    assert_registered_well(forward, *arguments, writes_every_element=False)


@pytest.mark.gpu
@both_modes
def test_a_captured_step_follows_new_data_and_weights(sparse):
    static, fresh = (leaves_of(mlp_tensors(4200, 520, 1032), "cuda") for _ in range(2))
    expected = run_mlp(fresh, sparse)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_mlp(static, sparse)
    for name, tensor in static.items():
        tensor.detach().copy_(fresh[name].detach())
    for _ in range(2):
        graph.replay()
        assert_same_results(results, expected)


def assert_compiles_once(function, sparse, hidden=HIDDEN, names=NAMES, trained=NAMES, **options):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, **options)
    for turn, tokens in enumerate((16, 17, 33, 250)):
        tensors = mlp_tensors(tokens, FEATURES, hidden)
        leaves = leaves_of({name: tensors[name] for name in names}, trained=trained)
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            results = run_mlp(leaves, sparse, compiled)
        assert_same_results(results, run_mlp(leaves, sparse))


@each("hidden", [HIDDEN, 131])
@both_modes
def test_a_token_count_that_changes_compiles_once(sparse, hidden):
    assert_compiles_once(mlp, sparse, hidden, backend="aot_eager")


@both_modes
def test_compiling_a_checkpoint_with_absent_and_frozen_tensors(sparse):
    def checkpointed(leaves, sparse):
        return checkpoint(mlp, leaves, sparse, use_reentrant=False)

    names = ["x", "w0", "w1", "b1"]
    assert_compiles_once(checkpointed, sparse, names=names, trained=["w0"], backend="aot_eager")


def test_inductor():
    # A cached graph would hide a change in Octavo's operators.
    assert_compiles_once(mlp, True, options={"fx_graph_cache": False, "compile_threads": 1})
