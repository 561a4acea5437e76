"""Many steps with changing token counts take no more memory, and repeat their bits."""

import copy
import ctypes
import gc
import itertools
import os
import random
import sys

import torch

from checks import assert_same_bits, bits
from layers import both_passes, layers_of, trained_parameters

# Steps, the most tokens in one, and the layers' width.
SIZES = {"cpu": (1000, 192, 16), "cuda": (10_000, 2048, 256)}
LEARNING_RATE = 1e-4
# For buffers that are filled once. Over two runs, one object a step would be far more.
ALLOWED_GROWTH = {"Python objects": 200, "heap bytes": 2**19, "bytes outside PyTorch": 2**21}


class _HeapStatistics(ctypes.Structure):
    """glibc's `struct mallinfo2`. Unlike the resident size, it hides no leak in freed memory."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


_heap_statistics = ctypes.CDLL(None).mallinfo2
_heap_statistics.restype = _HeapStatistics


def memory_in_use(device):
    gc.collect()
    # It holds the names of up to 4096 attributes that C code has looked up.
    sys._clear_type_cache()
    used = {}
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        used["device bytes"] = torch.cuda.memory_stats()["requested_bytes.all.current"]
        # The driver counts other processes too.
        if "PYTEST_XDIST_WORKER" not in os.environ:
            free, total = torch.cuda.mem_get_info()
            used["bytes outside PyTorch"] = total - free - torch.cuda.memory_reserved()
    heap = _heap_statistics()
    return used | {
        "heap bytes": heap.uordblks + heap.hblkhd,
        "Python objects": sys.getallocatedblocks(),
    }


def train(layers, data, schedule):
    """Runs both passes of each layer in its turn, and moves its weights by the gradients' signs.

    Returns, on the CPU, a checksum of all outputs and input gradients, and the last parameters.
    """
    layers = copy.deepcopy(layers)
    checksum = torch.zeros((), dtype=torch.int64, device=data.device)
    for name, tokens in schedule:
        y, dx, *gradients = both_passes(layers[name], data[-tokens:])
        checksum += bits(torch.cat([y, dx])).sum()
        with torch.no_grad():
            parameters = trained_parameters(layers[name])
            # No run of such steps takes a weight past 1.
            torch._foreach_lerp_(parameters, torch._foreach_sign(gradients), LEARNING_RATE)
    trained = [each for layer in layers.values() for each in trained_parameters(layer)]
    return checksum.item(), torch.cat([each.detach().flatten() for each in trained]).cpu()


def test_memory_stays_level_and_a_second_run_repeats_the_first(device):
    steps, most_tokens, width = SIZES[device]
    layers = layers_of(width, device)
    data = torch.randn(most_tokens, width, dtype=torch.bfloat16, device=device)
    counts = random.Random(0).choices(range(1, most_tokens + 1), k=steps)
    schedule = list(zip(itertools.cycle(layers), counts))

    # CUDA loads a kernel at its first use, and the choice of kernel changes with whole tiles.
    # A whole run also fills the blocks' bounded caches.
    usual_counts = [1, 2, 7, 16, 17, 33, *range(63, most_tokens, 64), most_tokens]
    warm_up = [*itertools.product(layers, usual_counts), *schedule]
    _, warmed_up = train(layers, data, warm_up)
    memory_in_use(device)

    before = memory_in_use(device)
    (checksum, parameters), second = (train(layers, data, schedule) for _ in range(2))
    assert parameters.isfinite().all() and not torch.equal(parameters, warmed_up)
    assert second[0] == checksum
    assert_same_bits(second[1], parameters, "the parameters")
    del parameters, second

    growth = {name: used - before[name] for name, used in memory_in_use(device).items()}
    print(f"Growth over {2 * steps} steps: {growth}")
    assert all(grown <= ALLOWED_GROWTH.get(name, 0) for name, grown in growth.items()), growth
