// The state of one call into the library: its back end and its workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "octavo/context.h"
#include "ops/checks.h"
#include "plan/backend.h"

namespace octavo {

/// The same code measures an operation's workspace and then uses it, so the two can't disagree:
/// while measuring, memory is handed out from a made-up address and no job reaches the back end.
class Call {
 public:
  Call(std::string_view operation, const Context& context);

  const Checks& check() const { return checks_; }
  bool is_on_gpu() const { return context_.device.kind == DeviceKind::cuda; }
  int processors() const { return backend_->processors(); }

  template <typename... Parameters, typename... Arguments>
  void run(void (Backend::*job)(Parameters...) const, const Arguments&... arguments) const {
    if (context_.needed_workspace_bytes == nullptr) ((*backend_).*job)(arguments...);
  }

  /// Row-major, with aligned rows.
  View take_codes(DType dtype, Shape shape);
  /// Codes and scales as a product reads them best.
  QuantizedView take_operand(DType dtype, Shape shape, Granularity granularity);
  /// Contiguous.
  View take_values(DType dtype, Shape shape);
  View take_floats(Shape shape) { return take_values(DType::float32, shape); }
  template <typename Element>
  Element* take_array(std::int64_t count) {
    return static_cast<Element*>(take(count * std::int64_t{sizeof(Element)}));
  }

  /// Has the next cast zero the tile counters of this many products.
  void expect_products(int count);
  /// What a cast that is about to run should zero.
  CounterReset take_counter_reset();
  /// A word that is zero when the next job starts.
  std::uint32_t* take_tile_counter();

  /// Gives back what is taken during its lifetime. Jobs run in order, so later ones may reuse it.
  class Scope {
   public:
    explicit Scope(Call& call) : call_(call), used_bytes_(call.used_bytes_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { call_.used_bytes_ = used_bytes_; }

   private:
    Call& call_;
    std::size_t used_bytes_;
  };

 private:
  void* take(std::int64_t bytes);

  Checks checks_;
  Context context_;
  std::unique_ptr<Backend> backend_;
  std::size_t used_bytes_ = 0;
  CounterReset dirty_counters_;
  CounterReset zeroed_counters_;
};

}  // namespace octavo
