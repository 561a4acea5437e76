"""The two passes of a fused block of experts, as operators. Each is one call of the core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core, _host
from octavo._gathered import PACKED, unpack
from octavo._layout import as_aligned_rows, empty_matrices
from octavo._operator import operator
from octavo._recipe import RECIPES, empty_saved_input, empty_scale
from octavo._weight import frozen_casts


class Forward(NamedTuple):
    """The forward operator's arguments."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    weights: Tensor
    indices: Tensor
    activation: str
    recipe: str
    dtype: torch.dtype
    saves_input: bool
    # Of frozen weights.
    gate_up_scale: Tensor | None
    down_scale: Tensor | None
    amax_limit: float | None


class Outputs(NamedTuple):
    """All but `y` and the weights' scales have a row for each choice."""

    y: Tensor
    gate: Tensor
    up: Tensor
    gate_scale: Tensor | None
    up_scale: Tensor | None
    down_scale: Tensor | None
    product_scale: Tensor | None
    x_codes: Tensor | None
    x_scale: Tensor | None


class Backward(NamedTuple):
    """A gradient is computed if its dtype is given. What the wanted ones don't need may be None."""

    gradient: Tensor
    weights: Tensor
    indices: Tensor
    gate: Tensor
    up: Tensor
    gate_up: Tensor | None
    gate_scale: Tensor | None
    up_scale: Tensor | None
    down: Tensor | None
    down_scale: Tensor | None
    product_scale: Tensor | None
    x_codes: Tensor | None
    x_scale: Tensor | None
    x_dtype: torch.dtype | None
    gate_up_dtype: torch.dtype | None
    down_dtype: torch.dtype | None
    weights_dtype: torch.dtype | None
    expert_count: int
    gate_up_is_column_major: bool
    down_is_column_major: bool
    activation: str
    recipe: str


def _choices(given: Forward | Backward, expert_count: int) -> tuple[Tensor, Tensor, int, int]:
    return given.indices.flatten(), given.weights.flatten(), given.indices.shape[1], expert_count


def _halves(gate_up: Tensor | None) -> tuple[Any, ...]:
    return (None, None) if gate_up is None else gate_up.chunk(2, 1)


def scales_of(given: Forward, out: Outputs) -> tuple[Any, ...]:
    """Those of gate, up and down, whether they came or were found."""
    if given.down_scale is None:
        return out.gate_scale, out.up_scale, out.down_scale
    return *_halves(given.gate_up_scale), given.down_scale


def _allocate_forward(given: Forward) -> Outputs:
    x, recipe, rows = given.x, given.recipe, given.indices.numel()
    # Packed rows are longer than the weight's own.
    (experts, features, _), hidden = given.down.shape, given.gate_up.shape[1] // 2
    gate_scale = up_scale = down_scale = product_scale = x_codes = x_scale = None
    if given.down_scale is None:
        gate_scale, up_scale = (empty_scale(x, hidden, features, recipe, experts) for _ in range(2))
        down_scale = empty_scale(x, features, hidden, recipe, experts)
        # Under "blockwise", dW takes other scales than the forward product.
        if recipe != "blockwise":
            product_scale = empty_scale(x, rows, hidden, recipe)
    if given.saves_input:
        x_codes, x_scale = empty_saved_input(x, rows, features, recipe, experts)
    return Outputs(
        x.new_empty(size=x.shape, dtype=given.dtype),
        x.new_empty(size=(rows, hidden), dtype=given.dtype),
        x.new_empty(size=(rows, hidden), dtype=given.dtype),
        gate_scale,
        up_scale,
        down_scale,
        product_scale,
        x_codes,
        x_scale,
    )


def run_forward(*arguments: Any) -> tuple[Any, ...]:
    given = Forward(*arguments)
    out = _allocate_forward(given)
    gate_weight, up_weight = _halves(given.gate_up)
    gate_scale, up_scale, down_scale = scales_of(given, out)
    down_weight = given.down
    if gate_weight.dtype is PACKED:
        gate_weight = unpack(gate_weight, given.x.shape[1], gate_scale, given.recipe)
        up_weight = unpack(up_weight, given.x.shape[1], up_scale, given.recipe)
    if down_weight.dtype is PACKED:
        down_weight = unpack(down_weight, out.gate.shape[1], down_scale, given.recipe)
    frozen = frozen_casts(given.down_scale, given.amax_limit)
    _core.gated_mlp_forward(
        _host,
        RECIPES[given.recipe],
        (as_aligned_rows(given.x), out.x_codes, out.x_scale, None, frozen),
        (
            (gate_weight, None, out.gate, gate_scale),
            (up_weight, None, out.up, up_scale),
            (down_weight, None, out.y, down_scale),
        ),
        (_core.Activation[given.activation], out.product_scale),
        _choices(given, given.down.shape[0]),
    )
    return tuple(out)


forward = operator(
    "experts_forward(Tensor x, Tensor gate_up, Tensor down, Tensor weights, Tensor indices, "
    "str activation, str recipe, ScalarType dtype, bool saves_input, Tensor? gate_up_scale, "
    "Tensor? down_scale, float? amax_limit) -> "
    f"({', '.join(f'Tensor {name}' for name in Outputs._fields)})",
    lambda *arguments: tuple(_allocate_forward(Forward(*arguments))),
    differentiable=True,
)(run_forward)


def _allocate_backward(given: Backward) -> tuple[Tensor | None, ...]:
    gradient, experts = given.gradient, given.expert_count
    features, hidden = gradient.shape[1], given.gate.shape[1]
    kinds = (
        (gradient.shape, given.x_dtype, False),
        ((experts, 2 * hidden, features), given.gate_up_dtype, given.gate_up_is_column_major),
        ((experts, features, hidden), given.down_dtype, given.down_is_column_major),
        (given.weights.shape, given.weights_dtype, False),
    )
    return tuple(
        None if dtype is None else empty_matrices(gradient, shape, dtype, column_major)
        for shape, dtype, column_major in kinds
    )


@operator(
    "experts_backward(Tensor gradient, Tensor weights, Tensor indices, Tensor gate, Tensor up, "
    "Tensor? gate_up, Tensor? gate_scale, Tensor? up_scale, Tensor? down, Tensor? down_scale, "
    "Tensor? product_scale, Tensor? x_codes, Tensor? x_scale, ScalarType? x_dtype, "
    "ScalarType? gate_up_dtype, ScalarType? down_dtype, ScalarType? weights_dtype, "
    "SymInt expert_count, bool gate_up_is_column_major, bool down_is_column_major, "
    "str activation, str recipe) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *arguments: _allocate_backward(Backward(*arguments)),
)
def backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    """The gradients of x, gate_up, down and weights."""
    given = Backward(*arguments)
    outputs = _allocate_backward(given)
    x_gradient, gate_up_gradient, down_gradient, weights_gradient = outputs
    gate_weight, up_weight = _halves(given.gate_up)
    gate_gradient, up_gradient = _halves(gate_up_gradient)
    gate, up = as_aligned_rows(given.gate), as_aligned_rows(given.up)
    _core.gated_mlp_backward(
        _host,
        RECIPES[given.recipe],
        (x_gradient, given.x_codes, given.x_scale, None),
        (
            (gate_weight, given.gate_scale, gate_gradient, None),
            (up_weight, given.up_scale, up_gradient, None),
            (given.down, given.down_scale, down_gradient, None),
        ),
        (_core.Activation[given.activation], given.product_scale, gate, up),
        as_aligned_rows(given.gradient),
        _choices(given, given.expert_count),
        None if weights_gradient is None else weights_gradient.flatten(),
    )
    return outputs
