// Written by `scripts/calibrate.py fit`. Don't edit it: measure and fit again.
#pragma once

#include <array>

#include "plan/cost_model.h"

namespace octavo::calibration {

// clang-format off
inline constexpr std::array kCards{"NVIDIA H100 80GB HBM3", "NVIDIA H200"};

/// How many times as long as these factors say a slow host takes.
inline constexpr double kSlowHost = 1.265;

inline constexpr Factors kBf16{
    {.arithmetic = 1.073, .stalls = 1.000, .copies = 0.818, .norm = 1.030, .gate = 0.620, .launches = 0.677, .routing = 1.000},
    {.layer = 0.903, .projections = 1.619, .norm = 3.054, .gate = 0.380, .routing = 1.000}};

inline constexpr Factors kRowwise{
    {.arithmetic = 0.999, .stalls = 1.223, .copies = 0.778, .norm = 1.223, .gate = 0.879, .launches = 2.296, .routing = 1.000},
    {.layer = 0.922, .projections = 2.643, .norm = 1.993, .gate = 0.329, .routing = 1.000}};

inline constexpr Factors kTensorwise{
    {.arithmetic = 0.930, .stalls = 1.070, .copies = 0.827, .norm = 1.028, .gate = 0.760, .launches = 1.636, .routing = 1.000},
    {.layer = 0.903, .projections = 2.094, .norm = 2.035, .gate = 0.342, .routing = 1.000}};

inline constexpr Factors kBlockwise{
    {.arithmetic = 1.039, .stalls = 1.224, .copies = 0.660, .norm = 0.910, .gate = 0.807, .launches = 2.185, .routing = 1.000},
    {.layer = 0.948, .projections = 2.663, .norm = 1.905, .gate = 0.300, .routing = 1.000}};

inline constexpr std::array kExpertCards{"NVIDIA H100 80GB HBM3", "NVIDIA H200"};

inline constexpr Factors kBf16Experts{
    {.arithmetic = 1.032, .stalls = 0.672, .copies = 0.818, .norm = 1.030, .gate = 1.282, .launches = 9.935, .routing = 1.084},
    {.layer = 0.949, .projections = 1.619, .norm = 3.054, .gate = 0.383, .routing = 1.614}};

inline constexpr Factors kRowwiseExperts{
    {.arithmetic = 1.107, .stalls = 0.850, .copies = 0.761, .norm = 1.223, .gate = 0.748, .launches = 4.072, .routing = 1.613},
    {.layer = 0.971, .projections = 1.928, .norm = 1.993, .gate = 0.328, .routing = 1.694}};

inline constexpr Factors kBlockwiseExperts{
    {.arithmetic = 1.121, .stalls = 0.871, .copies = 0.740, .norm = 0.910, .gate = 0.754, .launches = 3.037, .routing = 1.780},
    {.layer = 0.950, .projections = 1.959, .norm = 1.905, .gate = 0.300, .routing = 1.730}};
// clang-format on

}  // namespace octavo::calibration
