"""A block of gated experts, with autograd."""

from typing import Any

from torch import Tensor

from octavo._engine import (
    kept,
    may_need_gradient,
    output_dtype,
    refuse_second_derivative,
    unused_gradients,
)
from octavo._experts import passes
from octavo._experts.checks import check_choices, check_expert_count, check_recipe
from octavo._experts.grouped import apply_grouped
from octavo._experts.routing import routed
from octavo._formula import Formula
from octavo._fused import ACTIVATIONS, can_fuse_gate, can_fuse_rows, check_activation
from octavo._layout import is_column_major
from octavo._weight import FrozenWeight, Weight, check_weight

_OPERATION = "experts"
# The differentiable inputs come first: x, gate_up, down and weights.
_INPUT_COUNT = 4
_FOR_OPTIONS = (None,) * (len(passes.Forward._fields) - _INPUT_COUNT + 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    given, out = passes.Forward(*inputs), passes.Outputs(*output)
    needs_x, needs_gate_up, needs_down, needs_weights = needs = ctx.needs_input_grad[:_INPUT_COUNT]
    ctx.dtypes = [t.dtype if need else None for t, need in zip(inputs, needs, strict=False)]
    ctx.settings = (
        given.down.shape[0],
        is_column_major(given.gate_up),
        is_column_major(given.down),
        given.activation,
        given.recipe,
    )
    gate_scale, up_scale, down_scale = passes.scales_of(given, out)
    ctx.save_for_backward(
        given.weights,
        given.indices,
        out.gate,
        out.up,
        *kept(needs_x, given.gate_up, gate_scale, up_scale),
        *kept(needs_x or needs_gate_up or needs_weights, given.down, down_scale),
        *kept(needs_down, out.product_scale),
        *kept(needs_gate_up, out.x_codes, out.x_scale),
    )


def _backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * _INPUT_COUNT + _FOR_OPTIONS
    refuse_second_derivative(_OPERATION)
    saved, dtypes = ctx.saved_tensors, list(ctx.dtypes)
    _, indices, gate = saved[:3]
    for position in unused_gradients(ctx, gradient, indices.shape[1] * gate.shape[1]):
        dtypes[position] = None
    return passes.backward(gradient, *saved, *dtypes, *ctx.settings) + _FOR_OPTIONS


_FORMULA = Formula(_OPERATION, passes.forward, passes.run_forward, _save, _backward)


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
        activation: "silu", "gelu" or "gelu_tanh".
        recipe: "rowwise" or "blockwise". Frozen weights have their own.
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
        frozen = None, None, None
        if is_frozen:
            frozen = gate_up.scale, down.scale, gate_up.amax_limit
            recipe, gate_up, down = gate_up.recipe, gate_up.codes, down.codes
        options = activation, recipe, output_dtype(x), not is_frozen and may_need_gradient(gate_up)
        return _FORMULA.apply(_OPERATION, x, gate_up, down, weights, indices, *options, *frozen)

    def experts(rows: Tensor, offsets: Tensor) -> Tensor:
        both = apply_grouped(rows, gate_up, offsets, None, recipe)
        gate, up = both.split([hidden_features, hidden_features], 1)
        return apply_grouped(ACTIVATIONS[activation](gate) * up, down, offsets, None, recipe)

    return routed(x, indices, weights, expert_count, experts)
