"""A linear layer's two passes as operators. Each is one call of the core.

With `offsets`, they are those of a grouped layer, whose weight and bias have one more dimension.
With a `frozen_scale`, the weight is FP8 codes, and the two arguments after it say how to cast x.
A weight of bytes is the packed rows of an FP8 all-gather.
"""

import math

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._gathered import PACKED, unpack
from octavo._layout import as_rows, empty_matrices
from octavo._operator import operator
from octavo._recipe import RECIPES, empty_saved_input, empty_scale
from octavo._weight import frozen_casts

Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _forward_outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    saves_input: bool = True,
    offsets: Tensor | None = None,
    frozen_scale: Tensor | None = None,
    amax_limit: float | None = None,
    input_scale: Tensor | None = None,
) -> Outputs:
    *leading, in_features = x.shape
    tokens, out_features = math.prod(leading), weight.shape[-2]
    groups = 0 if offsets is None else offsets.shape[0]
    y = x.new_empty(size=(*leading, out_features), dtype=dtype)
    if frozen_scale is not None:
        return y, None, None, None
    x_codes = x_scale = None
    if saves_input:
        x_codes, x_scale = empty_saved_input(x, tokens, in_features, recipe, groups)
    return y, x_codes, x_scale, empty_scale(x, out_features, in_features, recipe, groups)


def run_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    saves_input: bool = True,
    offsets: Tensor | None = None,
    frozen_scale: Tensor | None = None,
    amax_limit: float | None = None,
    input_scale: Tensor | None = None,
) -> Outputs:
    outputs = _forward_outputs(x, weight, bias, recipe, dtype, saves_input, offsets, frozen_scale)
    y, x_codes, x_scale, weight_scale = outputs
    source = as_rows(x), x_codes, x_scale, None, frozen_casts(frozen_scale, amax_limit, input_scale)
    if weight.dtype is PACKED:
        weight = unpack(weight, x.shape[-1], weight_scale, recipe)
    layer = weight, bias, y, weight_scale if frozen_scale is None else frozen_scale
    _core.project_forward(_host, RECIPES[recipe], source, (layer,), offsets)
    return outputs


forward = operator(
    "linear_forward(Tensor x, Tensor weight, Tensor? bias, str recipe, ScalarType dtype, "
    "bool saves_input=True, Tensor? offsets=None, Tensor? frozen_scale=None, "
    "float? amax_limit=None, Tensor? input_scale=None) -> "
    "(Tensor y, Tensor x_codes, Tensor x_scale, Tensor weight_scale)",
    _forward_outputs,
    differentiable=True,
)(run_forward)


def _backward_outputs(
    gradient: Tensor,
    weight: Tensor | None,
    x_codes: Tensor | None,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    weight_scale: Tensor | None,
    x_scale: Tensor | None,
    recipe: str,
    offsets: Tensor | None = None,
    column_major: bool = False,
) -> Gradients:
    *leading, out_features = gradient.shape
    outer = (out_features,) if offsets is None else (offsets.shape[0], out_features)
    x_gradient = weight_gradient = bias_gradient = None
    if weight is not None:
        x_gradient = gradient.new_empty(size=(*leading, weight.shape[-1]), dtype=x_dtype)
    if x_codes is not None:
        shape = *outer, x_codes.shape[1]
        weight_gradient = empty_matrices(gradient, shape, weight_dtype, column_major)
    if bias_dtype is not None:
        bias_gradient = gradient.new_empty(size=outer, dtype=bias_dtype)
    return x_gradient, weight_gradient, bias_gradient


@operator(
    "linear_backward(Tensor gradient, Tensor? weight, Tensor? x_codes, ScalarType x_dtype, "
    "ScalarType weight_dtype, ScalarType? bias_dtype, Tensor? weight_scale, Tensor? x_scale, "
    "str recipe, Tensor? offsets=None, bool column_major=False) -> (Tensor, Tensor, Tensor)",
    _backward_outputs,
)
def backward(
    gradient: Tensor,
    weight: Tensor | None,
    x_codes: Tensor | None,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    weight_scale: Tensor | None,
    x_scale: Tensor | None,
    recipe: str,
    offsets: Tensor | None = None,
    column_major: bool = False,
) -> Gradients:
    """dX if `weight` is given, dW if `x_codes` is, and the bias's gradient if `bias_dtype` is."""
    dtypes = x_dtype, weight_dtype, bias_dtype
    outputs = _backward_outputs(
        gradient, weight, x_codes, *dtypes, weight_scale, x_scale, recipe, offsets, column_major
    )
    x_gradient, weight_gradient, bias_gradient = outputs
    _core.project_backward(
        _host,
        RECIPES[recipe],
        (x_gradient, x_codes, x_scale, None),
        ((weight, weight_scale, weight_gradient, bias_gradient),),
        (as_rows(gradient),),
        offsets,
    )
    return outputs
