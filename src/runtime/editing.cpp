#include "runtime/editing.h"

#include "autograd/tape.h"
#include "core/device.h"

namespace taper::detail {
namespace {

// Chooses the tensors that an edited model records as its weights' loaded values. They lie on the CPU, and
// those of the state lie apart from the session's own, so that reset() has something to go back to.
class LoadedValues {
 public:
  explicit LoadedValues(const ProgramSession& session) {
    const TensorList& present = session.own_weights().without_values();
    for (size_t i = 0; i < present.size(); ++i)
      storages_[storage_of(present[i])] = session.model().weights[i].tensor.impl_().storage;
  }

  Tensor of(const Tensor& weight, bool is_state) {
    const std::shared_ptr<Storage>& present = weight.impl_().storage;
    std::shared_ptr<Storage>& loaded = storages_[present.get()];
    if (!loaded || loaded == present)
      loaded = is_state || !has_host_memory(present->device) ? present->copy(Device()) : present;
    Tensor result = make_view(Geometry(weight));
    result.impl_().storage = loaded;
    return result;
  }

 private:
  std::map<const Storage*, std::shared_ptr<Storage>> storages_;  // By the session's own storage.
};

void forget_archive(Exported& model) {
  model.archive = {};
  model.deflated_archive_size = 0;
  model.payloads.clear();
  model.optimized.reset();
  model.optimized_operators.clear();
}

void add_operators_of(const Graph& graph, std::set<std::string>& operators) {
  for (const Node& node : graph.nodes) {
    if (node.op && !node.op->name.starts_with("taper::")) operators.emplace(node.op->name);
    for (const Graph& block : node.blocks) add_operators_of(block, operators);
  }
}

}  // namespace

Exported editable_model(const ProgramSession& session) {
  check(!session.own_weights().is_meta(), "a program that was loaded on the meta device cannot be changed");
  Exported model = session.model();
  forget_archive(model);
  for (size_t i = 0; i < model.weights.size(); ++i) model.weights[i].tensor = session.own_weights().handle(i);
  return model;
}

void replace_model(ProgramSession& session, Exported model) {
  const EagerScope eagerly;
  const DispatchGuard guard(dispatch_state().for_internal_work());
  SessionParts* parts = session.parts();
  if (parts) parts->forget_model();
  auto lock = session.lock_state();
  forget_archive(model);
  list_operators(model);

  const TensorList handles = weights_of(model);
  DeviceCopier to_device(session.device());
  for (const Tensor& handle : handles) {
    if (handle.device() != session.device()) set_data(handle, to_device(handle));
  }
  const Storages state = StateLayout(model).in_any_mode;
  LoadedValues loaded(session);
  for (Weight& weight : model.weights)
    weight.tensor = loaded.of(weight.tensor, state.contains(storage_of(weight.tensor)));

  const SharedProgram& old = session.shared();
  auto shared = std::make_shared<SharedProgram>(std::move(model), old.path, old.optimize);
  shared->device = old.device;
  session.adopt(std::move(shared), handles);
  lock.unlock();
  if (parts) parts->follow_model();
}

size_t add_weight(Exported& model, Weight weight) {
  for (Graph* graph : graphs_of(model))
    graph->inputs.insert(graph->inputs.begin() + std::ssize(model.weights),
                         graph->add_tensor(weight.tensor, 0));
  model.weights.push_back(std::move(weight));
  return model.weights.size() - 1;
}

void remove_weights(Exported& model, FunctionRef<bool(size_t)> is_removed) {
  for (auto i = std::ssize(model.weights) - 1; i >= 0; --i) {
    if (!is_removed(i)) continue;
    model.weights.erase(model.weights.begin() + i);
    for (Graph* graph : graphs_of(model)) graph->inputs.erase(graph->inputs.begin() + i);
  }
}

std::vector<Graph*> graphs_of(Exported& model) {
  if (!model.training) return {&model.graph};
  return {&model.graph, &model.training->graph};
}

void list_operators(Exported& model) {
  for (const Graph* graph : graphs_of(model)) add_operators_of(*graph, model.operators);
}

}  // namespace taper::detail
