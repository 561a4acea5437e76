"""Runs each pass of each layer with ever more memory, until it succeeds."""

import contextlib
import itertools
import resource
from pathlib import Path

import torch

from checks import assert_same_bits
from layers import both_passes, layers_of, trained_parameters

# A GPU's allocator reserves memory in pieces of up to 20 MiB, so the input must be larger.
SHAPES = {"cpu": (2048, 64), "cuda": (32768, 512)}
BUDGETS_PER_INPUT = 2
MAX_BUDGETS = 400


@contextlib.contextmanager
def _host_budget(spare_bytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + spare_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@contextlib.contextmanager
def _device_budget(spare_bytes):
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    reserved, ballast = torch.cuda.memory_reserved(), []
    try:
        # The allocator would hand out the gaps in its pieces whatever the limit.
        torch.cuda.set_per_process_memory_fraction(reserved / total)
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(2**22, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + spare_bytes) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _is_pytorchs_error(error, x):
    if x.is_cuda:
        return isinstance(error, torch.OutOfMemoryError)
    return "can't allocate memory" in str(error)


def _attempt(layer, x, scarce_pass, spare_bytes):
    """What `both_passes` gives, or None if memory ran out."""

    def budget(name):
        if name != scarce_pass:
            return contextlib.nullcontext()
        return (_device_budget if x.is_cuda else _host_budget)(spare_bytes)

    leaf = x.detach().requires_grad_()
    try:
        with budget("forward"):
            y = layer(leaf)
        with budget("backward"):
            return [y.detach(), *torch.autograd.grad(y, [leaf, *trained_parameters(layer)], x)]
    except RuntimeError as error:
        if not _is_pytorchs_error(error, x):
            raise
    return None


def _failures_before_success(layer, x, scarce_pass):
    expected = both_passes(layer, x)
    for failures in range(MAX_BUDGETS):
        results = _attempt(layer, x, scarce_pass, failures * x.nbytes // BUDGETS_PER_INPUT)
        if results is not None:
            for actual, wanted in zip(results, expected, strict=True):
                assert_same_bits(actual, wanted)
            return failures
    raise AssertionError(f"{layer} never has enough memory for its {scarce_pass} pass")


def print_failures(device):
    """For a process of its own: on the CPU, the limit is on all that the process maps."""
    x = torch.randn(SHAPES[device], device=device)
    layers = layers_of(x.shape[1], device)
    for name, scarce_pass in itertools.product(layers, ("forward", "backward")):
        print(name, scarce_pass, _failures_before_success(layers[name], x, scarce_pass))
