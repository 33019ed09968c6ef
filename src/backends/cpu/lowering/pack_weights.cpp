#include <taper/ops.h>

#include <map>

#include "backends/cpu/lowering/pack_weights.h"
#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

constexpr int64_t kAlignment = 16;  // A cache line.

// The pages of a mapped weight are not needed once it is packed. Unwritten ones come back if they are.
void drop_mapped_pages(const Tensor& weight) {
  const Storage& storage = *storage_of(weight);
  if (storage.mapped && storage.stamp() == 0)
    drop_pages(pointer(weight), extent(weight.shape(), weight.strides()) * itemsize(weight.dtype()));
}

}  // namespace

std::string packing_key(const Node& node) {
  const bool has_words = node.op == &op_pack_words::op;
  std::string key =
      format("{} {}", node.input("groups"),
             has_words ? to_string(node.input("dtype").get<DType>()) : to_string(node.input("side")));
  for (const Value& input : node.inputs)
    for_tensors(input, [&](const Tensor& t) { key += " " + view_key(t); });
  return key;
}

void pack_weights(Graph& graph) {
  pack_chosen_weights(graph, [](const Node&) { return true; });
}

std::vector<std::pair<TensorList, Tensor>> pack_chosen_weights(Graph& graph,
                                                               FunctionRef<bool(const Node&)> is_chosen,
                                                               const AfterPacking& after) {
  const DispatchGuard guard(dispatch_state().for_internal_work());
  struct Job {
    const Node* node;
    int64_t offset;
    Tensor packed = {};
  };
  const auto is_constant_packing = [&](const Node& node) {
    return is_packing(node) && std::ranges::all_of(node.inputs, is_constant) && is_chosen(node);
  };
  std::map<std::string, Job> jobs;
  int64_t total = 0;
  for (const Node& node : graph.nodes) {
    if (!is_constant_packing(node) || !jobs.try_emplace(packing_key(node), Job{&node, total}).second)
      continue;
    Values results;  // The graph may come from a file.
    call_meta(*node.op, node.inputs, results);
    check(results[0].get<Tensor>().shape() == node.result().shape(),
          "a weight does not match its packed shape");
    for (const Value& input : node.inputs)
      for_tensors(input, [](const Tensor& t) { check(!is_meta(t), "a weight has no data"); });
    total = checked_add(total, round_up(node.result().numel(), kAlignment));
  }
  if (jobs.empty()) return {};
  const Tensor block = allocate({{total}, DType::float32});
  for (auto& [key, job] : jobs)
    job.packed = block.narrow(0, job.offset, job.node->result().numel()).view(job.node->result().shape());
  // Each thread takes a stretch of the block, so that two seldom fault on one page.
  Context().parallel_for(total, 1, [&](int64_t begin, int64_t end) {
    for (const auto& [key, job] : jobs) {
      const int64_t middle = job.offset + job.packed.numel() / 2;
      if (middle < begin || middle >= end || job.packed.numel() == 0) continue;
      call_kernel(Context(), *job.node->op, job.node->inputs, {job.packed});
      for_tensors(job.node->inputs[0], drop_mapped_pages);
      if (after) after(*job.node, job.packed);
    }
  });
  std::vector<std::pair<TensorList, Tensor>> packed;
  packed.reserve(jobs.size());
  for (const auto& [key, job] : jobs) packed.emplace_back(job.node->inputs[0].get<TensorList>(), job.packed);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    if (!is_constant_packing(node)) return false;
    rewriter.forward(node.outputs[0], jobs.at(packing_key(node)).packed);
    return true;
  });
  return packed;
}

}  // namespace taper::detail
