"""The block down(activation(gate(x)) * up(x)).

Only the form "gated" has a layer in the place of `up`. The others have their first in `gate`'s.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.autograd import can_pass
from octavo._bridge.checks import check_choice
from octavo._bridge.fields import Flat
from octavo._bridge.gathered import unpack
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import as_rows
from octavo._layers.fused import layer_input
from octavo._layers.fused.adapter import Adapted, Adapters, separate
from octavo._layers.fused.gate import (
    CORE_ACTIVATIONS,
    FORMS,
    JOINED,
    activate,
    can_fuse_gate,
    check_activation,
    core_gate,
    hidden_width,
)
from octavo._layers.fused.layer_input import (
    INPUT_VALUES,
    NORM_READS,
    OPERATION,
    LayerBlock,
    as_weight,
)
from octavo._layers.fused.operands import (
    NO_NORM,
    NO_RESIDUAL,
    Norm,
    Residual,
    check_residual,
    core_residual,
    sum_dtype,
)
from octavo._layers.fused.projections import project
from octavo._layers.recipe import RECIPES, BlockShape
from octavo._layers.weight import Weight, check_layer, check_weight


class _Inputs(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    residual: Tensor | None
    gate: Tensor
    up: Tensor | None
    down: Tensor
    gate_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None
    # The adapters' factors.
    gate_first: Tensor | None
    up_first: Tensor | None
    down_first: Tensor | None
    gate_second: Tensor | None
    up_second: Tensor | None
    down_second: Tensor | None
    seeds: tuple[Tensor | None, Tensor | None, Tensor | None]
    # Of frozen weights: all or none.
    gate_scale: Tensor | None
    up_scale: Tensor | None
    down_scale: Tensor | None
    adapter_options: tuple[float, ...]
    epsilon: float | None
    """None if there is no norm."""
    weight_offset: float
    is_centered: bool
    multiplier: float
    adds_input: bool
    """Whether x is the residual. The norm's kernel then adds that gradient too."""
    amax_limit: float | None
    recipe: str
    dtype: torch.dtype
    saves_input: bool
    recasts_input: bool
    activation: str
    form: str
    counts_pruning: bool
    passes_input: bool


class _Outputs(NamedTuple):
    y: Tensor
    counts: Tensor | None
    """Each token's non-zeros, and how many of them 2:4 pruning would drop."""
    gate_output: Tensor
    up_output: Tensor | None
    codes: Tensor | None
    scales: Tensor | None


# The product isn't saved: the backward pass computes it again.
_PRODUCT = ("gate_output", "up_output", "scales")
_FACTORS = ("gate_first", "up_first", "down_first", "gate_second", "up_second", "down_second")
# The layout of the saved scales depends on whether there are frozen ones.
_ADAPTERS = (*_FACTORS, "seeds", "scales", "down_scale")
_THROUGH_DOWN = (*_PRODUCT, *_ADAPTERS, "down")
_THROUGH_ALL = (*_THROUGH_DOWN, "gate", "up", "gate_scale", "up_scale", *NORM_READS)


_FIRST_WEIGHTS = {
    "gated": "gate's and up's must be [hidden_features, in_features]",
    "plain": "up's must be [hidden_features, in_features]",
    **dict.fromkeys(JOINED, "the joined one must be [2 * hidden_features, in_features]"),
}


def _check_layers(given: _Inputs) -> None:
    layers = [(as_weight(given.gate, given.gate_scale), given.gate_bias)]
    if given.up is not None:
        layers.append((as_weight(given.up, given.up_scale), given.up_bias))
    for weight, bias in layers:
        check_layer(OPERATION, given.x.shape, weight, bias)
    down = as_weight(given.down, given.down_scale)
    check_weight(OPERATION, "weight", down)
    hidden = hidden_width(given.form, given.gate.shape[0])
    width = 2 * hidden if given.form in JOINED else hidden
    if layers[-1][0].shape[0] != width or down.shape[1:] != (hidden,):
        shapes = [*(list(weight.shape) for weight, _ in layers), list(down.shape)]
        raise ValueError(
            f"octavo.{OPERATION}: the weights are {shapes}, but {_FIRST_WEIGHTS[given.form]}, and "
            "down's [out_features, hidden_features]"
        )
    check_layer(OPERATION, (hidden,), down, given.down_bias)


