// A model's graph with its weights as constants, but for those that may change: state, what is being trained
// or has a substitute, and what someone else may write. Which they are never depends on earlier calls, so
// that a resumed run rounds as the original did.
#pragma once

#include <set>

#include "compiler/compiled.h"
#include "graph/exported.h"

namespace taper::detail {

using Storages = std::set<const Storage*>;

// State is any storage that the graph writes, whatever the signature calls it.
Storages find_state(const Exported& model, const Graph& graph);

struct Variant {
  bool operator==(const Variant&) const = default;

  bool training;
  std::optional<DType> precision;
  Device device = {};
};

class Executable {
 public:
  // `ready` is what Compiled::optimized_graph() gave for the same arguments.
  Executable(const Exported& model, const Variant& variant, const Storages& state, const TensorList& weights,
             const TensorList& substitutes, bool optimized, std::optional<Graph> ready = std::nullopt);

  // False once a weight that was folded or packed may have changed.
  bool is_current() const;
  bool suits(const TensorList& weights, const TensorList& substitutes) const;
  bool writes_weights() const { return writes_weights_; }
  Compiled& compiled() { return *compiled_; }

  Values run(const TensorList& weights, const TensorList& substitutes, Values inputs);

 private:
  enum class Role : uint8_t { fixed, variable, state };

  static Role role_of(const TensorList& weights, const TensorList& substitutes, size_t i);

  std::vector<Role> roles_;
  std::vector<std::pair<const Storage*, uint64_t>> stamps_;
  std::vector<size_t> variable_weights_;
  bool writes_weights_;
  std::optional<Compiled> compiled_;
};

}  // namespace taper::detail
