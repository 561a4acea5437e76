"""The squared-ReLU MLP, with its activation dense or pruned to 2:4."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.autograd import may_need_gradient, output_dtype
from octavo._bridge.block import Block
from octavo._bridge.checks import FLOAT_DTYPES, check_tensor
from octavo._bridge.fields import Flat
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import aligned_length, as_aligned_rows, as_rows
from octavo._core import SPARSE_GROUP, SPARSE_KEPT
from octavo._layers import fused
from octavo._layers.linear import linear
from octavo._layers.recipe import RECIPES, BlockShape
from octavo._layers.weight import FrozenWeight, check_layer, check_weight

RECIPE = "rowwise"
_OPERATION = "nn.SparseMLP"


class _Inputs(NamedTuple):
    x: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    dtype: torch.dtype
    saves_input: bool


class _Outputs(NamedTuple):
    y: Tensor
    counts: Tensor
    codes: Tensor | None
    scales: Tensor | None
    # The pruned activation.
    kept: Tensor
    metadata: Tensor
    kept_scale: Tensor


_ACTIVATION = ("kept", "metadata", "kept_scale")


class _SparseMlp(Block[_Inputs, _Outputs]):
    inputs, outputs, weights, reports = _Inputs, _Outputs, ("up", "down"), ("counts",)
    reads: ClassVar = {
        "x": (*_ACTIVATION, "down", "up"),
        "up": (*_ACTIVATION, "down", "codes", "scales"),
        "down": _ACTIVATION,
        "up_bias": (*_ACTIVATION, "down"),
        "down_bias": (),
    }

    def sizes(self, given: _Inputs) -> BlockShape:
        *leading, features = given.x.shape
        return BlockShape(
            RECIPES[RECIPE],
            math.prod(leading),
            features,
            groups=None,
            widths=(given.up.shape[0], given.down.shape[0], 0),
            is_mlp=False,
            has_norm=False,
            is_frozen=False,
            saves_input=given.saves_input,
        )

    def allocate(self, given: _Inputs, sizes: BlockShape) -> _Outputs:
        x, rows = given.x, sizes.rows
        kept, metadata = _core.sparse_sizes(rows, sizes.widths[0])
        return _Outputs(
            x.new_empty(size=(*x.shape[:-1], sizes.widths[1]), dtype=given.dtype),
            x.new_empty(size=(rows, 2), dtype=torch.float32),
            *sizes.empty_saved(x),
            # The backward pass reads whole chunks, so a copy has to keep the rows' padding.
            x.new_empty(size=(rows, aligned_length(kept)), dtype=torch.float8_e4m3fn),
            x.new_empty(size=(metadata,), dtype=torch.uint8),
            x.new_empty(size=(rows, 1), dtype=torch.float32),
        )

    def forward(self, given: _Inputs, sizes: BlockShape, out: _Outputs) -> CoreCall:
        return partial(
            _core.sparse_mlp_forward,
            host,
            sizes.with_saved(out),
            (as_rows(given.x), None, None, None),
            ((given.up, None, given.up_bias, None), (given.down, None, given.down_bias, out.y)),
            (out.kept, out.metadata, out.kept_scale, sizes.widths[0]),
            out.counts,
        )

    def backward(
        self, given: _Inputs, sizes: BlockShape, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        activation = None
        if out.kept is not None:
            # A hook on saved tensors may have laid them out anew.
            kept, metadata = as_aligned_rows(out.kept), as_aligned_rows(out.metadata)
            activation = kept, metadata, out.kept_scale, sizes.widths[0]
        return partial(
            _core.sparse_mlp_backward,
            host,
            sizes.with_saved(out),
            (gradients.x, None),
            (
                (given.up, None, gradients.up, gradients.up_bias),
                (given.down, None, gradients.down, gradients.down_bias),
            ),
            activation,
            as_rows(incoming[0]),
        )


_SPARSE_MLP = _SparseMlp("sparse_mlp", _OPERATION)


def pruning_counts(rectified: Tensor) -> Tensor:
    """What the fused kernels count, for the widths that they don't take."""
    rows = (rectified != 0).unsqueeze(0).flatten(0, -2)
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % SPARSE_GROUP))
    in_group = padded.unflatten(1, (padded.shape[1] // SPARSE_GROUP, SPARSE_GROUP)).sum(2)
    dropped = (in_group - SPARSE_KEPT).clamp(min=0)
    return torch.stack((in_group.sum(1), dropped.sum(1)), dim=1).float()


def relu2_mlp(
    x: Tensor, weights: Sequence[Any], biases: Sequence[Tensor | None], *, sparse: bool
) -> tuple[Tensor, Tensor]:
    """down(relu(up(x))²) under the rowwise recipe, with the parameters in the order up, down.

    Also returns float32 of [tokens, 2], without a gradient: how many of each token's activations
    aren't zero, and how many of those 2:4 pruning drops, or would drop if not `sparse`.
    """
    (up, down), (up_bias, down_bias) = weights, biases
    check_tensor(_OPERATION, "x", x, FLOAT_DTYPES)
    check_layer(_OPERATION, x.shape, up, up_bias)
    check_weight(_OPERATION, "weight", down)
    if down.shape[1:] != up.shape[:1]:
        raise ValueError(
            f"octavo.{_OPERATION}: up's weight is {list(up.shape)} and down's is "
            f"{list(down.shape)}, but down's must be [out_features, {up.shape[0]}]"
        )
    check_layer(_OPERATION, up.shape[:1], down, down_bias)

    if sparse:
        if isinstance(up, FrozenWeight):
            # The sparse passes take float weights. Codes times powers of two are cast back exactly.
            up, down = up.dequantize(torch.bfloat16), down.dequantize(torch.bfloat16)
        options = output_dtype(x), may_need_gradient(up)
        y, counts = _SPARSE_MLP(_Inputs(x, up, down, up_bias, down_bias, *options))
        return y, counts
    if fused.can_fuse_gate(up.shape[0]):
        return fused.squared_relu_mlp(x, weights, biases)
    rectified = linear(x, up, up_bias).relu()
    # Autocast would widen the result of `square`.
    return linear(rectified * rectified, down, down_bias), pruning_counts(rectified)
