"""What the core asks of PyTorch during a call."""

import os
from typing import NoReturn

import torch

_FIRST_PROCESS = os.getpid()


def threads() -> int:
    """A fork inherits none of OpenMP's threads, and GNU's runtime would wait for them forever."""
    return torch.get_num_threads() if os.getpid() == _FIRST_PROCESS else 1


def out_of_memory(message: str) -> NoReturn:
    """DLPack passes on only the text of the allocator's error. Programs catch it by its class."""
    raise (torch.OutOfMemoryError if "out of memory" in message else RuntimeError)(message)
