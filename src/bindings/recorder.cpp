// Walks the tree of traces. What a new step means is worked out in Python, by nn/_fusion/steps.py.
#include "bindings/recorder.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/objects.h"
#include "bindings/tensors.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;
using nb::object;
using nb::literals::operator""_a;

struct Names {
  handle attributes = interned("__dict__");
  handle compute = interned("compute");
  handle device = interned("device");
  handle dtype = interned("dtype");
  handle enter = interned("__enter__");
  handle exit = interned("__exit__");
  handle index = interned("index");
  handle is_deep = interned("is_deep");
  handle is_given = interned("is_given");
  handle is_nested = interned("is_nested");
  handle layout = interned("layout");
  handle like = interned("like");
  handle node = interned("node");
  handle nodes = interned("nodes");
  handle recorder = interned("recorder");
  handle requires_grad = interned("requires_grad");
  handle shape = interned("shape");
  handle spares = interned("spares");
  handle start = interned("start");
  handle step = interned("step");
  handle steps = interned("steps");
  handle stop = interned("stop");
  handle tape = interned("tape");
  handle weak_references = interned("__weakref__");
};

const Names& names() {
  static const Names all;
  return all;
}

bool is_set(handle owner, handle flag) { return nb::getattr(owner, flag).is(Py_True); }

/// What some getters of a thread's state gave when it was taken.
class Snapshot {
 public:
  /// Each getter is a function with a tuple of its arguments. None stands for itself.
  explicit Snapshot(const nb::tuple& getters) : getters_(getters) {
    std::vector<object> values;
    values.reserve(getters.size());
    for (const handle getter : getters) values.push_back(read(getter));
    values_ = tuple_of(values);
  }

  nb::tuple values() const { return values_; }

  bool is_current() const {
    Py_ssize_t i = 0;
    for (const handle getter : getters_) {
      const object now = read(getter);
      const handle then = PyTuple_GetItem(values_.ptr(), i++);
      if (!now.is(then) && !now.equal(then)) return false;
    }
    return true;
  }

 private:
  static object read(handle getter) {
    if (getter.is_none()) return nb::none();
    const auto [function, arguments] = unpack<2>(getter);
    return checked(PyObject_CallObject(function.ptr(), arguments.ptr()));
  }

  nb::tuple getters_;
  nb::tuple values_;
};

/// What a recorder needs of PyTorch and of nn/_fusion, in the order of tape.py's `_rules`.
struct Rules {
  explicit Rules(const nb::tuple& given) : owner(given) {
    std::tie(tensor_type, deferred_type, constant_types, find_given, find_operation, count_modes,
             mode_at, without_modes) = std::tuple_cat(unpack<8>(given));
  }

  object owner;
  handle tensor_type;
  handle deferred_type;
  handle constant_types;
  handle find_given;
  handle find_operation;
  handle count_modes;
  handle mode_at;
  handle without_modes;  ///< gives a context manager
};

/// Hides the reading of tensors' attributes from function modes, of which the tape is one.
class WithoutModes {
 public:
  explicit WithoutModes(const Rules& rules) : context_(rules.without_modes()) {
    context_.attr(names().enter)();
  }
  WithoutModes(const WithoutModes&) = delete;
  WithoutModes& operator=(const WithoutModes&) = delete;
  ~WithoutModes() {
    Py_XDECREF(PyObject_CallMethodObjArgs(context_.ptr(), names().exit.ptr(), Py_None, Py_None,
                                          Py_None, nullptr));
  }

 private:
  object context_;
};

/// A tape's place in the tree, with the deferred tensors that it has handed out.
class Recorder {
 public:
  /// `tables` are the tape's values, parameters and deferred tensors, by the index of their nodes.
  Recorder(handle tape, const nb::tuple& rules, Snapshot regime, object trace,
           const nb::tuple& tables)
      : tape_(tape),
        rules_(rules),
        regime_(std::move(regime)),
        trace_(std::move(trace)),
        values_(nb::cast<nb::dict>(tables[0])),
        parameters_(nb::cast<nb::dict>(tables[1])),
        deferred_(nb::cast<nb::dict>(tables[2])) {}

  object trace() const { return trace_; }
  void set_trace(object trace) { trace_ = std::move(trace); }

  /// Goes on to the trace after an event, and gives the step's result. `find` works out a new step.
  object take(handle find, const nb::tuple& key, handle event) {
    object step = nb::borrow(lookup(nb::getattr(trace_, names().steps), key));
    if (!step) step = trace_.attr("learn")(find, key, event);
    const auto [trace, result] = unpack<2>(step);
    trace_ = nb::borrow(trace);
    return nb::borrow(result);
  }

