// What an event is, apart from when it happened: its name, shapes, source and cost. Events that are equal in
// all of these share one EventInfo.
#pragma once

#include <taper/profiler.h>

#include "core/dispatch/op.h"
#include "core/source_info.h"

namespace taper::detail::profiling {

using profiler::Kind;
inline constexpr size_t kKinds = static_cast<size_t>(Kind::device) + 1;

// The number format in which a matmul is computed, which decides its peak rate.
enum class ComputeType : uint8_t { float32, float64, bfloat16, int8 };

// The minimum work of a call: the FLOPs of its matmuls, and the bytes to read or write each operand once.
struct OpCost {
  // A Winograd convolution is counted as a direct one, here and therefore in every rate and share of the
  // limit.
  int64_t flops = 0;
  int64_t bytes = 0;
  // The part of `bytes` that is not a plan's intermediate values, such as its weights and inputs. Those are
  // touched once in a run, so the total over the whole plan decides which cache can hold them.
  int64_t cold_bytes = 0;
  int64_t plan_cold_bytes = 0;
  int64_t weight_bits = 0;  // The bits per weight of a matmul whose weight is packed. Otherwise 0.
  ComputeType compute_type = ComputeType::float32;
};

// The public description of an event, with what only the profiler needs.
struct EventInfo : profiler::Description {
  SourceInfos sources = {};
  OpCost cost = {};
  int device = 0;
};

// Every description that the profiler hands out is an EventInfo.
inline const EventInfo& info_of(const profiler::Event& event) {
  return static_cast<const EventInfo&>(*event.description);
}

// What to record besides names and times. The alignment lets it be a lock-free atomic.
struct alignas(4) RecordingOptions {
  bool shapes = false;
  bool cost = false;
  bool stacks = false;
  bool memory = false;
};

// One call of an operator. `results` is empty until the call has run.
struct OpInvocation {
  Kind kind;
  const Op& op;
  std::span<const Value> arguments;
  std::span<const Value> results;
  const SourceInfos& sources;
  OpCost cost = {};

  // Appends bytes that are equal only for calls whose info() is equal.
  void add_key(std::string& key, bool with_shapes) const;
  EventInfo info(bool with_shapes, bool with_stack) const;
};

// Whether the call's cost should be counted. It should not if the call only runs other operators, which are
// counted instead.
bool is_counted(const Op& op, std::span<const Value> arguments);
// Returns the cost of such a call, once it has succeeded. `is_cold` says which operands count as cold bytes.
OpCost cost_of(const Op& op, std::span<const Value> arguments, std::span<const Value> results,
               FunctionRef<bool(const Tensor&)> is_cold);

// Sets the source info of an event, and the origins among which its time is divided. With `with_stack`, it
// also sets the stack to that of the costliest origin.
void set_sources(EventInfo& info, const SourceInfos& sources, bool with_stack);

// Returns the origin with the largest share of the time, or null if there is none.
const profiler::Origin* costliest_origin(const profiler::Description& description);
// Names the model's operators that a kernel computes, such as "linear gelu". It is empty if that would only
// repeat the kernel's name.
std::string fused_operators(const EventInfo& info);
// Formats the shapes of the inputs and the outputs, such as "[2, 3] [3] -> [2, 3]".
std::string shapes_of(const EventInfo& info);

}  // namespace taper::detail::profiling
