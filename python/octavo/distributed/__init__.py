"""What Octavo adds to PyTorch's engines for many GPUs, which need nothing else."""

from octavo.distributed._all_gather import enable_fp8_all_gather

__all__ = ["enable_fp8_all_gather"]