  /// The deferred result of a call of one of PyTorch's functions, or None if it has to run now.
  object operation(handle function, const nb::tuple& arguments, const nb::dict& options) {
    if (!regime_.is_current()) return nb::none();
    Key key;
    key.reserve(kUsualKeyLength);
    key.push_back(nb::borrow(function));
    if (!append_all(key, arguments)) return nb::none();
    for (const auto [option, value] : options) {
      key.push_back(nb::borrow(option));
      if (!append(key, value)) return nb::none();
    }
    object result = take(rules_.find_operation, tuple_of(key), nb::make_tuple(arguments, options));
    if (result.is_none()) return result;
    if (!PyTuple_CheckExact(result.ptr())) return defer(result);
    std::vector<object> parts;
    for (const handle node : result) parts.push_back(defer(node));
    return tuple_of(parts);
  }

  bool is_innermost_mode() const {
    const auto count = nb::cast<int>(rules_.count_modes());
    return count > 0 && rules_.mode_at(count - 1).is(tape_);
  }

  /// The deferred output of a norm or a linear layer, or None. The key is the input's node, the
  /// settings, and the type, shape and dtype of each parameter. The tape keeps `layer`, which is
  /// the event, and its parameters.
  object apply(handle find, handle layer, handle x, handle settings, const nb::tuple& parameters) {
    const Names& name = names();
    if (!regime_.is_current()) return nb::none();
    if (nb::len(nb::getattr(trace_, name.nodes)) > kMaxNodes) tape_.attr("start_anew")();
    Key key;
    key.reserve(kUsualKeyLength);
    key.push_back(node_of(x));
    if (key.back().is_none()) return nb::none();
    key.push_back(nb::borrow(settings));
    {
      const WithoutModes unseen(rules_);
      for (const handle each : parameters) {
        key.push_back(nb::borrow(each.type()));
        if (each.is_none()) continue;
        key.push_back(nb::getattr(each, name.shape));
        key.push_back(nb::getattr(each, name.dtype, nb::none()));
      }
    }
    const object node = take(find, tuple_of(key), layer);
    if (node.is_none()) return nb::none();
    parameters_[nb::getattr(node, name.index)] = nb::make_tuple(layer, parameters);
    return defer(node);
  }

  /// The indices of the deferred tensors that the program holds. The others become spares.
  nb::tuple held() {
    std::vector<object> kept;
    std::vector<object> dropped;
    Py_ssize_t position = 0;
    PyObject* index = nullptr;
    PyObject* tensor = nullptr;
    while (PyDict_Next(deferred_.ptr(), &position, &index, &tensor) != 0) {
      (Py_REFCNT(tensor) > 1 ? kept : dropped).push_back(nb::borrow(index));
    }
    for (const object& each : dropped) {
      const handle unheld = lookup(deferred_, each);
      keep_as_spare(nb::getattr(unheld, names().node), unheld);
      nb::del(deferred_[each]);
    }
    return tuple_of(kept);
  }

  /// Making and freeing a tensor takes longer than all the rest of a step. But one that the program
  /// has given an attribute, or refers to weakly, must not come back as another.
  static void keep_as_spare(handle node, handle tensor) {
    const Names& name = names();
    nb::setattr(tensor, name.node, nb::none());
    nb::setattr(tensor, name.tape, nb::none());
    constexpr Py_ssize_t kOwnAttributes = 2;
    if (PyDict_Size(nb::getattr(tensor, name.attributes).ptr()) != kOwnAttributes) return;
    if (!nb::getattr(tensor, name.weak_references).is_none()) return;
    nb::borrow<nb::list>(nb::getattr(node, name.spares)).append(tensor);
    // Tools that list all tensors through the collector would fail on it.
    PyObject_GC_UnTrack(tensor.ptr());
  }

 private:
  /// Flat. NotImplemented ends a sequence, and types tell apart what is equal, as 1 and True are.
  using Key = std::vector<object>;
  static constexpr std::size_t kUsualKeyLength = 16;
  /// Each trace lists all nodes before it, so a long loop goes back to the root from time to time.
  static constexpr std::size_t kMaxNodes = 256;

  /// None for anything that no node may read.
  object node_of(handle x) {
    const Names& name = names();
    if (x.type().is(rules_.deferred_type)) {
      const object tape = nb::getattr(x, name.tape);
      object node = nb::getattr(x, name.node);
      if (tape.is(tape_)) return node;
      tape.attr(name.compute)(node);
    }
    if (!x.type().is(rules_.tensor_type)) return nb::none();
    for (const auto [index, value] : values_) {
      if (!value.is(x)) continue;
      const object node = nb::getattr(trace_, name.nodes)[index];
      if (is_set(node, name.is_given)) return node;
    }
    const WithoutModes unseen(rules_);
    if (is_set(x, name.is_nested)) return nb::none();
    const nb::tuple key =
        nb::make_tuple(x.attr(name.layout), x.attr(name.shape), x.attr(name.dtype),
                       x.attr(name.requires_grad), x.attr(name.device));
    object node = take(rules_.find_given, key, nb::none());
    if (!node.is_none()) values_[nb::getattr(node, name.index)] = x;
    return node;
  }

