// An executable is a model's graph, compiled with its weights as constants.
//
// A weight stays an input of the graph if it may change: if it is state, is being trained, has a substitute,
// or is lent to another library. That choice never depends on earlier calls, so that a resumed run rounds as
// the original did.
#pragma once

#include "compiler/compiled.h"
#include "runtime/state.h"

namespace taper::detail {

// The settings that one executable is compiled for.
struct ExecutableKey {
  bool operator==(const ExecutableKey&) const = default;

  bool training;
  std::optional<DType> precision;  // Autocast's type, if autocast is on.
  Device device = {};
};

// `substitutes` is empty, or has an entry for each weight, which is undefined where the weight itself is
// used.
inline bool has_substitute(const TensorList& substitutes, size_t weight) {
  return !substitutes.empty() && substitutes[weight].defined();
}

class Executable {
 public:
  struct Options {
    bool optimize;
    // The result of Compiled::optimized_graph() for the same arguments, which saves optimizing again.
    std::optional<Graph> optimized = {};
    // Whether the graph is optimized and its weights are packed at once, and their plain forms are released.
    bool releases_weights = false;
  };

  Executable(const Exported& model, const ExecutableKey& key, const StateLayout& state,
             const TensorList& weights, const TensorList& substitutes, Options options);

  const ExecutableKey& key() const { return key_; }
  // Returns false once a shared weight that was folded or packed may have changed.
  bool is_current() const;
  // Whether a session with these weights and substitutes may run this executable.
  bool suits(const TensorList& weights, const TensorList& substitutes) const;
  bool writes_weights() const { return writes_weights_; }
  // The weights that are the graph's first inputs.
  const std::vector<size_t>& variable_weights() const { return variable_weights_; }
  Compiled& compiled() { return *compiled_; }

  Values run(const TensorList& weights, const TensorList& substitutes, Values inputs);

 private:
  // A fixed weight may be folded into the graph. A variable one is trained or has a substitute.
  enum class Role : uint8_t { fixed, variable, state };

  // State that only the other mode writes, such as running statistics, is folded like any weight. Each
  // session has its own, so the graph holds a copy, and serves the sessions whose values are still the same.
  struct FoldedState {
    size_t weight;
    std::shared_ptr<Storage> source;
    std::shared_ptr<Storage> copy;
    uint64_t stamp;
  };

  static Role role_of(const TensorList& weights, const TensorList& substitutes, size_t i);
  void bind_weights(Graph& graph, const Exported& model, const StateLayout& state, const TensorList& weights,
                    const TensorList& substitutes, bool optimize);

  ExecutableKey key_;
  std::vector<Role> roles_;                                  // By weight.
  std::vector<std::pair<const Storage*, uint64_t>> stamps_;  // The versions of the fixed weights.
  std::vector<FoldedState> folded_state_;
  std::vector<size_t> variable_weights_;
  bool writes_weights_ = false;
  std::optional<Compiled> compiled_;
};

}  // namespace taper::detail
