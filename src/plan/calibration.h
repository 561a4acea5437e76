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
    {.arithmetic = 1.040, .stalls = 1.143, .copies = 0.678, .norm = 2.065, .gate = 0.902, .launches = 2.227, .routing = 1.000},
    {.layer = 0.795, .projections = 3.424, .norm = 1.337, .gate = 0.454, .routing = 1.000}};

inline constexpr Factors kTensorwise{
    {.arithmetic = 0.963, .stalls = 0.893, .copies = 0.777, .norm = 1.078, .gate = 0.758, .launches = 1.198, .routing = 1.000},
    {.layer = 0.715, .projections = 2.621, .norm = 2.043, .gate = 0.629, .routing = 1.000}};

inline constexpr Factors kBlockwise{
    {.arithmetic = 1.113, .stalls = 0.950, .copies = 0.646, .norm = 1.079, .gate = 0.919, .launches = 1.325, .routing = 1.000},
    {.layer = 0.682, .projections = 3.381, .norm = 2.138, .gate = 0.434, .routing = 1.000}};

inline constexpr std::array kExpertCards{"NVIDIA H100 80GB HBM3", "NVIDIA H200"};

inline constexpr Factors kBf16Experts{
    {.arithmetic = 0.986, .stalls = 0.877, .copies = 0.518, .norm = 0.887, .gate = 1.737, .launches = 6.081, .routing = 1.140},
    {.layer = 0.958, .projections = 1.577, .norm = 3.337, .gate = 0.571, .routing = 1.602}};

inline constexpr Factors kRowwiseExperts{
    {.arithmetic = 1.061, .stalls = 1.058, .copies = 0.786, .norm = 2.065, .gate = 0.753, .launches = 2.629, .routing = 0.775},
    {.layer = 0.912, .projections = 0.816, .norm = 1.337, .gate = 0.358, .routing = 1.776}};

inline constexpr Factors kBlockwiseExperts{
    {.arithmetic = 1.072, .stalls = 0.875, .copies = 0.767, .norm = 1.079, .gate = 0.857, .launches = 1.438, .routing = 0.819},
    {.layer = 0.859, .projections = 0.741, .norm = 2.138, .gate = 0.335, .routing = 1.758}};
// clang-format on

}  // namespace octavo::calibration
