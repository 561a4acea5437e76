"""The blocks that the cost model is fitted to, and the layers that it is checked on."""

import math
import random
from functools import partial

from calibration.measurements import Block, Experts, GroupedLayer, Subject


def _layer(tokens: int, in_features: int, out_features: int) -> Block:
    return Block(tokens, in_features, (out_features,))


def _attention(tokens: int, width: int, key_width: int, normalized: bool = True) -> Block:
    return Block(tokens, width, (width, key_width, key_width), normalized)


def _mlp(tokens: int, width: int, hidden: int, normalized: bool = True) -> Block:
    return Block(tokens, width, (hidden,), normalized, gated=True)


# The GPU waits for the host throughout, so these give the host's time.
HOST_BOUND = [
    _layer(1024, 1024, 1024),
    _attention(1024, 512, 128),
    _attention(1024, 512, 128, normalized=False),
    _mlp(1024, 512, 1024),
    _mlp(1024, 512, 1024, normalized=False),
    _layer(2048, 768, 1536),
]
# Kinds are mixed, so that a run that is cut short can still be fitted.
CALIBRATION = [
    *HOST_BOUND,
    _layer(4096, 4096, 4096),
    _layer(16384, 2048, 2048),
    _attention(8192, 2048, 512),
    _mlp(8192, 2048, 8192),
    _layer(8192, 4096, 14336),
    _attention(8192, 4096, 1024),
    _mlp(4096, 4096, 14336),
    _layer(65536, 1024, 2048),
    _layer(1024, 8192, 12288),
    _layer(8192, 2048, 2048),
    _mlp(32768, 768, 2048),
    _attention(32768, 1024, 1024),
    _layer(8192, 8192, 8192),
    _layer(32768, 4096, 1024),
    _layer(32768, 1024, 4096),
    _layer(2048, 11008, 4096),
    _mlp(8192, 1024, 4096, normalized=False),
    _attention(16384, 3072, 1024, normalized=False),
    _layer(4096, 2048, 2048),
    _layer(6144, 3584, 3584),
    _layer(12288, 5120, 2560),
    _layer(3072, 5120, 13824),
    _layer(49152, 1536, 1536),
    _layer(512, 14336, 14336),
    _mlp(2048, 3072, 8192),
    _attention(4096, 1536, 256),
    _layer(16384, 8960, 1536),
    _layer(24576, 896, 4864),
    _layer(2560, 3072, 6144),
    _layer(131072, 768, 768),
    _layer(32768, 4096, 4096),
    _layer(5000, 2880, 7400),
]
# For trying the script out where FP8 is emulated.
CPU_CALIBRATION = [_layer(32, 64, 64), _attention(32, 64, 16), _mlp(32, 64, 128)]

EXPERT_HOST_BOUND: list[Subject] = [
    GroupedLayer(8, 1024, 512, 512),
    Experts(8, 2, 512, 256, 512),
    Experts(8, 2, 512, 256, 512, fused=False),
]
# An expert gets 128 to 4096 tokens. No step takes much over 20 ms. None takes the host and the GPU
# about equally long, since bf16's time then differs by half between machines.
EXPERT_CALIBRATION = [
    *EXPERT_HOST_BOUND,
    Experts(8, 2, 4096, 4096, 14336),
    Experts(128, 8, 8192, 2048, 768),
    Experts(32, 8, 1024, 7168, 2048),
    GroupedLayer(32, 32768, 2048, 7168),
    GroupedLayer(128, 65536, 768, 2048),
    Experts(16, 4, 4096, 2880, 2880, fused=False),
    Experts(8, 2, 512, 4096, 14336),
    Experts(64, 6, 16384, 2048, 1408),
    GroupedLayer(8, 16384, 14336, 4096),
    GroupedLayer(16, 3072, 8192, 5120),
    Experts(8, 2, 16384, 1024, 3584),
    Experts(32, 8, 8192, 1024, 512),
    Experts(64, 8, 4096, 2048, 1024, fused=False),
    Experts(16, 2, 3072, 4096, 6400),
]
CPU_EXPERT_CALIBRATION: list[Subject] = [
    GroupedLayer(4, 96, 64, 64),
    Experts(4, 2, 48, 64, 64),
    Experts(4, 2, 48, 64, 64, fused=False),
]

CHECKED_LAYERS = 30
CHECKED_EXPERTS = 10
_TOKENS = (1024, 65536)
_WIDTHS = (768, 16384)
# The work of (16384, 4096, 14336). Larger layers take long, and gain about as much.
_MAX_MULTIPLICATIONS = 10**12
_MAX_EXPERT_WEIGHTS = 15 * 10**8


def _size(generator: random.Random, least: int, most: int) -> int:
    """Sizes are multiples of 128, spread evenly on a logarithmic scale."""
    return 128 * round(least * math.pow(most / least, generator.random()) / 128)


def unseen_layers(seed: int) -> list[Block]:
    size = partial(_size, random.Random(seed))
    layers: set[Block] = set()
    while len(layers) < CHECKED_LAYERS:
        layer = _layer(size(*_TOKENS), size(*_WIDTHS), size(*_WIDTHS))
        if layer not in CALIBRATION and math.prod(layer.shape) <= _MAX_MULTIPLICATIONS:
            layers.add(layer)
    return sorted(layers, key=lambda layer: (math.prod(layer.shape), layer.shape))


def unseen_experts(seed: int) -> list[Experts]:
    """Each expert gets 128 to 2048 tokens."""
    generator = random.Random(seed)
    size = partial(_size, generator)
    blocks: set[Experts] = set()
    while len(blocks) < CHECKED_EXPERTS:
        count, top = generator.choice([(8, 2), (16, 2), (32, 4), (64, 8), (128, 8)])
        block = Experts(
            count, top, size(128, 2048) * count // top, size(1024, 8192), size(512, 16384)
        )
        weights = block.sizes.weights_each
        is_quick = block.sizes.rows * weights <= 2 * _MAX_MULTIPLICATIONS
        if is_quick and count * weights <= _MAX_EXPERT_WEIGHTS and block not in EXPERT_CALIBRATION:
            blocks.add(block)
    return sorted(blocks, key=lambda block: (block.sizes.operations, block.sizes))
