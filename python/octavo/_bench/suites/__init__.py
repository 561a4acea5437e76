"""The suites, by name."""

from octavo._bench.suites import gemm, linear

SUITES = {suite.name: suite for suite in (gemm.SUITE, linear.SUITE)}
