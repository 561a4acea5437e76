"""The sparse MLP's two passes as operators. Each is one call of the core."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._layout import aligned_length, as_aligned_rows, as_rows, kept_shape, metadata_bytes
from octavo._operator import operator
from octavo._recipe import empty_saved_input, empty_scale

# The name by which users know the block, for errors.
OPERATION = "nn.SparseMLP"


def _forward_outputs(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    dtype: torch.dtype,
    saves_input: bool,
) -> tuple[Any, ...]:
    *leading, in_features = x.shape
    tokens = math.prod(leading)
    hidden = tokens, up.shape[0]
    x_codes = x_scale = None
    if saves_input:
        x_codes, x_scale = empty_saved_input(x, tokens, in_features, "rowwise")
    # The backward pass reads whole chunks, so the padding is a part of the tensor, and of a copy.
    row_bytes = aligned_length(kept_shape(hidden)[-1])
    return (
        x.new_empty(size=(*leading, down.shape[0]), dtype=dtype),
        x.new_empty(size=(tokens, 2), dtype=torch.float32),
        x_codes,
        x_scale,
        x.new_empty(size=(tokens, row_bytes), dtype=torch.float8_e4m3fn),
        x.new_empty(size=(metadata_bytes(hidden),), dtype=torch.uint8),
        empty_scale(x, *hidden, "rowwise"),
    )


def run_forward(*arguments: Any) -> tuple[Any, ...]:
    outputs = _forward_outputs(*arguments)
    x, up, down, up_bias, down_bias, _, _ = arguments
    y, counts, x_codes, x_scale, codes, metadata, scale = outputs
    _core.sparse_mlp_forward(
        _host,
        (as_rows(x), x_codes, x_scale, None, None),
        ((up, up_bias, None, None), (down, down_bias, y, None)),
        (codes, metadata, scale, up.shape[0]),
        counts,
    )
    return outputs


forward = operator(
    "sparse_mlp_forward(Tensor x, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
    "ScalarType dtype, bool saves_input) -> (Tensor y, Tensor counts, Tensor x_codes, "
    "Tensor x_scale, Tensor codes, Tensor metadata, Tensor scale)",
    _forward_outputs,
    differentiable=True,
    operation=OPERATION,
)(run_forward)


class _BackwardArguments(NamedTuple):
    """Each gradient whose dtype is given is computed. What those don't need may be None."""

    gradient: Tensor
    up: Tensor | None
    down: Tensor | None
    x_codes: Tensor | None
    x_scale: Tensor | None
    activation: tuple[Any, ...]  # codes, metadata, scale
    in_features: int
    hidden_features: int
    dtypes: tuple[torch.dtype | None, ...]  # in the order of the forward pass's tensors

    @classmethod
    def of(cls, flat: tuple[Any, ...]) -> "_BackwardArguments":
        return cls._make((*flat[:5], flat[5:8], *flat[8:10], flat[10:]))


def _backward_outputs(given: _BackwardArguments) -> tuple[Tensor | None, ...]:
    *leading, out_features = given.gradient.shape
    features, hidden = given.in_features, given.hidden_features
    shapes = (
        (*leading, features),
        (hidden, features),
        (out_features, hidden),
        (hidden,),
        (out_features,),
    )
    return tuple(
        None if dtype is None else given.gradient.new_empty(size=shape, dtype=dtype)
        for shape, dtype in zip(shapes, given.dtypes, strict=True)
    )


@operator(
    "sparse_mlp_backward(Tensor gradient, Tensor? up, Tensor? down, Tensor? x_codes, "
    "Tensor? x_scale, Tensor? codes, Tensor? metadata, Tensor? scale, SymInt in_features, "
    "SymInt hidden_features, ScalarType? x_dtype, ScalarType? up_dtype, ScalarType? down_dtype, "
    "ScalarType? up_bias_dtype, ScalarType? down_bias_dtype) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _backward_outputs(_BackwardArguments.of(arguments)),
    operation=OPERATION,
)
def backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    given = _BackwardArguments.of(arguments)
    outputs = _backward_outputs(given)
    x_gradient, up_gradient, down_gradient, up_bias_gradient, down_bias_gradient = outputs
    codes, metadata, scale = given.activation
    activation = None
    if codes is not None:
        # A hook on saved tensors may have laid them out anew.
        codes, metadata = as_aligned_rows(codes), as_aligned_rows(metadata)
        activation = codes, metadata, scale, given.hidden_features
    _core.sparse_mlp_backward(
        _host,
        (x_gradient, given.x_codes, given.x_scale, None),
        (
            (given.up, None, up_gradient, up_bias_gradient),
            (given.down, None, down_gradient, down_bias_gradient),
        ),
        activation,
        as_rows(given.gradient),
    )
    return outputs
