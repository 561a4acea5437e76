// Runs a graph on made-up inputs, and compares what its outside nodes read.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <span>
#include <string>
#include <vector>

#include "graph/interpreter.h"

namespace octavo::graph {

/// The operands of each `Outside`, by its name, which no other may have.
using Readings = std::map<std::string, std::vector<Tensor>>;

/// An `Outside`'s result follows from its name and from what it reads. It is positive if the name
/// starts with "scale", and has a NaN or an infinity if the name ends in '!'. A scale gets only the
/// NaN: whether an infinite one gives NaN or infinity depends on the side of the sum that it is on.
Readings readings_of(const Graph& graph, Evaluation evaluation,
                     std::span<const std::int64_t> symbols = {});

/// Up to the rounding of float64. NaN and each infinity match only themselves.
testing::AssertionResult agree(const Readings& actual, const Readings& expected);

/// Whether `after`, run in both ways, agrees with the logical values of `before`.
testing::AssertionResult computes_the_same(const Graph& after, const Graph& before,
                                           std::span<const std::int64_t> symbols = {});

}  // namespace octavo::graph
