// Written by `scripts/calibrate.py fit`. Don't edit it: measure and fit again.
#pragma once

#include <array>

#include "plan/cost_model.h"

namespace octavo::calibration {

// clang-format off
inline constexpr std::array kCards{"NVIDIA H200"};

/// How many times as long as these factors say a slow host takes.
inline constexpr double kSlowHost = 1.600;

inline constexpr Factors kBf16{
    {.arithmetic = 1.000, .stalls = 1.000, .copies = 1.000, .norm = 1.000, .gate = 1.000, .launches = 1.000},
    {.layer = 1.000, .projections = 1.000, .norm = 1.000, .gate = 1.000}};

inline constexpr Factors kRowwise{
    {.arithmetic = 1.000, .stalls = 1.000, .copies = 1.000, .norm = 1.000, .gate = 1.000, .launches = 1.000},
    {.layer = 1.000, .projections = 1.000, .norm = 1.000, .gate = 1.000}};

inline constexpr Factors kTensorwise{
    {.arithmetic = 1.000, .stalls = 1.000, .copies = 1.000, .norm = 1.000, .gate = 1.000, .launches = 1.000},
    {.layer = 1.000, .projections = 1.000, .norm = 1.000, .gate = 1.000}};

inline constexpr Factors kBlockwise{
    {.arithmetic = 1.000, .stalls = 1.000, .copies = 1.000, .norm = 1.000, .gate = 1.000, .launches = 1.000},
    {.layer = 1.000, .projections = 1.000, .norm = 1.000, .gate = 1.000}};
// clang-format on

}  // namespace octavo::calibration
