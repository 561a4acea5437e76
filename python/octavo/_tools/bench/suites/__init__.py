"""The suites, by name."""

from octavo._tools.bench.suites import (
    codec,
    decode,
    experts,
    gemm,
    graph,
    grid,
    layers,
    linear,
    model,
    optimizer,
    quantize,
    sparse,
    step,
)

SUITES = {
    module.SUITE.name: module.SUITE
    for module in (
        gemm,
        linear,
        grid,
        model,
        layers,
        step,
        experts,
        sparse,
        graph,
        decode,
        quantize,
        codec,
        optimizer,
    )
}
