"""What the core asks of PyTorch during a call."""

import torch

threads = torch.get_num_threads


def workspace(like: torch.Tensor, size: int) -> torch.Tensor:
    """PyTorch's allocator makes this safe to drop as soon as the kernels are enqueued."""
    return like.new_empty(size, dtype=torch.uint8)
