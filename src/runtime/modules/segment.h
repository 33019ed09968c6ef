// A segment is a run of a cut graph's nodes between two calls of live modules. It is compiled as a whole
// model is, with its frozen weights packed.
#pragma once

#include <list>

#include "runtime/session.h"

namespace taper::detail {

// What one call of a program or of a part runs with.
struct RunContext {
  // The session's weight, or the tensor that has its place.
  const Tensor& weight(size_t index) const {
    return has_substitute(substitutes, index) ? substitutes[index] : session.own_weights().shown()[index];
  }

  const ProgramSession& session;
  const TensorList& substitutes;
  ExecutableKey key;
};

class Segment {
 public:
  // The graph's first inputs are the model's weights with these indices.
  Segment(Graph graph, std::vector<size_t> weights)
      : graph_(std::move(graph)), weights_(std::move(weights)) {}

  const Graph& graph() const { return graph_; }
  const std::vector<size_t>& weights() const { return weights_; }

  // `inputs` are those after the weights. If they or the weights have other sizes or dtypes than the graph's
  // values, the graph is retraced for them. Any number of threads may call this at once.
  Values run(const RunContext& context, Values inputs) const;

 private:
  // The graph for one set of sizes and dtypes.
  struct Variant {
    std::string key;
    Exported model;
    ExecutableCache executables;
    ExecutableCache::InUse in_use;
    ExecutableCache::Recent recent;
  };

  std::shared_ptr<Variant> variant_for(const RunContext& context, const Values& arguments) const;
  Graph retraced(const Values& arguments, bool keeps_dynamic_dims) const;
  Values run_on_shapes(const RunContext& context, Values arguments) const;

  Graph graph_;
  std::vector<size_t> weights_;
  mutable Mutex mutex_;
  mutable std::list<std::shared_ptr<Variant>> variants_;  // The most recently used is first.
};

}  // namespace taper::detail
