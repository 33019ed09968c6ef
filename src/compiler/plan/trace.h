// A stretch of a graph at given sizes, as a flat list of kernel calls on memory that does not exist yet.
// Views, sizes and refs leave nothing in it.
#pragma once

#include "graph/graph.h"

namespace taper::detail {

// The storage of a traced tensor.
struct Region : Storage {
  enum class Kind : uint8_t {
    inner,   // In the arena.
    input,   // The caller's.
    output,  // Outlives the run, and so is new in each.
    folded,  // Depends on constants and shapes alone.
  };

  Region(int64_t bytes, Kind kind) : Storage(Bytes{nullptr, bytes, nullptr}), kind(kind) {
    planned = true;
    device = dispatch_state().device;
  }

  // A call's argument or result.
  struct Use {
    size_t call;
    Tensor tensor;
    bool writes;
  };

  Kind kind;
  int64_t place = 0;      // In the arena.
  std::vector<Use> uses;  // In order. Kept only while planning, as they own the region in their turn.
};

inline Region* region_of(const Tensor& t) {
  Storage* storage = storage_of(t);
  return storage && storage->planned ? static_cast<Region*>(storage) : nullptr;
}

struct Call {
  // Null once the call has been dropped.
  const Op* op;
  Values arguments;
  TensorList results;  // None if the operator is `direct`, and so writes its argument or only checks.
  const Node* node;

  void run(const Context& context, Values& ignored) const;
};

// The steps that were fused into a call of one of Taper's own operators, such as "mul tanh".
std::string formula_of(const Op& op, std::span<const Value> arguments);

struct Trace {
  Trace() = default;
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() { forget_uses(); }

  // Gives a meta tensor a region of its own.
  Tensor place(Tensor t, Region::Kind kind);
  void find_uses();
  void forget_uses();

  std::vector<Call> calls;
  std::vector<std::shared_ptr<Region>> regions;
};

// Adds to a trace whatever is called while it lives. What needs data raises an Error.
class Recorder : public Mode {
 public:
  explicit Recorder(Trace& trace) : trace_(trace) {}

  const Node* node = nullptr;  // That the calls come from.

 private:
  void handle(const Op& op, std::span<const Value> arguments, Values& results) override;

  Trace& trace_;
};

// These rewrite a trace whose uses are known, and keep them so.

// Runs now the calls that depend on no input's data, such as those that make masks and position tables.
void fold_shape_constants(Trace& trace);
// Drops each copy whose source is not needed again, or is only overwritten with it.
void restore_in_place(Trace& trace);
// Has the pieces of a concatenation written where they belong.
void join_in_place(Trace& trace);
// Places the inner regions so that those alive together do not overlap. Returns the arena's size.
int64_t lay_out_arena(Trace& trace);

}  // namespace taper::detail
