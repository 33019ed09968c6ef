// A trace is a run of consecutive nodes at given sizes, as a flat list of kernel calls on memory that does
// not exist yet. Views, size arithmetic and refs leave no call of their own: a transpose is just the strides
// of an argument.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace taper::detail {

// The storage of a traced tensor. It has a size, but gets an address only when the plan runs.
struct Region : Storage {
  enum class Kind : uint8_t {
    inner,   // An intermediate value, which lies in the arena.
    input,   // The caller's memory.
    output,  // It outlives the run, and so is allocated anew in each.
    folded,  // It depends only on constants and shapes, and is computed once, when the plan is made.
  };

  Region(int64_t bytes, Kind kind) : Storage(Bytes{nullptr, bytes, nullptr}), kind(kind) {
    planned = true;
    device = dispatch_state().device;
  }

  // A call's argument or result.
  struct Use {
    size_t call;  // An index into Trace::calls.
    Tensor tensor;
    bool writes;
  };

  Kind kind;
  int64_t arena_offset = 0;
  // In the order of the calls. Their tensors own this region, so the list is cleared once planning is done.
  std::vector<Use> uses;
};

// Null for a tensor that is not traced, such as a constant.
inline Region* region_of(const Tensor& t) {
  Storage* storage = storage_of(t);
  return storage && storage->planned ? static_cast<Region*>(storage) : nullptr;
}

// One call of a kernel.
struct Call {
  const Op* op;  // Null once the call has been dropped from its trace.
  Values arguments;
  TensorList results;  // Empty if the operator has a `direct` rule, which writes its argument or only checks.
  const Node* node;    // The node that the call came from.

  // `ignored` takes the results of a direct rule. The caller keeps it, so that a call allocates nothing.
  void run(const Context& context, Values& ignored) const;
};

// The names of the pointwise ops that are fused into a call, such as "mul tanh". Empty if there are none.
std::string fused_op_names(const Op& op, std::span<const Value> arguments);

struct Trace {
  Trace() = default;
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() { forget_uses(); }

  // Gives a meta tensor a region of its own.
  Tensor place(Tensor t, Region::Kind kind);
  // Fills in the `uses` of every region.
  void find_uses();
  void forget_uses();

  std::vector<Call> calls;
  std::vector<std::shared_ptr<Region>> regions;
};

// The mode that appends the operators that this thread calls to a trace. A call that needs data raises an
// Error.
class Recorder : public Mode {
 public:
  explicit Recorder(Trace& trace) : trace_(trace) {}

  const Node* node = nullptr;  // The node that the next calls come from.

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  Trace& trace_;
};

// The steps of planning, in their order. Each needs the regions' uses, and keeps them up to date.

// Runs the calls that depend on no input's data, such as those that make masks and position tables, and drops
// them.
void fold_shape_constants(Trace& trace);
// Turns the copies that functionalization made back into in-place writes. It drops each `clone` whose source
// is not needed again, or is only overwritten with the copy.
void restore_in_place(Trace& trace);
// Has the pieces of each concatenation written straight into its result.
void join_in_place(Trace& trace);
// Gives the inner regions offsets, so that those that are alive together do not overlap. Returns the arena's
// size.
int64_t lay_out_arena(Trace& trace);

}  // namespace taper::detail
