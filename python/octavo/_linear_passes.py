"""A linear layer's two passes as operators. Each is one call of the core."""

import math

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._layout import as_rows
from octavo._operator import operator
from octavo._recipe import RECIPES, empty_saved_input, empty_scale

Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _forward_outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    saves_input: bool = True,
) -> Outputs:
    *leading, in_features = x.shape
    tokens, out_features = math.prod(leading), weight.shape[0]
    return (
        x.new_empty(size=(*leading, out_features), dtype=dtype),
        *(empty_saved_input(x, tokens, in_features, recipe) if saves_input else (None, None)),
        empty_scale(x, out_features, in_features, recipe),
    )


@operator(
    "linear_forward(Tensor x, Tensor weight, Tensor? bias, str recipe, ScalarType dtype, "
    "bool saves_input=True) -> (Tensor y, Tensor x_codes, Tensor x_scale, Tensor weight_scale)",
    _forward_outputs,
    differentiable=True,
)
def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    saves_input: bool = True,
) -> Outputs:
    outputs = _forward_outputs(x, weight, bias, recipe, dtype, saves_input)
    _core.linear_forward(_host, RECIPES[recipe], as_rows(x), weight, bias, *outputs)
    return outputs


def _backward_outputs(
    gradient: Tensor,
    weight: Tensor | None,
    x_codes: Tensor | None,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    *_: object,
) -> Gradients:
    *leading, out_features = gradient.shape
    new = gradient.new_empty
    return (
        None if weight is None else new(size=(*leading, weight.shape[1]), dtype=x_dtype),
        None if x_codes is None else new(size=(out_features, x_codes.shape[1]), dtype=weight_dtype),
        None if bias_dtype is None else new(out_features, dtype=bias_dtype),
    )


@operator(
    "linear_backward(Tensor gradient, Tensor? weight, Tensor? x_codes, ScalarType x_dtype, "
    "ScalarType weight_dtype, ScalarType? bias_dtype, Tensor? weight_scale, Tensor? x_scale, "
    "str recipe) -> (Tensor, Tensor, Tensor)",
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
) -> Gradients:
    """dX if `weight` is given, dW if `x_codes` is, and the bias's gradient if `bias_dtype` is."""
    outputs = _backward_outputs(gradient, weight, x_codes, x_dtype, weight_dtype, bias_dtype)
    _core.linear_backward(
        _host, RECIPES[recipe], as_rows(gradient), weight, weight_scale, x_codes, x_scale, *outputs
    )
    return outputs
