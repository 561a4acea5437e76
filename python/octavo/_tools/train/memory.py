"""Refuses a model that won't fit. On a CPU, the kernel would kill the process without a word."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from octavo._tools.train.error import TrainingError
from octavo._tools.train.settings import VOCABULARY, Settings

_REMEDY = "lower --width, --layers, --experts, --batch or --context"
# The out-of-memory messages of PyTorch's CPU allocator, CUDA and cuBLAS, in plain RuntimeErrors.
_ALLOCATION_FAILURE = re.compile("can't allocate memory|bad_alloc|out of memory|ALLOC_FAILED")
# Modules, tensors and autograd's nodes, which outweigh the numbers in a very narrow model.
_LAYER_OBJECT_BYTES = 2**17
# What PyTorch loads during the first step, and its libraries' workspaces.
_LIBRARY_BYTES = 2**28


def needed_bytes(settings: Settings) -> int:
    """An estimate of the bf16 run's peak, which FP8's stays under. It is for one rank."""
    width, attention, hidden = settings.width, settings.attention_width, settings.hidden_width
    # For a token in a layer: two norms' float32 inputs and bf16 outputs, and four bf16 tensors
    # each for attention and a gated MLP, or two for another.
    saved = settings.layers * (
        12 * width + 8 * attention + (8 if settings.is_gated else 4) * hidden
    )
    # The last norm, the logits, and the gradients in flight in one layer.
    passing = 16 * width + 16 * VOCABULARY + (4 if settings.is_gated else 8) * hidden
    # The largest weight's gradient, before it is widened to float32.
    weight_gradient = 2 * width * hidden
    if settings.experts:
        # Each choice's input and output, the router's logits and probabilities, and the indices.
        routing = 4 * settings.experts_per_token * width + 6 * settings.experts + 128
        saved += settings.layers * routing
        passing += 2 * routing
        weight_gradient = 4 * settings.experts * width * settings.expert_width
    # A parameter has two moments. Its bf16 copy and the activations give way to its gradient.
    parameters = settings.parameters // (settings.ranks or 1)
    tokens = settings.rank_batch * settings.context
    after_forward = 14 * parameters + tokens * saved
    after_backward = 16 * parameters + weight_gradient
    tensors = max(after_forward, after_backward) + tokens * passing
    if settings.ranks:
        # Two layers in bf16 with the buffers that gather them, and one's gradients in both dtypes.
        # Before that, each rank builds the whole model.
        tensors += 14 * settings.parameters // settings.layers
        tensors = max(tensors, 4 * (settings.parameters + parameters))
    fragmentation = tensors // 8
    return tensors + fragmentation + settings.layers * _LAYER_OBJECT_BYTES + _LIBRARY_BYTES


def _statistic(file: Path, name: str) -> int:
    """The number after `name` in a file of /proc or /sys."""
    words = file.read_text().split()
    return int(words[words.index(name) + 1])


def _control_group_room(root: Path) -> Iterator[int]:
    """What is left under each limit on this process, such as a container's or a batch job's."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit, used = "sys/fs/cgroup", "memory.max", "anon"
        elif "memory" in controllers.split(","):
            mount, limit, used = "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            # A level may be hidden from a container, or have "max" for a limit.
            with suppress(OSError, ValueError):
                yield int((folder / limit).read_text()) - _statistic(folder / "memory.stat", used)


def free_host_bytes(root: Path = Path("/")) -> int:
    room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError, ValueError):
        room.append(1024 * _statistic(root / "proc/meminfo", "MemAvailable:"))
        room.extend(_control_group_room(root))
    return min(room)


def check_fits(settings: Settings, device: torch.device, local_ranks: int = 1) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        needed, free = needed_bytes(settings), torch.cuda.mem_get_info(device)[0]
    else:
        needed, free = needed_bytes(settings) * local_ranks, free_host_bytes()
    if needed > free:
        raise TrainingError(
            f"the model needs about {needed / 2**30:,.1f} GiB of memory, but {device} has "
            f"{free / 2**30:,.1f} GiB free; {_REMEDY}"
        )


@contextmanager
def explaining_out_of_memory(device: torch.device) -> Iterator[None]:
    """Turns an allocator's failure into a `TrainingError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_typed = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_typed and not _ALLOCATION_FAILURE.search(str(error)):
            raise
        raise TrainingError(f"{device} ran out of memory; {_REMEDY}") from error
