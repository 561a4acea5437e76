"""2:4 sparsity: compressing, the product, and the MLP that is made of both."""

from octavo._bench.suite import TERAFLOPS, Suite
from octavo._bench.suites import sparse_mlp, sparse_product, sparsify

SUITE = Suite("sparse", TERAFLOPS, [sparsify.SERIES, sparse_product.SERIES, sparse_mlp.SERIES])
