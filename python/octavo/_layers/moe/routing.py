"""Brings tokens to their experts and back in plain PyTorch, for blocks that the core doesn't fuse.

Each of a token's choices gets a row, and the rows are sorted by expert. Autograd's derivative of a
gather adds with atomics, in no fixed order. Here it is the gather that goes the other way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.checks import check_one_device
from octavo._layers.moe.checks import check_choices, check_expert_count

_OPERATION = "experts"


def _by_choice(rows: Tensor, row_of_choice: Tensor, is_absent: Tensor) -> Tensor:
    """[tokens, choices, features], with zeros for absent experts whatever their rows hold."""
    chosen = rows.index_select(0, row_of_choice)
    chosen.masked_fill_(is_absent.flatten().unsqueeze(1), 0)
    return chosen.view(*is_absent.shape, rows.shape[1])


class _RowsOfTokens(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, choice_of_row: Tensor, row_of_choice: Tensor, is_absent: Tensor
    ) -> Tensor:
        ctx.save_for_backward(row_of_choice, is_absent)
        return x.index_select(0, choice_of_row // is_absent.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _by_choice(gradient, *ctx.saved_tensors).sum(1), None, None, None


class _ChoicesOfRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, choice_of_row: Tensor, row_of_choice: Tensor, is_absent: Tensor
    ) -> Tensor:
        ctx.save_for_backward(choice_of_row)
        return _by_choice(rows, row_of_choice, is_absent)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.flatten(0, 1).index_select(0, *ctx.saved_tensors), None, None, None


def routed(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    expert_count: int,
    experts: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """For each token, the weighted sum of what its experts give. It never waits for the device.

    Args:
        x: [tokens, features].
        indices: [tokens, experts_per_token]. One outside 0 to `expert_count` - 1 adds nothing.
        weights: of the same shape.
        expert_count: how many experts there are.
        experts: takes rows and offsets as `grouped_linear` does, and gives a row for each. The rows
            of absent experts come after the last group. The result has the dtype of what it gives.
    """
    check_choices(_OPERATION, x, indices, weights)
    check_one_device(_OPERATION, x, indices, weights)
    check_expert_count(_OPERATION, expert_count)
    is_absent = (indices < 0) | (indices >= expert_count)
    expert_of_choice = indices.masked_fill(is_absent, expert_count).flatten().int()
    expert_of_row, choice_of_row = expert_of_choice.sort(stable=True)
    every_expert = torch.arange(expert_count, dtype=torch.int32, device=x.device)
    offsets = torch.searchsorted(expert_of_row, every_expert, right=True, out_int32=True)
    every_row = torch.arange(indices.numel(), device=x.device)
    row_of_choice = every_row.scatter(0, choice_of_row, every_row)

    routing = choice_of_row, row_of_choice, is_absent
    rows = experts(_RowsOfTokens.apply(x, *routing), offsets)  # type: ignore[no-untyped-call]
    outputs: Tensor = _ChoicesOfRows.apply(rows, *routing)  # type: ignore[no-untyped-call]
    # PyTorch adds in an order that follows the strides. So the weights are made row-major, and the
    # backward of `flatten` does that to the gradient.
    factors = weights.masked_fill(is_absent, 0).contiguous().unsqueeze(2)
    y = (outputs * factors).sum(1).to(rows.dtype)
    return y.flatten().view(y.shape)
