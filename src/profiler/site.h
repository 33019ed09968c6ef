// What an event is, apart from when it happened. Events that are alike share one Site.
#pragma once

#include <taper/profiler.h>

#include "core/dispatch/op.h"
#include "core/source_info.h"

namespace taper::detail::profiling {

using profiler::Kind;
inline constexpr size_t kKinds = static_cast<size_t>(Kind::device) + 1;

enum class Arithmetic : uint8_t { float32, float64, bfloat16, int8 };

// The least that a call must do: its products, and each operand read or written once.
struct Work {
  // Winograd's method counts as the direct one, here and so in every rate and share of the limit.
  int64_t flops = 0, bytes = 0;
  // Those of the bytes that are a plan's weights and inputs, and all such bytes of that plan. They are read
  // once in a run, so the whole decides which cache holds them.
  int64_t cold_bytes = 0, cold_in_all = 0;
  int64_t weight_bits = 0;  // Of a product whose weight is packed.
  Arithmetic arithmetic = Arithmetic::float32;
};

struct Site : profiler::Description {
  SourceInfos places = {};
  Work work = {};
  int device = 0;
};

inline const Site& site_of(const profiler::Event& event) {
  return static_cast<const Site&>(*event.description);
}

struct alignas(4) Detail {
  bool shapes = false, work = false, stacks = false, memory = false;
};

// A call of an operator. Before it has run, `results` is empty.
struct Invocation {
  Kind kind;
  const Op& op;
  std::span<const Value> arguments, results;
  const SourceInfos& places;
  Work work = {};

  // Appends bytes that are equal only for calls with equal sites.
  void add_key(std::string& key, bool with_shapes) const;
  Site site(bool with_shapes, bool with_stack) const;
};

// Whether the call does its work itself, and not by calls that can be counted in its place.
bool is_counted(const Op& op, std::span<const Value> arguments);
// Of such a call, once it has succeeded. `is_cold` says which operands are.
Work work_of(const Op& op, std::span<const Value> arguments, std::span<const Value> results,
             FunctionRef<bool(const Tensor&)> is_cold);

// Gives a site those places, their origins, and if asked the stack of the costliest.
void set_sources(Site& site, const SourceInfos& places, bool with_stack);

// The one that bears most of the time, or null.
const profiler::Origin* costliest_origin(const profiler::Description& what);
// For a reader: the model's operators in a kernel, such as "linear gelu", and its operands' and results'
// shapes.
std::string fused_operators(const Site& site);
std::string shapes_of(const Site& site);

}  // namespace taper::detail::profiling
