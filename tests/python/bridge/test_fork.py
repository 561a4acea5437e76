"""A child process can call Octavo after its parent has, although it inherits no thread."""

import gc
import multiprocessing

import pytest
import torch
from torch.utils.data import DataLoader

import octavo
from checks import assert_same_bits, bits
from layers import both_passes, layers_of
from samples import each

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

# Enough for Octavo to share the work among threads.
ROWS, WIDTH = 1024, 128
PATIENCE_SECONDS = 30


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _no_garbage():
    """A child that collected an earlier test's CUDA graph or event would abort."""
    gc.collect()


def operations(x):
    """None of them runs a parallel loop of PyTorch's, which would itself hang after a fork."""
    cast, sparse = octavo.quantize(x), octavo.sparse.sparsify(x)
    return [
        cast.dequantize(),
        octavo.matmul(cast, cast.mT),
        octavo.matmul(sparse, cast.mT),
        octavo.linear(x, x),
        octavo.codec.decode(octavo.codec.encode(x)),
    ]


def test_a_plain_fork():
    x = torch.randn(ROWS, WIDTH)

    def contents():
        return [bits(result).numpy().tobytes() for result in operations(x)]

    def compare():
        assert contents() == expected

    expected = contents()
    child = multiprocessing.get_context("fork").Process(target=compare)
    child.start()
    child.join(PATIENCE_SECONDS)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0, "the child hangs" if exit_code is None else "the child's results differ"
    compare()


@each("worker_threads", [1, 2])
def test_workers_of_a_data_loader(device, worker_threads):
    """PyTorch gives a worker one thread, and some programs ask for more."""
    samples = torch.randn(3, ROWS, WIDTH).unbind()
    expected = [operations(x) for x in samples]
    layer = layers_of(WIDTH, device)["fused"]
    before = both_passes(layer, samples[0].to(device))

    def in_worker(x):
        torch.set_num_threads(worker_threads)
        results = operations(x)
        # Sending a result copies it, in a loop of PyTorch's.
        torch.set_num_threads(1)
        return results

    loader = DataLoader(
        samples,
        batch_size=None,
        num_workers=2,
        collate_fn=in_worker,
        timeout=PATIENCE_SECONDS,
        multiprocessing_context="fork",
    )
    for results, wanted in zip(loader, expected, strict=True):
        after = both_passes(layer, samples[0].to(device))
        for actual, same in zip([*results, *after], [*wanted, *before], strict=True):
            assert_same_bits(actual, same)
