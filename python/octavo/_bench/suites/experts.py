"""Mixtures of experts, from one product to a decoder layer."""

from octavo._bench.suite import TERAFLOPS, Suite
from octavo._bench.suites import expert_blocks, expert_sweeps, grouped_layer, grouped_product

SUITE = Suite(
    "experts",
    TERAFLOPS,
    [
        grouped_layer.SERIES,
        grouped_product.SERIES,
        expert_blocks.BLOCK_SERIES,
        expert_blocks.DECODER_SERIES,
        expert_sweeps.LAYER_SERIES,
        expert_sweeps.BLOCK_SERIES,
        grouped_layer.TORCHAO_SERIES,
    ],
    compilations_per_worker=2,
)
