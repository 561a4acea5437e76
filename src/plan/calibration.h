// Written by `scripts/calibrate.py fit`. Don't edit it: measure and fit again.
#pragma once

#include <array>

#include "plan/cost_model.h"

namespace octavo::calibration {

// clang-format off
inline constexpr std::array kCards{"NVIDIA H200"};

/// How many times as long as these factors say a slow host takes.
inline constexpr double kSlowHost = 1.467;

inline constexpr Factors kBf16{
    {.arithmetic = 1.081, .stalls = 1.000, .copies = 0.518, .norm = 0.887, .gate = 0.522, .launches = 0.448, .routing = 1.000},
    {.layer = 0.727, .projections = 1.577, .norm = 3.337, .gate = 0.565, .routing = 1.000}};

inline constexpr Factors kRowwise{
    {.arithmetic = 1.045, .stalls = 1.116, .copies = 0.683, .norm = 2.079, .gate = 0.905, .launches = 2.263, .routing = 1.000},
    {.layer = 0.795, .projections = 3.424, .norm = 1.337, .gate = 0.454, .routing = 1.000}};

inline constexpr Factors kTensorwise{
    {.arithmetic = 0.965, .stalls = 0.890, .copies = 0.778, .norm = 1.082, .gate = 0.758, .launches = 1.213, .routing = 1.000},
    {.layer = 0.715, .projections = 2.621, .norm = 2.043, .gate = 0.629, .routing = 1.000}};

inline constexpr Factors kBlockwise{
    {.arithmetic = 1.116, .stalls = 0.934, .copies = 0.649, .norm = 1.086, .gate = 0.920, .launches = 1.351, .routing = 1.000},
    {.layer = 0.682, .projections = 3.381, .norm = 2.138, .gate = 0.434, .routing = 1.000}};

inline constexpr std::array kExpertCards{"NVIDIA H100 80GB HBM3", "NVIDIA H200"};

inline constexpr Factors kBf16Experts{
    {.arithmetic = 1.033, .stalls = 0.666, .copies = 0.518, .norm = 0.887, .gate = 1.307, .launches = 7.463, .routing = 1.154},
    {.layer = 1.000, .projections = 1.577, .norm = 3.337, .gate = 0.569, .routing = 1.300}};

inline constexpr Factors kRowwiseExperts{
    {.arithmetic = 1.109, .stalls = 0.781, .copies = 0.766, .norm = 2.079, .gate = 0.697, .launches = 3.365, .routing = 1.780},
    {.layer = 1.013, .projections = 1.874, .norm = 1.337, .gate = 0.444, .routing = 1.254}};

inline constexpr Factors kBlockwiseExperts{
    {.arithmetic = 1.118, .stalls = 0.785, .copies = 0.750, .norm = 1.086, .gate = 0.820, .launches = 1.879, .routing = 1.828},
    {.layer = 0.957, .projections = 1.839, .norm = 2.138, .gate = 0.425, .routing = 1.265}};
// clang-format on

}  // namespace octavo::calibration
