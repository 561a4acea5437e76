"""The fitted factors as C++."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from calibration.fit import Factors

_TEMPLATE = """\
// Written by `scripts/calibrate.py fit`. Don't edit it: measure and fit again.
#pragma once

#include <array>

#include "plan/cost_model.h"

namespace octavo::calibration {{

// clang-format off
{cards}

/// How many times as long as these factors say a slow host takes.
inline constexpr double kSlowHost = {slow_host:.3f};

{factors}

{expert_cards}

{expert_factors}
// clang-format on

}}  // namespace octavo::calibration
"""
_NO_EXPERT_CARDS = """\
// No experts were measured: their factors are the dense layers'.
inline constexpr std::array<const char*, 0> kExpertCards{};"""


class Part(NamedTuple):
    """One part of the header: the factors of dense layers, or of experts."""

    cards: Sequence[str]
    factors: Mapping[str, Factors]


def _members(terms: Mapping[str, float]) -> str:
    return "{" + ", ".join(f".{term} = {factor:.3f}" for term, factor in terms.items()) + "}"


def _definition(name: str, factors: Factors) -> str:
    return (
        f"inline constexpr Factors {name}{{\n"
        f"    {_members(factors.device)},\n"
        f"    {_members(factors.host)}}};"
    )


def _definitions(part: Part, suffix: str = "") -> str:
    return "\n\n".join(
        _definition(f"k{method.capitalize()}{suffix}", factors)
        for method, factors in part.factors.items()
    )


def _cards(name: str, part: Part) -> str:
    cards = ", ".join(f'"{card}"' for card in sorted(set(part.cards)))
    return f"inline constexpr std::array {name}{{{cards}}};"


def render(slow_host: float, dense: Part, experts: Part) -> str:
    return _TEMPLATE.format(
        cards=_cards("kCards", dense),
        slow_host=slow_host,
        factors=_definitions(dense),
        expert_cards=_cards("kExpertCards", experts) if experts.cards else _NO_EXPERT_CARDS,
        expert_factors=_definitions(experts, "Experts"),
    )
