"""The 2:4 choice in plain PyTorch, by a stable sort."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import emulation
from checks import assert_product, assert_same_bits, bits

ACTIVATIONS = ["identity", "relu2"]
KEEPS = ["magnitude", "value"]
# The first kept place in two bits, and the second in the next two.
NIBBLES = {(a, b): a | b << 2 for a in range(4) for b in range(a + 1, 4)}


def in_fours(x, filler=0):
    padded = functional.pad(x, (0, -x.shape[-1] % 4), value=filler)
    return padded.unflatten(-1, (padded.shape[-1] // 4, 4))


def kept_places(x, keep="magnitude"):
    keys = (x.abs() if keep == "magnitude" else x).where(x.isfinite(), torch.inf)
    groups = in_fours(keys, -torch.inf)
    best = groups.sort(descending=True, stable=True).indices[..., :2]
    mask = torch.zeros_like(groups, dtype=torch.bool).scatter(-1, best, True)
    return mask.flatten(-2)[..., : x.shape[-1]]


class Pruned(NamedTuple):
    cast: emulation.Cast  # as wide as the input
    mask: Tensor

    @property
    def values(self):
        return emulation.real_values(self.cast).where(self.mask, 0)


def prune(x, activation="identity", keep="magnitude", **cast_options):
    """On the CPU, whose sort takes zeros of either sign for a tie."""
    x = x.detach().cpu().float()
    if activation == "relu2":
        x = x.masked_fill(x <= 0, 0)
    mask = kept_places(x, keep)
    kept = (x * x if activation == "relu2" else x).where(mask, 0)
    return Pruned(emulation.quantize(kept, "row", **cast_options), mask)


def assert_pruned_as(sparse, expected):
    """Float32 tells all codes apart, so the real values stand for the opaque data."""
    assert sparse.shape == expected.mask.shape
    assert_same_bits(sparse.scale, expected.cast.scale.expand(sparse.scale.shape), "the scale")
    largest = torch.finfo(torch.float32).max
    assert_same_bits(
        sparse.dequantize(), expected.values.clamp(-largest, largest).float(), "the values"
    )
    metadata = sparse.metadata.cpu()
    nibbles = torch.cat([metadata & 15, metadata >> 4]).unique().tolist()
    assert set(nibbles) <= set(NIBBLES.values()), f"the metadata has the nibbles {nibbles}"


def assert_same_sparse(actual, expected):
    assert actual.shape == expected.shape
    assert_same_bits(actual.scale, expected.scale, "the scale")
    assert_same_bits(actual.metadata, expected.metadata, "the metadata")
    assert_same_bits(bits(actual.data), bits(expected.data), "the data")


def assert_sparse_product(actual, pruned, dense, bias=None, is_transposed=False):
    """`dense` is [K, N], or if the product is transposed, the transpose of its first operand."""
    a, b = pruned.values, emulation.real_values(dense).cpu()
    assert_product(actual, *((b.mT, a.mT) if is_transposed else (a, b)), bias)
