"""The squared-ReLU MLP, with its activation dense or pruned to 2:4."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo import _fused
from octavo._checks import FLOAT_DTYPES, check_tensor
from octavo._core import SPARSE_GROUP, SPARSE_KEPT
from octavo._engine import may_need_gradient, output_dtype
from octavo._linear import linear
from octavo._sparse_mlp.formula import FORMULA
from octavo._sparse_mlp.passes import OPERATION
from octavo._weight import check_layer

__all__ = ["RECIPE", "pruning_counts", "relu2_mlp"]

RECIPE = "rowwise"


def pruning_counts(rectified: Tensor) -> Tensor:
    """What the fused kernels count, for the widths that they don't take."""
    rows = (rectified != 0).unsqueeze(0).flatten(0, -2)
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % SPARSE_GROUP))
    in_group = padded.unflatten(1, (padded.shape[1] // SPARSE_GROUP, SPARSE_GROUP)).sum(2)
    dropped = (in_group - SPARSE_KEPT).clamp(min=0)
    return torch.stack((in_group.sum(1), dropped.sum(1)), dim=1).float()


def relu2_mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], *, sparse: bool
) -> tuple[Tensor, Tensor]:
    """down(relu(up(x))²) under the rowwise recipe, with the parameters in the order up, down.

    Also returns float32 of [tokens, 2], without a gradient: how many of each token's activations
    aren't zero, and how many of those 2:4 pruning drops, or would drop if not `sparse`.
    """
    (up, down), (up_bias, down_bias) = weights, biases
    check_tensor(OPERATION, "x", x, FLOAT_DTYPES)
    check_layer(OPERATION, x.shape, up, up_bias)
    check_tensor(OPERATION, "weight", down, FLOAT_DTYPES)
    if down.shape[1:] != up.shape[:1]:
        raise ValueError(
            f"octavo.{OPERATION}: up's weight is {list(up.shape)} and down's is "
            f"{list(down.shape)}, but down's must be [out_features, {up.shape[0]}]"
        )
    check_layer(OPERATION, up.shape[:1], down, down_bias)

    if sparse:
        options = output_dtype(x), may_need_gradient(up)
        y, counts = FORMULA.run(OPERATION, x, up, down, up_bias, down_bias, *options)
        return y, counts
    if _fused.can_fuse_gate(up.shape[0]):
        return _fused.squared_relu_mlp(x, weights, biases)
    rectified = linear(x, up, up_bias).relu()
    # Autocast would widen the result of `square`.
    return linear(rectified * rectified, down, down_bias), pruning_counts(rectified)
