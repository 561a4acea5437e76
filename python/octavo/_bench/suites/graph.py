"""The rewriter: an MLP that it rewrites, the epilogues that it fuses, and its own time."""

from octavo._bench.suite import TERAFLOPS, Suite
from octavo._bench.suites import graph_epilogues, graph_mlp, graph_passes

SUITE = Suite("graph", TERAFLOPS, [graph_mlp.SERIES, graph_epilogues.SERIES, graph_passes.SERIES])
