"""The rewriter: an MLP that it rewrites, the epilogues that it fuses, and its own time."""

from octavo._tools.bench.suite import Suite
from octavo._tools.bench.suites import graph_epilogues, graph_mlp, graph_passes

SUITE = Suite("graph", [graph_mlp.SERIES, graph_epilogues.SERIES, graph_passes.SERIES])
