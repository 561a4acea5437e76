"""Pruning to 2:4 and casting to FP8, in one pass."""

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._checks import FLOAT_DTYPES, check_choice, check_matrices, check_tensor
from octavo._layout import as_stack, empty_codes, kept_shape, metadata_bytes
from octavo._operator import operator
from octavo._quantize import scale_tensor
from octavo.sparse._matrix import Sparse, in_core

_OPERATION = "sparse.sparsify"
_ACTIVATIONS = dict(_core.SparseActivation.__members__)
_KEEPS = dict(_core.Keep.__members__)


def _outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return (
        empty_codes(x, kept_shape(x.shape), torch.float8_e4m3fn),
        x.new_empty(size=(metadata_bytes(x.shape),), dtype=torch.uint8),
        x.new_empty(size=(*x.shape[:-1], 1), dtype=torch.float32),
    )


@operator(
    "sparsify(Tensor x, str activation, str keep, Tensor? scale) -> (Tensor, Tensor, Tensor)",
    _outputs,
    operation=_OPERATION,
)
def _sparsify(
    x: Tensor, activation: str, keep: str, given_scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    data, metadata, scale = _outputs(x)
    if given_scale is not None:
        # A copy, because callers go on to update their scale in place.
        scale.copy_(given_scale.detach())
    out = in_core(data, metadata, scale, x.shape[-1])
    options = _ACTIVATIONS[activation], _KEEPS[keep], given_scale is not None
    _core.sparsify(_host, as_stack(x), out, *options)
    return data, metadata, scale


def sparsify(
    x: Tensor,
    *,
    activation: str = "identity",
    keep: str = "magnitude",
    scale: Tensor | float | None = None,
) -> Sparse:
    """Keeps two of each four neighbours in a row, and casts them to e4m3 by rows, without autograd.

    The lower index wins a tie. A NaN or an infinity outranks every finite value.

    Args:
        x: [..., rows, columns]; any view in float32, float16 or bfloat16.
        activation: Applied first: "identity", or "relu2" for max(x, 0)².
        keep: Ranks by "magnitude", or by signed "value".
        scale: Used instead of finding scales: float32 of [..., rows, 1], or one number.
    """
    check_tensor(_OPERATION, "x", x, FLOAT_DTYPES)
    check_matrices(_OPERATION, "x", x)
    check_choice(_OPERATION, "activation", activation, _ACTIVATIONS)
    check_choice(_OPERATION, "keep", keep, _KEEPS)
    given = None if scale is None else scale_tensor(_OPERATION, x, "row", scale)
    return Sparse(*_sparsify(x, activation, keep, given), x.shape)
