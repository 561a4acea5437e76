"""The suites, by name."""

from octavo._bench.suites import codec, gemm, linear, quantize

SUITES = {suite.name: suite for suite in (gemm.SUITE, linear.SUITE, quantize.SUITE, codec.SUITE)}
