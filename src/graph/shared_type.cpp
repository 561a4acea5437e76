#include "graph/shared_type.h"

#include <cstdint>
#include <utility>

namespace octavo::graph {

SharedType::SharedType(Type type) {
  auto hash = static_cast<std::size_t>(type.dtype);
  const auto mix = [&](std::int64_t number) { hash = (hash ^ number) * 0x9E3779B97F4A7C15 + 1; };
  for (const Lengths* lengths : {&type.shape, &type.strides}) {
    for (const Length& length : *lengths) {
      mix(length.factor());
      for (const Length::Term& term : length.terms()) mix(term.symbols.front());
    }
  }
  held_ = std::make_shared<const Held>(Held{std::move(type), hash});
}

}  // namespace octavo::graph