  /// The tensor that stands for a node. A cast that changes nothing gives a node that has one.
  object defer(handle node) {
    const Names& name = names();
    const object index = nb::getattr(node, name.index);
    if (const handle known = lookup(deferred_, index)) return nb::borrow(known);
    object tensor = take_spare(node);
    if (!tensor) tensor = rules_.deferred_type.attr(name.like)(node, tape_.attr(name.device));
    nb::setattr(tensor, name.node, node);
    nb::setattr(tensor, name.tape, tape_);
    deferred_[index] = tensor;
    if (is_set(node, name.is_deep)) tape_.attr(name.compute)(node);
    return tensor;
  }

  bool append_all(Key& key, handle sequence) {
    for (const handle item : sequence) {
      if (!append(key, item)) return false;
    }
    key.push_back(nb::borrow(Py_NotImplemented));
    return true;
  }

  bool append_constant(Key& key, handle value) const {
    const handle type = value.type();
    if (!PyLong_CheckExact(value.ptr())) {
      if (PySet_Contains(rules_.constant_types.ptr(), type.ptr()) != 1) return false;
      key.push_back(nb::borrow(type));
    }
    key.push_back(nb::borrow(value));
    return true;
  }

  /// False if no node can take the argument.
  bool append(Key& key, handle argument) {
    if (PyTuple_CheckExact(argument.ptr()) || PyList_CheckExact(argument.ptr())) {
      key.push_back(nb::borrow(argument.type()));
      return append_all(key, argument);
    }
    if (PySlice_Check(argument.ptr())) {
      key.push_back(nb::borrow(argument.type()));
      return std::ranges::all_of(
          std::array{names().start, names().stop, names().step},
          [&](handle bound) { return append_constant(key, nb::getattr(argument, bound)); });
    }
    if (append_constant(key, argument)) return true;
    key.push_back(node_of(argument));
    return !key.back().is_none();
  }

  /// Null if the node has none that is free.
  static object take_spare(handle node) {
    const Names& name = names();
    const object spares = nb::getattr(node, name.spares);
    const Py_ssize_t last = PyList_Size(spares.ptr()) - 1;
    if (last < 0) return {};
    object tensor = nb::borrow(PyList_GetItem(spares.ptr(), last));
    PyList_SetSlice(spares.ptr(), last, last + 1, nullptr);
    PyObject_GC_Track(tensor.ptr());
    return Py_REFCNT(tensor.ptr()) == 1 ? tensor : object();
  }

  handle tape_;  ///< which owns this recorder
  Rules rules_;
  Snapshot regime_;
  object trace_;
  nb::dict values_;
  nb::dict parameters_;
  nb::dict deferred_;
};

/// A method for deferred tensors that records `function` at once, where PyTorch would take several
/// times as long to hand the call to the tape. Any other call goes to `plain`.
object recorded_method(const object& function, const object& plain) {
  const auto method = [function, plain](handle self, const nb::args& others,
                                        const nb::kwargs& options) {
    const auto arguments = nb::steal<nb::tuple>((nb::make_tuple(self) + others).release());
    // Working out the other arguments may have computed the tensor, which then has no tape.
    const object tape = nb::getattr(self, names().tape, nb::none());
    if (options.empty() && !tape.is_none()) {
      auto& recorder = nb::cast<Recorder&>(nb::getattr(tape, names().recorder));
      if (recorder.is_innermost_mode()) {
        object result = recorder.operation(function, arguments, options);
        if (!result.is_none()) return result;
      }
    }
    return checked(PyObject_Call(plain.ptr(), arguments.ptr(), options.ptr()));
  };
  return nb::cpp_function(method, nb::is_method());
}

}  // namespace

void define_recorder(nb::module_& module) {
  nb::class_<Snapshot>(module, "Snapshot")
      .def(nb::init<const nb::tuple&>())
      .def_prop_ro("values", &Snapshot::values)
      .def("is_current", &Snapshot::is_current);
  nb::class_<Recorder>(module, "Recorder")
      .def(nb::init<handle, const nb::tuple&, Snapshot, object, const nb::tuple&>())
      .def_prop_rw("trace", &Recorder::trace, &Recorder::set_trace)
      .def("take", &Recorder::take, "find"_a, "key"_a, "event"_a.none())
      .def("operation", &Recorder::operation)
      .def("apply", &Recorder::apply, "find"_a, "layer"_a.none(), "x"_a.none(), "settings"_a,
           "parameters"_a)
      .def("held", &Recorder::held)
      .def_static("keep_as_spare", &Recorder::keep_as_spare);
  module.def("recorded_method", recorded_method);
}

}  // namespace octavo::bindings
