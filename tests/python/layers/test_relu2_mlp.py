"""The squared-ReLU MLP's numbers, dense and sparse, against an emulation of each method."""

import pytest
import torch

from blocks import assert_close
from checks import assert_same_bits
from passes import assert_same_results
from samples import FLOAT_DTYPES, NOT_FINITE, each
from squared_relu import assert_emulated, emulate, leaves_of, mlp, mlp_tensors, plain_mlp, run_mlp
from views import VIEWS

pytestmark = [pytest.mark.usefixtures("poisoned_memory"), each("sparse", [False, True])]

USUAL = 301, 136, 264


def check(tensors, sparse, device):
    results = run_mlp(leaves_of(tensors, device), sparse)
    assert_emulated(results, emulate(tensors, sparse))
    return results


def without(tensors, *names):
    return {name: tensor for name, tensor in tensors.items() if name not in names}


@each(
    "sizes",
    [
        (0, 40, 72),
        (1, 40, 72),
        (17, 48, 144),
        ((), 40, 72),
        ((3, 7), 131, 67, 5),
        (5, 1, 1, 1),
        (256, 128, 512),
        (130, 72, 1370),
        (1030, 48, 40),
        (5, 0, 8, 3),
        (5, 8, 0),
        (5, 8, 8, 0),
    ],
)
def test_shapes(device, sparse, sizes):
    check(mlp_tensors(*sizes), sparse, device)


@each("biases", [(), ("b0",), ("b1",), ("b0", "b1")])
@each("dtype", FLOAT_DTYPES)
def test_dtypes_and_absent_biases(device, sparse, dtype, biases):
    results = check(without(mlp_tensors(*USUAL, dtype=dtype), *biases), sparse, device)
    assert {result.dtype for result in without(results, "counts").values()} == {dtype}


@each("hidden", [264, 131])
@each("dtype", [torch.bfloat16, torch.float16])
def test_float32_parameters_under_autocast(device, sparse, dtype, hidden):
    tensors = mlp_tensors(301, 136, hidden, dtype=torch.float32)
    results = run_mlp(leaves_of(tensors, device), sparse, torch.autocast(device, dtype)(mlp))
    assert results["y"].dtype == dtype
    assert {result.dtype for result in without(results, "y").values()} == {torch.float32}
    assert_emulated(results, emulate(tensors, sparse, dtype))


def test_normal_data(device, sparse):
    tensors = mlp_tensors(1000, 136, 520, threshold=1)
    tensors = {name: (torch.randn(t.shape) * t.std()).to(t) for name, t in tensors.items()} | {
        "b0": tensors["b0"]
    }
    results = run_mlp(leaves_of(tensors, device), sparse)
    assert_close(results, emulate(tensors, sparse), decibels=32)


def test_it_is_the_plain_mlp_if_pruning_drops_little(device, sparse):
    tensors = mlp_tensors(1000, 136, 520, threshold=1.5)
    exact = run_mlp(leaves_of({name: t.double() for name, t in tensors.items()}), False, plain_mlp)
    assert_close(run_mlp(leaves_of(tensors, device), sparse), exact, decibels=25)


@each("size", [2.0**-33, 2.0**-53])
def test_tiny_gradients_and_activations_are_as_accurate(device, sparse, size):
    tensors, root = mlp_tensors(*USUAL), 2.0**-10
    sizes = {"x": root, "b0": root, "b1": root**2, "gradient": size}
    tiny = {name: tensor * sizes.get(name, 1) for name, tensor in tensors.items()}
    factors = {"y": root**2, "counts": 1, "x": size * root, "b0": size * root, "b1": size}
    expected = {
        name: result * factors.get(name, size * root**2)
        for name, result in emulate(tensors, sparse).items()
    }
    assert_emulated(run_mlp(leaves_of(tiny, device), sparse), expected)


def test_rows_of_zeros_among_small_ones(device, sparse):
    tensors = without(mlp_tensors(*USUAL), "b0", "b1")
    tensors["x"] *= 2.0**-10
    tensors["gradient"] *= 2.0**-20
    tensors["x"][::3] = tensors["gradient"][::5] = tensors["w0"][::7] = 0
    results = check(tensors, sparse, device)
    for zeros in (results["y"][::3], results["x"][::3], results["x"][::5], results["w0"][::7]):
        assert not zeros.any()


@each("name", ["w0", "w1"])
def test_a_weight_of_zeros(device, sparse, name):
    tensors = mlp_tensors(*USUAL)
    tensors[name].zero_()
    assert not check(tensors, sparse, device)["x"].any()


def assert_other_rows_are_the_same(results, clean, row):
    for name in ("y", "counts", "x"):
        assert_same_bits(results[name][row + 1 :], clean[name][row + 1 :], name)
        assert_same_bits(results[name][:row], clean[name][:row], name)


@each("name", ["x", "gradient"])
def test_one_token_that_is_1e4_times_the_rest(device, sparse, name):
    tensors = mlp_tensors(*USUAL)
    clean = run_mlp(leaves_of(tensors, device), sparse)
    tensors[name][77] *= 10240
    results = run_mlp(leaves_of(tensors, device), sparse)
    assert_other_rows_are_the_same(results, clean, 77)
    # That token's few codes make up nearly all of each norm.
    assert_close(results, emulate(tensors, sparse), decibels=20)


def test_a_large_token_without_a_gradient_spoils_no_sum(device, sparse):
    tensors = mlp_tensors(*USUAL)
    tensors["gradient"][77] = 0
    clean = emulate(tensors, sparse)
    tensors["x"][77] *= 10240
    results = run_mlp(leaves_of(tensors, device), sparse)
    assert_close(without(results, "y", "counts"), without(clean, "y", "counts"), decibels=30)


@each("value", NOT_FINITE)
@each("name", ["x", "gradient"])
def test_what_is_not_finite_reaches_its_row_and_the_weights(device, sparse, name, value):
    tensors = mlp_tensors(33, 48, 72)
    clean = run_mlp(leaves_of(tensors, device), sparse)
    tensors[name][7, 3] = value
    results = run_mlp(leaves_of(tensors, device), sparse)
    assert_other_rows_are_the_same(results, clean, 7)
    assert not results["y" if name == "x" else "x"][7].isfinite().any()
    assert not results["w0"].isfinite().all() and not results["w1"].isfinite().all()


@each("view", VIEWS)
def test_views_give_the_bits_of_copies(device, sparse, view):
    tensors = {name: tensor.to(device) for name, tensor in mlp_tensors(33, 48, 72).items()}
    views = {name: view(t) if t.dim() > 1 else view(t[None])[0] for name, t in tensors.items()}
    expected = run_mlp(leaves_of(tensors, device), sparse)
    assert_same_results(run_mlp(leaves_of(views, device), sparse), expected)


@pytest.mark.gpu
def test_several_waves_repeat_their_bits(sparse):
    tensors = mlp_tensors(2200, 264, 2056)
    first, leaves = check(tensors, sparse, "cuda"), leaves_of(tensors, "cuda")
    for _ in range(20):
        assert_same_results(run_mlp(leaves, sparse), first)
