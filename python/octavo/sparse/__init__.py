"""FP8 with two values of every four, which Hopper multiplies faster. `octavo.matmul` takes it."""

from octavo._ops.sparse_matrix import Sparse, sparsify

__all__ = ["Sparse", "sparsify"]
