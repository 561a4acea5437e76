"""The suites, by name."""

from octavo._bench.suites import (
    codec,
    decode,
    experts,
    gemm,
    graph,
    grid,
    linear,
    model,
    quantize,
    sparse,
)

SUITES = {
    module.SUITE.name: module.SUITE
    for module in (gemm, linear, grid, model, experts, sparse, graph, decode, quantize, codec)
}
