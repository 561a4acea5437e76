"""Rows that fall into groups: how many each gets, and the check of a product on a few of them."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from octavo._tools.bench.reference import check_finite, check_product
from octavo._tools.bench.suite import WrongResultError

Sizes = Sequence[int]
Split = Callable[[int, int], Sizes]
"""Given the numbers of rows and of groups."""

_EMPTY_SHARE = 1 / 8
# A step of this many multiply-adds in each product takes a GPU about 2 ms.
_STEP_WORK = 2**38
_MAX_COPIES = 16
# Reading an expert's weights takes about as long as this many rows' arithmetic.
_WEIGHT_ROWS = 256


def equal_sizes(rows: int, groups: int) -> Sizes:
    return [rows // groups + (group < rows % groups) for group in range(groups)]


def _drawn_sizes(rows: int, shares: Tensor, generator: torch.Generator) -> Sizes:
    choices = torch.multinomial(shares, rows, replacement=True, generator=generator)
    return choices.bincount(minlength=len(shares)).tolist()


def balanced_sizes(rows: int, groups: int) -> Sizes:
    """Group sizes from a router that picks experts uniformly at random."""
    return _drawn_sizes(rows, torch.ones(groups), torch.Generator().manual_seed(0))


def skewed_sizes(rows: int, groups: int) -> Sizes:
    """Zipf's law, in a shuffled order. The least favoured groups are empty."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.randperm(groups, generator=generator) + 1
    used = max(groups - math.ceil(groups * _EMPTY_SHARE), 1)
    return _drawn_sizes(rows, (ranks <= used) / ranks, generator)


def offsets_of(sizes: Sizes, device: torch.device) -> Tensor:
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)


def copy_count(rows: int, groups: int, weights_each: int, device: torch.device) -> int:
    """How many layers share a call of autograd, so that the GPU doesn't wait for that call."""
    if device.type != "cuda":
        return 1
    work = max(rows, _WEIGHT_ROWS * groups) * weights_each
    return min(max(_STEP_WORK // work, 1), _MAX_COPIES)


def _sampled_groups(sizes: Sizes) -> list[int]:
    """The first, the last, the smallest and the largest of the groups that aren't empty."""
    used = [group for group, size in enumerate(sizes) if size]
    by_size = sorted(used, key=sizes.__getitem__)
    return sorted({used[0], used[-1], by_size[0], by_size[-1]})


def check_groups(
    name: str,
    result: Tensor,
    sizes: Sizes,
    operands: Callable[[int, slice], tuple[Tensor, Tensor]],
    floor_db: float,
) -> float:
    """The lowest signal to noise among a sample of the groups, given each one's number and rows.

    `result` has the groups' rows, or is a stack with a matrix for each.
    """
    check_finite(name, result)
    is_stack = result.dim() == 3
    for group, size in enumerate(sizes):
        if is_stack and not size and result[group].any():
            raise WrongResultError(f"{name} of the empty group {group} is not zero")

    def check(group: int) -> float:
        rows = slice(sum(sizes[:group]), sum(sizes[: group + 1]))
        own = result[group] if is_stack else result[rows]
        return check_product(f"group {group}'s {name}", own, *operands(group, rows), floor_db)

    return min(map(check, _sampled_groups(sizes)))
