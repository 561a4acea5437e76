"""A block of gated experts, with autograd."""

import math
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.autograd import may_need_gradient, output_dtype
from octavo._bridge.block import Block
from octavo._bridge.fields import Flat
from octavo._bridge.gathered import unpack
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import as_aligned_rows
from octavo._layers.fused import ACTIVATIONS, can_fuse_gate, can_fuse_rows, check_activation
from octavo._layers.fused.gate import CORE_ACTIVATIONS, core_gate
from octavo._layers.moe.checks import check_choices, check_expert_count, check_recipe
from octavo._layers.moe.grouped import apply_grouped
from octavo._layers.moe.routing import routed
from octavo._layers.recipe import RECIPES, BlockShape
from octavo._layers.weight import FrozenWeight, Weight, check_weight

_OPERATION = "experts"


class _Inputs(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    top_k_weights: Tensor
    top_k_index: Tensor
    # Of frozen weights.
    gate_up_scale: Tensor | None
    down_scale: Tensor | None
    amax_limit: float | None
    activation: str
    recipe: str
    dtype: torch.dtype
    saves_input: bool


class _Outputs(NamedTuple):
    y: Tensor
    # These have a row for each of a token's choices.
    gate_output: Tensor
    up_output: Tensor
    codes: Tensor | None
    scales: Tensor | None


_PRODUCT = ("top_k_weights", "top_k_index", "gate_output", "up_output", "scales")
_THROUGH_DOWN = (*_PRODUCT, "down", "down_scale")


def _halves(gate_up: Tensor | None) -> tuple[Any, ...]:
    return (None, None) if gate_up is None else gate_up.chunk(2, 1)


def _weights(given: _Inputs, sizes: BlockShape) -> tuple[Any, ...]:
    gate_up, scale = unpack(given.gate_up, given.gate_up_scale, sizes.features, given.recipe)
    down = unpack(given.down, given.down_scale, sizes.widths[0], given.recipe)
    return *zip(_halves(gate_up), _halves(scale), strict=True), down


def _choices(given: _Inputs) -> tuple[Tensor, Tensor, int]:
    return given.top_k_index.flatten(), given.top_k_weights.flatten(), given.top_k_index.shape[1]


class _Experts(Block[_Inputs, _Outputs]):
    inputs, outputs, weights = _Inputs, _Outputs, ("gate_up", "down")
    reads: ClassVar = {
        "x": (*_THROUGH_DOWN, "gate_up", "gate_up_scale"),
        "gate_up": (*_THROUGH_DOWN, "codes"),
        "down": _PRODUCT,
        "top_k_weights": _THROUGH_DOWN,
    }

    def sizes(self, given: _Inputs) -> BlockShape:
        # Packed rows are longer than the weight's own.
        (experts, features, _), hidden = given.down.shape, given.gate_up.shape[1] // 2
        return BlockShape(
            RECIPES[given.recipe],
            math.prod(given.top_k_weights.shape),
            features,
            groups=experts,
            widths=(hidden, hidden, features),
            is_mlp=True,
            has_norm=False,
            is_frozen=given.down_scale is not None,
            saves_input=given.saves_input,
        )

    def allocate(self, given: _Inputs, sizes: BlockShape) -> _Outputs:
        x, hidden = given.x, (sizes.rows, sizes.widths[0])
        y, gate, up = (
            x.new_empty(size=each, dtype=given.dtype) for each in (x.shape, hidden, hidden)
        )
        return _Outputs(y, gate, up, *sizes.empty_saved(x))

    def forward(self, given: _Inputs, sizes: BlockShape, out: _Outputs) -> CoreCall:
        gate, up, down = _weights(given, sizes)
        layers: Flat = (
            (*gate, None, out.gate_output),
            (*up, None, out.up_output),
            (*down, None, out.y),
        )
        return partial(
            _core.gated_mlp_forward,
            host,
            sizes.with_saved(out),
            (as_aligned_rows(given.x), None, given.amax_limit, None),
            layers,
            CORE_ACTIVATIONS[given.activation],
            _choices(given),
        )

    def backward(
        self, given: _Inputs, sizes: BlockShape, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        gate, up, down = _weights(given, sizes)
        of_gate, of_up = _halves(gradients.gate_up)
        of_choices = gradients.top_k_weights
        layers: Flat = ((*gate, of_gate, None), (*up, of_up, None), (*down, gradients.down, None))
        return partial(
            _core.gated_mlp_backward,
            host,
            sizes.with_saved(out),
            (gradients.x, None),
            layers,
            core_gate(given.activation, "gated", out.gate_output, out.up_output),
            as_aligned_rows(incoming[0]),
            _choices(given),
            None if of_choices is None else of_choices.flatten(),
        )


_EXPERTS = _Experts(_OPERATION)


def can_fuse_experts(features: int, hidden_features: int) -> bool:
    """If not, `gated_experts` is `routed` around two calls of `grouped_linear`."""
    return can_fuse_rows(features) and can_fuse_gate(hidden_features)


def _check_weights(features: int, gate_up: Weight, down: Weight) -> None:
    check_weight(_OPERATION, "gate_up", gate_up)
    check_weight(_OPERATION, "down", down)
    shape = down.shape
    if len(shape) != 3 or gate_up.shape != (shape[0], 2 * shape[2], shape[1]):
        raise ValueError(
            f"octavo.{_OPERATION}: gate_up is {list(gate_up.shape)} and down is {list(shape)}, but "
            "they must be [experts, 2 * hidden_features, features] and "
            "[experts, features, hidden_features]"
        )
    if features != shape[1]:
        raise ValueError(
            f"octavo.{_OPERATION}: x has {features} features, but the experts take {shape[1]}"
        )
    check_expert_count(_OPERATION, shape[0])


def _share_casts(gate_up: FrozenWeight, down: FrozenWeight) -> bool:
    is_static = gate_up.input_scale is not None or down.input_scale is not None
    return gate_up.recipe == down.recipe and gate_up.has_scales_for(2) and not is_static


def gated_experts(
    x: Tensor,
    gate_up: Any,
    down: Any,
    indices: Tensor,
    weights: Tensor,
    *,
    activation: str,
    recipe: str = "rowwise",
) -> Tensor:
    """For each token, the weighted sum of down(activation(gate(x)) * up(x)) over its experts.

    Args:
        x: [tokens, features]. The result has its shape, and its dtype or autocast's.
        gate_up: [experts, 2 * hidden_features, features], gate first. It may be a transposed view.
        down: [experts, features, hidden_features], likewise. Both are tensors, or both frozen.
        indices: [tokens, experts_per_token]. An expert that doesn't exist adds nothing.
        weights: of the same shape.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "relu2".
        recipe: "rowwise", "blockwise" or "backward". Frozen weights have their own.
    """
    check_recipe(_OPERATION, recipe)
    check_activation(_OPERATION, activation)
    check_choices(_OPERATION, x, indices, weights)
    _check_weights(x.shape[1], gate_up, down)
    expert_count, features, hidden_features = down.shape
    is_frozen = isinstance(gate_up, FrozenWeight)
    if can_fuse_experts(features, hidden_features) and (
        not is_frozen or _share_casts(gate_up, down)
    ):
        frozen: Flat = None, None, None
        if is_frozen:
            frozen = gate_up.scale, down.scale, gate_up.amax_limit
            recipe, gate_up, down = gate_up.recipe, gate_up.codes, down.codes
        options: Flat = (
            activation,
            recipe,
            output_dtype(x),
            not is_frozen and may_need_gradient(gate_up),
        )
        y: Tensor = _EXPERTS(_Inputs(x, gate_up, down, weights, indices, *frozen, *options))
        return y

    def experts(rows: Tensor, offsets: Tensor) -> Tensor:
        both = apply_grouped(rows, gate_up, offsets, None, recipe)
        gate, up = both.split([hidden_features, hidden_features], 1)
        return apply_grouped(ACTIVATIONS[activation](gate) * up, down, offsets, None, recipe)

    return routed(x, indices, weights, expert_count, experts)
