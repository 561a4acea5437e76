#include "bindings/module_state.h"

#include <algorithm>
#include <vector>

#include "bindings/objects.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;

nb::dict attributes_of(handle owner) {
  static const handle name = interned("__dict__");
  return nb::borrow<nb::dict>(nb::getattr(owner, name));
}

bool is_filled(handle value) {
  return value && (!PyDict_Check(value.ptr()) || PyDict_Size(value.ptr()) > 0);
}

/// Whether any module below `root` has one of these attributes of its own, and not as an empty
/// dictionary. `children` names the dictionary of a module's children, some of which may be None.
bool any_part_has(handle root, const nb::str& children, const nb::tuple& attributes) {
  const nb::dict parts = nb::borrow<nb::dict>(attributes_of(root)[children]);
  for (const auto [name, part] : parts) {
    if (part.is_none()) continue;
    const nb::dict own = attributes_of(part);
    for (const handle attribute : attributes) {
      if (is_filled(lookup(own, attribute))) return true;
    }
    if (is_filled(lookup(own, children)) && any_part_has(part, children, attributes)) return true;
  }
  return false;
}

/// Names with values, of its own attributes but the ignored ones. None if one has another type.
nb::object settings_of(handle owner, const nb::frozenset& ignored, const nb::frozenset& types) {
  std::vector<nb::object> settings;
  for (const auto [name, value] : attributes_of(owner)) {
    if (ignored.contains(name)) continue;
    if (!types.contains(value.type())) return nb::none();
    settings.push_back(nb::make_tuple(name, value));
  }
  return tuple_of(settings);
}

}  // namespace

void define_module_state(nb::module_& module) {
  module.def("any_part_has", any_part_has);
  module.def("settings_of", settings_of);
}

}  // namespace octavo::bindings
