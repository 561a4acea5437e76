"""2:4 sparsity: compressing, the product, and the MLP that is made of both."""

from octavo._tools.bench.suite import Suite
from octavo._tools.bench.suites import sparse_mlp, sparse_product, sparsify

SUITE = Suite("sparse", [sparsify.SERIES, sparse_product.SERIES, sparse_mlp.SERIES])