def _addend(given: _Inputs) -> Tensor | None:
    return given.x if given.adds_input else given.residual


def _adapters(given: _Inputs) -> Adapters:
    firsts = given.gate_first, given.up_first, given.down_first
    seconds = given.gate_second, given.up_second, given.down_second
    return Adapters(firsts, seconds, given.seeds, given.adapter_options)


def _weights(given: _Inputs, sizes: BlockShape) -> tuple[Any, ...]:
    hidden = hidden_width(given.form, sizes.widths[0])
    return (
        unpack(given.gate, given.gate_scale, sizes.features, given.recipe),
        unpack(given.up, given.up_scale, sizes.features, given.recipe),
        unpack(given.down, given.down_scale, hidden, given.recipe),
    )


class _Mlp(LayerBlock[_Inputs, _Outputs]):
    inputs, outputs, reports = _Inputs, _Outputs, ("counts",)
    weights = "gate", "up", "down", *_FACTORS
    reads: ClassVar = {
        "x": _THROUGH_ALL,
        "norm_weight": _THROUGH_ALL,
        "norm_bias": _THROUGH_ALL,
        "residual": (),
        "gate": (*_THROUGH_DOWN, "codes"),
        "up": (*_THROUGH_DOWN, "codes"),
        "down": _PRODUCT,
        "gate_bias": _THROUGH_DOWN,
        "up_bias": _THROUGH_DOWN,
        "down_bias": (),
        "gate_first": (*_THROUGH_DOWN, INPUT_VALUES),
        "up_first": (*_THROUGH_DOWN, INPUT_VALUES),
        "down_first": (*_PRODUCT, *_ADAPTERS),
        "gate_second": _THROUGH_DOWN,
        "up_second": _THROUGH_DOWN,
        "down_second": _ADAPTERS,
    }

    def check(self, given: _Inputs) -> None:
        layer_input.check_input(given)
        check_activation(OPERATION, given.activation)
        check_choice(OPERATION, "form", given.form, FORMS)
        _check_layers(given)
        check_residual(OPERATION, _addend(given), (*given.x.shape[:-1], given.down.shape[0]))

    def sizes(self, given: _Inputs) -> BlockShape:
        shape, first = given.x.shape, given.gate.shape[0]
        return BlockShape(
            RECIPES[given.recipe],
            math.prod(shape[:-1]),
            shape[-1],
            groups=None,
            widths=(first, 0 if given.up is None else first, given.down.shape[0]),
            is_mlp=True,
            has_norm=given.epsilon is not None,
            is_frozen=given.down_scale is not None,
            saves_input=given.saves_input,
            recasts_input=given.recasts_input,
            is_centered=given.is_centered,
            is_joined=given.form in JOINED,
            ranks=_adapters(given).ranks(),
        )

    def allocate(self, given: _Inputs, sizes: BlockShape) -> _Outputs:
        x, dtype, hidden = given.x, given.dtype, (sizes.rows, sizes.widths[0])
        return _Outputs(
            x.new_empty(
                size=(*x.shape[:-1], sizes.widths[2]), dtype=sum_dtype(_addend(given), dtype)
            ),
            x.new_empty((sizes.rows, 2), dtype=torch.float32) if given.counts_pruning else None,
            x.new_empty(size=hidden, dtype=dtype),
            None if given.up is None else x.new_empty(size=hidden, dtype=dtype),
            *sizes.empty_saved(x),
        )

    def forward(self, given: _Inputs, sizes: BlockShape, out: _Outputs) -> CoreCall:
        gate, up, down = _weights(given, sizes)
        adapter = _adapters(given).for_core
        layers: Flat = (
            (*gate, given.gate_bias, out.gate_output, *adapter(0)),
            (*up, given.up_bias, out.up_output, *adapter(1)),
            (*down, given.down_bias, out.y, *adapter(2)),
        )
        return partial(
            _core.gated_mlp_forward,
            host,
            sizes.with_saved(out),
            layer_input.forward_input(given),
            layers,
            CORE_ACTIVATIONS[given.activation],
            None,
            out.counts,
            FORMS[given.form],
            core_residual(_addend(given), given.multiplier),
        )

    def backward(
        self, given: _Inputs, sizes: BlockShape, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        gate, up, down = _weights(given, sizes)
        gradient, skip = incoming
        adapter = partial(_adapters(given).for_core, gradients=_adapters(gradients))
        layers: Flat = (
            (*gate, gradients.gate, gradients.gate_bias, *adapter(0)),
            (*up, gradients.up, gradients.up_bias, *adapter(1)),
            (*down, gradients.down, gradients.down_bias, *adapter(2)),
        )
        return partial(
            _core.gated_mlp_backward,
            host,
            sizes.with_saved(out),
            layer_input.backward_input(given, gradients, gradient if given.adds_input else skip),
            layers,
            core_gate(given.activation, given.form, out.gate_output, out.up_output),
            as_rows(gradient),
            None,
            None,
            given.multiplier,
        )


_MLP = _Mlp("mlp", OPERATION)


def _inputs(
    x: Tensor,
    weights: Sequence[Any],
    biases: Sequence[Tensor | None],
    norm: Norm | None,
    residual: Residual | None,
    recipe: str,
    dtype: torch.dtype,
    gate_options: tuple[str, str, bool],
    passes_input: bool,
) -> _Inputs:
    if len(weights) == 2:
        weights, biases = (weights[0], None, weights[1]), (biases[0], None, biases[1])
    norm_weight, epsilon, weight_offset, norm_bias, is_centered = norm or NO_NORM
    addend, multiplier = residual or NO_RESIDUAL
    # The norm's kernel has room for one gradient that goes around it.
    adds_input = addend is x and norm is not None and not passes_input
    weights, (firsts, seconds, seeds, adapter_options) = separate(weights, 3)
    codes, scales, amax_limit = layer_input.flat_weights(weights)
    flat: Flat = (
        *(x, norm_weight, norm_bias, None if adds_input else addend, *codes, *biases),
        *(*firsts, *seconds, seeds, *scales, adapter_options),
        *(epsilon, weight_offset, is_centered, multiplier, adds_input, amax_limit, recipe, dtype),
        *layer_input.plan_saving(x, norm, weights[:2], is_kept=False),
        *gate_options,
        passes_input,
    )
    return _Inputs(*flat)


def mlp(
    x: Tensor,
    weights: Sequence[Weight | Adapted],
    biases: Sequence[Tensor | None],
    *,
    norm: Norm | None = None,
    activation: str,
    recipe: str,
    dtype: torch.dtype | None = None,
    form: str = "gated",
    residual: Residual | None = None,
    passes_input: bool = False,
) -> tuple[Tensor, ...]:
    """The output of an MLP, then with `passes_input` x again. `project` has the other arguments.

    By `form`, the parameters are those of gate, up and down ("gated"), of up and down ("plain"), or
    of one layer that holds gate and up as its halves and of down ("gate_up" and "up_gate").
    """
    dtype, passes = layer_input.product_dtype(x, dtype), passes_input and can_pass(x)
    layer_input.check_counts(len(weights), len(biases), (3,) if form == "gated" else (2,))
    options = recipe, dtype, (activation, form, False), passes
    given = _inputs(x, weights, biases, norm, residual, *options)
    down = given.down
    if isinstance(down, Tensor) and down.ndim == 2 and can_fuse_gate(down.shape[1]):
        out: tuple[Tensor, ...] = _MLP(given)
        return (out[0], out[-1] if passes else x) if passes_input else out[:1]

    _MLP.check(given)
    shared: dict[str, Any] = {"recipe": recipe, "dtype": dtype}
    out = project(x, weights[:-1], biases[:-1], norm=norm, passes_input=passes_input, **shared)
    product = activate(out[0], out[1] if form == "gated" else None, activation, form=form)
    (y,) = project(product, weights[-1:], biases[-1:], residual=residual, **shared)
    return (y, out[-1]) if passes_input else (y,)


def squared_relu_mlp(
    x: Tensor, weights: Sequence[Weight], biases: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """The dense `relu2_mlp`, whose arguments it has checked, if `can_fuse_gate` holds."""
    options = "rowwise", layer_input.product_dtype(x, None), ("relu2", "plain", True), False
    y, counts = _MLP(_inputs(x, weights, biases, None, None, *options))
    return y, counts
