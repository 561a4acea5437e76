"""The fitted factors as C++."""

from collections.abc import Iterable, Mapping

from calibration.fit import Factors

_TEMPLATE = """\
// Written by `scripts/calibrate.py fit`. Don't edit it: measure and fit again.
#pragma once

#include <array>

#include "plan/cost_model.h"

namespace octavo::calibration {{

// clang-format off
inline constexpr std::array kCards{{{cards}}};

/// How many times as long as these factors say a slow host takes.
inline constexpr double kSlowHost = {slow_host:.3f};

{factors}
// clang-format on

}}  // namespace octavo::calibration
"""


def _members(terms: Mapping[str, float]) -> str:
    return "{" + ", ".join(f".{term} = {factor:.3f}" for term, factor in terms.items()) + "}"


def _definition(method: str, factors: Factors) -> str:
    return (
        f"inline constexpr Factors k{method.capitalize()}{{\n"
        f"    {_members(factors.device)},\n"
        f"    {_members(factors.host)}}};"
    )


def render(cards: Iterable[str], slow_host: float, factors: Mapping[str, Factors]) -> str:
    return _TEMPLATE.format(
        cards=", ".join(f'"{card}"' for card in sorted(set(cards))),
        slow_host=slow_host,
        factors="\n\n".join(_definition(*item) for item in factors.items()),
    )
