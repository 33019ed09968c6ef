#include "compiler/runner.h"

#include <taper/ops.h>

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/lowering.h"

namespace taper::detail {
namespace {

Graph with_prepared_constants(Graph graph, bool optimized, Device device) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  lowering_for(device).prepare_constants(graph, optimized, device);
  return graph;
}

}  // namespace

std::unordered_set<const Storage*> constant_storages(const Graph& graph) {
  std::unordered_set<const Storage*> found;
  const auto add = [&](const Values& values) {
    for (const Value& value : values)
      for_tensors(value, [&](const Tensor& t) { found.insert(storage_of(t)); });
  };
  for (const Node& node : graph.nodes) add(node.inputs);
  add(graph.outputs);
  found.erase(nullptr);
  return found;
}

Runner::Runner(Graph graph, bool optimized, Device device)
    : device_(device),
      interpreter_(with_prepared_constants(std::move(graph), optimized, device)),
      executor_(optimized ? std::make_unique<Executor>(interpreter_) : nullptr),
      constants_(constant_storages(interpreter_.graph())) {}

Values Runner::run(std::span<const Value> inputs, const OutputReadyCallback* on_ready,
                   std::span<Value> donated) const {
  const DispatchGuard on_device(dispatch_state().on_device(device_));
  Values outputs = executor_ ? executor_->run(inputs, on_ready, donated) : interpreter_.run(inputs);
  // An output that is a constant is copied. If several lie in one storage, the whole storage is copied once,
  // so that they remain views of one another.
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  const auto holds_several_outputs = [&](const Storage* storage) {
    const auto lies_there = [&](const Value& v) {
      return v.is<Tensor>() && storage_of(v.get<Tensor>()) == storage;
    };
    return copies.contains(storage) || std::ranges::count_if(outputs, lies_there) > 1;
  };
  for (Value& output : outputs) {
    for_tensors(output, [&](Tensor& t) {
      // A node may have made a result on the CPU, from numbers alone.
      if (!has_host_memory(device_) && !is_meta(t) && has_host_memory(t.device())) t = t.to(device_);
      const Storage* storage = storage_of(t);
      if (storage && !constants_.contains(storage)) return;
      if (!storage || !holds_several_outputs(storage)) {
        t = t.clone();
        return;
      }
      std::shared_ptr<Storage>& copy = copies[storage];
      if (!copy) copy = storage->copy();
      t = bare(t);
      t.impl_().storage = copy;
    });
  }
  return outputs;
}

}  // namespace taper::detail
