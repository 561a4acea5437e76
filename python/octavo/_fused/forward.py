"""The fused forward pass as an operator."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._fused.signature import (
    BIASES,
    DTYPE,
    FROZEN_SCALES,
    NORM_WEIGHT,
    SAVES_INPUT,
    SETTINGS,
    SETTINGS_SCHEMA,
    WEIGHTS,
    X,
    for_each_layer,
)
from octavo._gathered import PACKED, unpack
from octavo._layout import as_aligned_rows, as_rows
from octavo._operator import operator
from octavo._recipe import RECIPES, empty_saved_input, empty_scale
from octavo._weight import frozen_casts

# The results. Those of the input come last: x_codes, x_scale and inverse_rms.
YS, COUNTS, WEIGHT_SCALES, PRODUCT_SCALE, OF_INPUT = slice(0, 3), 3, slice(4, 7), 7, slice(8, 11)


def _outputs(*arguments: Any) -> tuple[Any, ...]:
    x, weights = arguments[X], arguments[WEIGHTS]
    recipe, activation, *_ = arguments[SETTINGS]
    is_frozen = arguments[FROZEN_SCALES.start] is not None
    *leading, in_features = x.shape
    tokens = math.prod(leading)
    ys: list[Tensor | None] = [None] * len(weights)
    weight_scales = ys.copy()
    for layer, weight in enumerate(weights):
        if weight is not None:
            rows, columns = weight.shape
            ys[layer] = x.new_empty(size=(*leading, rows), dtype=arguments[DTYPE])
            weight_scales[layer] = None if is_frozen else empty_scale(x, rows, columns, recipe)
    counts = product_scale = x_codes = x_scale = inverse_rms = None
    if activation == "relu2":
        counts = x.new_empty(size=(tokens, 2), dtype=torch.float32)
    # Under "blockwise", dW takes other scales than the forward product.
    if activation is not None and recipe != "blockwise" and not is_frozen:
        product_scale = empty_scale(x, tokens, weights[0].shape[0], recipe)
    if arguments[SAVES_INPUT]:
        x_codes, x_scale = empty_saved_input(x, tokens, in_features, recipe)
    if arguments[NORM_WEIGHT] is not None:
        inverse_rms = x.new_empty(size=(tokens,), dtype=torch.float32)
    return *ys, counts, *weight_scales, product_scale, x_codes, x_scale, inverse_rms


def scales_of(arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The weights' scales, whether they came or were found."""
    return (
        outputs[WEIGHT_SCALES]
        if arguments[FROZEN_SCALES.start] is None
        else arguments[FROZEN_SCALES]
    )


def run_forward(*arguments: Any) -> tuple[Any, ...]:
    outputs = _outputs(*arguments)
    x, norm_weight = arguments[X], arguments[NORM_WEIGHT]
    recipe, activation, epsilon, weight_offset, amax_limit = arguments[SETTINGS]
    x_codes, x_scale, inverse_rms = outputs[OF_INPUT]
    if norm_weight is None:
        x, norm = as_rows(x), None
    else:
        x = as_aligned_rows(x)
        norm = as_aligned_rows(norm_weight), epsilon, weight_offset, inverse_rms
    source = x, x_codes, x_scale, norm, frozen_casts(arguments[FROZEN_SCALES.start], amax_limit)
    weights, scales = list(arguments[WEIGHTS]), scales_of(arguments, outputs)
    for layer, weight in enumerate(weights):
        if weight is not None and weight.dtype is PACKED:
            read = outputs[0] if activation is not None and layer == 2 else x
            weights[layer] = unpack(weight, read.shape[-1], scales[layer], recipe)
    layers = tuple(zip(weights, arguments[BIASES], outputs[YS], scales, strict=True))
    if activation is None:
        layers = tuple(layer for layer in layers if layer[0] is not None)
        _core.project_forward(_host, RECIPES[recipe], source, layers)
    else:
        product = _core.Activation[activation], outputs[PRODUCT_SCALE]
        _core.gated_mlp_forward(
            _host, RECIPES[recipe], source, layers, product, None, outputs[COUNTS]
        )
    return outputs


forward = operator(
    f"fused_forward(Tensor x, Tensor? norm_weight, {for_each_layer('Tensor? weight')}, "
    f"{for_each_layer('Tensor? bias')}, {SETTINGS_SCHEMA}, ScalarType dtype, bool saves_input, "
    f"{for_each_layer('Tensor? frozen_scale')}) -> "
    f"({for_each_layer('Tensor y')}, Tensor counts, {for_each_layer('Tensor weight_scale')}, "
    "Tensor product_scale, Tensor x_codes, Tensor x_scale, Tensor inverse_rms)",
    _outputs,
    differentiable=True,
)(run_forward)
