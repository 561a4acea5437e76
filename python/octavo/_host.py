"""What the core asks of PyTorch during a call."""

import os

import torch

_FIRST_PROCESS = os.getpid()


def threads() -> int:
    """A fork inherits none of OpenMP's threads, and GNU's runtime would wait for them forever."""
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1


def workspace(like: torch.Tensor, size: int) -> torch.Tensor:
    """PyTorch's allocator makes this safe to drop as soon as the kernels are enqueued."""
    return like.new_empty(size, dtype=torch.uint8)
