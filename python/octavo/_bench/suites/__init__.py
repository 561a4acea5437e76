"""The suites, by name."""

from octavo._bench.suites import codec, gemm, grid, linear, model, quantize

SUITES = {
    module.SUITE.name: module.SUITE for module in (gemm, linear, grid, model, quantize, codec)
}
