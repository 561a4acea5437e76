"""The fused backward pass as an operator. It computes each gradient whose dtype is given."""

from typing import Any, NamedTuple

from torch import Tensor

from octavo import _core, _host
from octavo._fused.signature import (
    BIASES,
    INPUT_COUNT,
    NORM_WEIGHT,
    SETTINGS_SCHEMA,
    WEIGHTS,
    Settings,
    X,
    for_each_layer,
)
from octavo._layout import as_aligned_rows, as_rows
from octavo._operator import operator
from octavo._recipe import RECIPES


class _Arguments(NamedTuple):
    """What the wanted gradients don't need may be None."""

    gradients: tuple[Any, ...]
    weights: tuple[Any, ...]
    weight_scales: tuple[Any, ...]
    codes: tuple[Any, ...]  # x_codes, x_scale
    norm: tuple[Any, ...]  # x, norm_weight, inverse_rms
    product: tuple[Any, ...]  # gate, up, product_scale
    dtypes: tuple[Any, ...]
    settings: Settings

    @classmethod
    def of(cls, flat: tuple[Any, ...]) -> "_Arguments":
        tensors = flat[0:3], flat[3:6], flat[6:9], flat[9:11], flat[11:14], flat[14:17]
        return cls(*tensors, flat[17:25], Settings(*flat[25:]))


_SCHEMA = (
    f"fused_backward({for_each_layer('Tensor? gradient')}, {for_each_layer('Tensor? weight')}, "
    f"{for_each_layer('Tensor? weight_scale')}, Tensor? x_codes, Tensor? x_scale, Tensor? x, "
    "Tensor? norm_weight, Tensor? inverse_rms, Tensor? gate, Tensor? up, Tensor? product_scale, "
    f"ScalarType? x_dtype, ScalarType? norm_dtype, {for_each_layer('ScalarType? weight_dtype')}, "
    f"{for_each_layer('ScalarType? bias_dtype')}, {SETTINGS_SCHEMA}) -> "
    f"({', '.join(['Tensor'] * INPUT_COUNT)})"
)


def _allocate(given: _Arguments) -> tuple[Any, ...]:
    gradient = next(gradient for gradient in given.gradients if gradient is not None)
    new, dtypes, x_codes = gradient.new_empty, given.dtypes, given.codes[0]
    # For each layer, a tensor as wide as its input and one as wide as its output.
    if given.settings.activation is None:
        ends = [(x_codes, gradient) for gradient in given.gradients]
    else:
        gate = given.product[0]
        ends = [(x_codes, gate), (x_codes, gate), (gate, gradient)]

    outputs: list[Tensor | None] = [None] * INPUT_COUNT
    if dtypes[X] is not None:
        weight = next(weight for weight in given.weights if weight is not None)
        outputs[X] = new(size=(*gradient.shape[:-1], weight.shape[1]), dtype=dtypes[X])
    if dtypes[NORM_WEIGHT] is not None:
        outputs[NORM_WEIGHT] = new(size=given.norm[1].shape, dtype=dtypes[NORM_WEIGHT])
    outputs[WEIGHTS] = [
        None if dtype is None else new(size=(y.shape[-1], x.shape[-1]), dtype=dtype)
        for dtype, (x, y) in zip(dtypes[WEIGHTS], ends, strict=True)
    ]
    outputs[BIASES] = [
        None if dtype is None else new(size=(y.shape[-1],), dtype=dtype)
        for dtype, (_, y) in zip(dtypes[BIASES], ends, strict=True)
    ]
    return tuple(outputs)


@operator(_SCHEMA, lambda *arguments: _allocate(_Arguments.of(arguments)))
def backward(*arguments: Any) -> tuple[Any, ...]:
    given = _Arguments.of(arguments)
    outputs = _allocate(given)
    recipe, activation, epsilon, weight_offset, _ = given.settings
    x, norm_weight, inverse_rms = given.norm
    normalized = None
    if x is not None and (outputs[X] is not None or outputs[NORM_WEIGHT] is not None):
        norm = as_aligned_rows(norm_weight), epsilon, weight_offset, inverse_rms.contiguous()
        normalized = norm, as_aligned_rows(x), outputs[NORM_WEIGHT]
    x_codes, x_scale = given.codes
    source = outputs[X], x_codes, x_scale, normalized
    parts = given.weights, given.weight_scales, outputs[WEIGHTS], outputs[BIASES]
    layers = tuple(zip(*parts, strict=True))

    if activation is None:
        pairs = zip(layers, given.gradients, strict=True)
        reached = [(layer, as_rows(gradient)) for layer, gradient in pairs if gradient is not None]
        layers, gradients = zip(*reached, strict=True)
        _core.project_backward(_host, RECIPES[recipe], source, layers, gradients)
    else:
        *ys, product_scale = given.product
        gate, up = (None if y is None else as_aligned_rows(y) for y in ys)
        product = _core.Activation[activation], product_scale, gate, up
        gradient = as_rows(given.gradients[2])
        _core.gated_mlp_backward(_host, RECIPES[recipe], source, layers, product, gradient)
    return outputs
