"""FP8 with two values of every four, which Hopper multiplies faster. `octavo.matmul` takes it."""

from octavo.sparse._matrix import Sparse
from octavo.sparse._sparsify import sparsify

__all__ = ["Sparse", "sparsify"]
