#include "graph/readings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "harness/random.h"

namespace octavo::graph {
namespace {

/// Of a tensor's largest element, since sums cancel. Float64 leaves room for long chains.
constexpr double kTolerance = 1e-10;

std::uint64_t seed_of(const std::string& name) {
  std::uint64_t seed = 0;
  for (const char letter : name) seed = seed * 131 + static_cast<unsigned char>(letter);
  return seed;
}

void make_up(const std::string& name, std::span<const Tensor> operands, Tensor& result) {
  test::Random random(seed_of(name));
  const bool is_scale = name.starts_with("scale");
  for (double& element : result.elements) {
    element = is_scale ? std::exp2(2.0 * random.uniform() - 1) : 2 * random.uniform();
  }
  for (const Tensor& operand : operands) {
    if (is_scale || operand.elements.size() != result.elements.size()) continue;
    std::ranges::transform(result.elements, operand.elements, result.elements.begin(), std::plus());
  }
  if (name.ends_with('!') && !result.elements.empty()) {
    using Limits = std::numeric_limits<double>;
    const std::array specials{Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()};
    const double special = is_scale ? specials[0] : random.pick(specials);
    result.elements[random.bits() % result.elements.size()] = special;
  }
}

testing::AssertionResult agree(const Tensor& actual, const Tensor& expected) {
  if (actual.shape != expected.shape) return testing::AssertionFailure() << "the shape differs";
  double size = 1;
  for (const double element : expected.elements) {
    if (std::isfinite(element)) size = std::max(size, std::abs(element));
  }
  for (std::size_t index = 0; index < expected.elements.size(); ++index) {
    const double got = actual.elements[index];
    const double wanted = expected.elements[index];
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    if (std::abs(got - wanted) <= kTolerance * size) continue;
    return testing::AssertionFailure()
           << "element " << index << " is " << got << ", not " << wanted;
  }
  return testing::AssertionSuccess();
}

}  // namespace

Readings readings_of(const Graph& graph, Evaluation evaluation,
                     std::span<const std::int64_t> symbols) {
  Readings readings;
  interpret(graph, evaluation, symbols,
            [&](const Node& node, std::span<const Tensor> operands, Tensor& result) {
              const std::string& name = node.as<Outside>()->name;
              if (!readings.try_emplace(name, operands.begin(), operands.end()).second) {
                throw std::logic_error("two outside nodes are named " + name);
              }
              make_up(name, operands, result);
            });
  return readings;
}

testing::AssertionResult agree(const Readings& actual, const Readings& expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << "the number of outside nodes differs";
  }
  for (const auto& [name, operands] : expected) {
    const auto found = actual.find(name);
    if (found == actual.end() || found->second.size() != operands.size()) {
      return testing::AssertionFailure() << name << " is gone, or has other operands";
    }
    for (std::size_t place = 0; place < operands.size(); ++place) {
      if (auto verdict = agree(found->second[place], operands[place]); !verdict) {
        return verdict << ", in operand " << place << " of " << name;
      }
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult computes_the_same(const Graph& after, const Graph& before,
                                           std::span<const std::int64_t> symbols) {
  const Readings expected = readings_of(before, Evaluation::logical, symbols);
  if (auto verdict = agree(readings_of(after, Evaluation::logical, symbols), expected); !verdict) {
    return verdict << ", by logical values";
  }
  return agree(readings_of(after, Evaluation::strided, symbols), expected) << ", through strides";
}

}  // namespace octavo::graph
