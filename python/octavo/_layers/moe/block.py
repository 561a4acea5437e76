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
from octavo._layers.fused.gate import CORE_ACTIVATIONS, FORMS, core_gate, hidden_width
from octavo._layers.moe.checks import check_choices, check_expert_count, check_recipe
from octavo._layers.moe.grouped import apply_grouped
from octavo._layers.moe.routing import routed
from octavo._layers.recipe import RECIPES, BlockShape
from octavo._layers.weight import BLOCK, FrozenWeight, Weight, check_weight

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
    is_joined: bool


class _Outputs(NamedTuple):
    y: Tensor
    # It has a row for each of a token's choices.
    gate_up_output: Tensor
    codes: Tensor | None
    scales: Tensor | None


_PRODUCT = ("top_k_weights", "top_k_index", "gate_up_output", "scales")
_THROUGH_DOWN = (*_PRODUCT, "down", "down_scale")


def _form(sizes: BlockShape) -> str:
    return "gate_up" if sizes.is_joined else "gated"


def _by_layer(gate_up: Tensor | None, sizes: BlockShape) -> tuple[Any, ...]:
    """What the first and the second layer take of a tensor that has gate's features, then up's."""
    return (gate_up, None) if gate_up is None or sizes.is_joined else gate_up.chunk(2, 1)


def _weights(given: _Inputs, sizes: BlockShape) -> tuple[Any, ...]:
    gate_up, scale = unpack(given.gate_up, given.gate_up_scale, sizes.features, given.recipe)
    hidden = hidden_width(_form(sizes), sizes.widths[0])
    down = unpack(given.down, given.down_scale, hidden, given.recipe)
    return *zip(_by_layer(gate_up, sizes), _by_layer(scale, sizes), strict=True), down


def _choices(given: _Inputs) -> tuple[Tensor, Tensor, int]:
    """A pass that takes a view can't be replayed, so only tensors that need it are flattened."""
    indices, weights = (
        each if each.is_contiguous() else each.flatten()
        for each in (given.top_k_index, given.top_k_weights)
    )
    return indices, weights, given.top_k_index.shape[1]


class _Experts(Block[_Inputs, _Outputs]):
    inputs, outputs, weights = _Inputs, _Outputs, ("gate_up", "down")
    reads: ClassVar = {
        "x": (*_THROUGH_DOWN, "gate_up", "gate_up_scale"),
        "gate_up": (*_THROUGH_DOWN, "x"),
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
            widths=(2 * hidden, 0, features) if given.is_joined else (hidden, hidden, features),
            is_mlp=True,
            has_norm=False,
            is_frozen=given.down_scale is not None,
            saves_input=given.saves_input,
            # The router keeps x anyway, and codes would repeat it for each choice.
            recasts_input=True,
            is_joined=given.is_joined,
        )

    def allocate(self, given: _Inputs, sizes: BlockShape) -> _Outputs:
        x, hidden = given.x, (sizes.rows, given.gate_up.shape[1])
        y, gate_up = (x.new_empty(size=each, dtype=given.dtype) for each in (x.shape, hidden))
        return _Outputs(y, gate_up, *sizes.empty_saved(x))

    def forward(self, given: _Inputs, sizes: BlockShape, out: _Outputs) -> CoreCall:
        gate, up, down = _weights(given, sizes)
        first, second = _by_layer(out.gate_up_output, sizes)
        layers: Flat = ((*gate, None, first), (*up, None, second), (*down, None, out.y))
        return partial(
            _core.gated_mlp_forward,
            host,
            sizes.with_saved(out),
            (as_aligned_rows(given.x), None, given.amax_limit, None),
            layers,
            CORE_ACTIVATIONS[given.activation],
            _choices(given),
            None,
            FORMS[_form(sizes)],
        )

    def backward(
        self, given: _Inputs, sizes: BlockShape, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        gate, up, down = _weights(given, sizes)
        of_gate, of_up = _by_layer(gradients.gate_up, sizes)
        source = None if of_gate is None else (as_aligned_rows(given.x), None, None, None, None)
        layers: Flat = ((*gate, of_gate, None), (*up, of_up, None), (*down, gradients.down, None))
        return partial(
            _core.gated_mlp_backward,
            host,
            sizes.with_saved(out),
            (gradients.x, source),
            layers,
            core_gate(given.activation, _form(sizes), *_by_layer(out.gate_up_output, sizes)),
            as_aligned_rows(incoming[0]),
            _choices(given),
            gradients.top_k_weights,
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


def _can_join(gate_up: Weight) -> bool:
    """Whether gate and up can be one layer, which reads X once and writes dX once."""
    has_two_scales = isinstance(gate_up, FrozenWeight) and gate_up.granularity == "tensor"
    return not has_two_scales and bool(gate_up.shape[1] % (2 * BLOCK[0]) == 0)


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
        is_joined = _can_join(gate_up)
        frozen: Flat = None, None, None
        if is_frozen:
            frozen = gate_up.scale, down.scale, gate_up.amax_limit
            recipe, gate_up, down = gate_up.recipe, gate_up.codes, down.codes
        options: Flat = (
            activation,
            recipe,
            output_dtype(x),
            not is_frozen and may_need_gradient(gate_up),
            is_joined,
        )
        y: Tensor = _EXPERTS(_Inputs(x, gate_up, down, weights, indices, *frozen, *options))
        return y

    def experts(rows: Tensor, offsets: Tensor) -> Tensor:
        both = apply_grouped(rows, gate_up, offsets, None, recipe)
        gate, up = both.split([hidden_features, hidden_features], 1)
        return apply_grouped(ACTIVATIONS[activation](gate) * up, down, offsets, None, recipe)

    return routed(x, indices, weights, expert_count, experts)
