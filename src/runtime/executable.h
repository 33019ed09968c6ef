// A model's graph with its weights as constants, but for those that may change: state, what is being trained
// or has a substitute, and what someone else may write. Which they are never depends on earlier calls, so
// that a resumed run rounds as the original did.
#pragma once

#include "compiler/compiled.h"
#include "runtime/state.h"
#include "runtime/weight_store.h"

namespace taper::detail {

struct Variant {
  bool operator==(const Variant&) const = default;

  bool training;
  std::optional<DType> precision;
  Device device = {};
};

class Executable {
 public:
  struct Options {
    bool optimize;
    // What Compiled::optimized_graph() gave for the same arguments.
    std::optional<Graph> ready = {};
    // If it is given, the graph is optimized at once, and this store packs its weights.
    WeightStore* store = nullptr;
  };

  Executable(const Exported& model, const Variant& variant, const State& state, const TensorList& weights,
             const TensorList& substitutes, Options options);

  const Variant& variant() const { return variant_; }
  // False once a shared weight that was folded or packed may have changed.
  bool is_current() const;
  // Whether it serves a session that has those weights.
  bool suits(const TensorList& weights, const TensorList& substitutes) const;
  bool writes_weights() const { return writes_weights_; }
  Compiled& compiled() { return *compiled_; }

  Values run(const TensorList& weights, const TensorList& substitutes, Values inputs);

 private:
  enum class Role : uint8_t { fixed, variable, state };

  // State that only the other mode writes, such as running statistics, is folded like any weight. Each
  // session has its own, so the graph holds a copy, and serves the sessions whose values are still the same.
  struct FoldedState {
    size_t weight;
    std::shared_ptr<Storage> source, copy;
    uint64_t stamp;
  };

  static Role role_of(const TensorList& weights, const TensorList& substitutes, size_t i);
  void bind_weights(Graph& graph, const Exported& model, const State& state, const TensorList& weights,
                    const TensorList& substitutes, bool optimized);

  Variant variant_;
  std::vector<Role> roles_;
  std::vector<std::pair<const Storage*, uint64_t>> stamps_;
  std::vector<FoldedState> folded_state_;
  std::vector<size_t> variable_weights_;
  bool writes_weights_ = false;
  std::optional<Compiled> compiled_;
};

}  // namespace taper::detail
