#include "backends/cpu/lowering/pack_weights.h"

#include <taper/ops.h>

#include <map>

#include "backends/cpu/lowering/cpu_passes.h"
#include "backends/cpu/lowering/packed_forms.h"
#include "backends/cpu/lowering/packed_matmuls.h"
#include "base/optional_parts.h"

namespace taper::detail {
namespace {

// Each packed weight starts on a cache line, which holds this many floats.
constexpr int64_t kPackedAlignment = 16;

// One distinct packing, and where its result lies in the block that holds them all.
struct PackingJob {
  const Node* node;
  int64_t offset;
  Tensor packed = {};
  bool is_shared = false;  // Whether `packed` was found, and so lies in an earlier block.
};
using PackingJobs = std::map<std::string, PackingJob>;  // By packing_key().

// Once a memory-mapped weight is packed, its pages are not needed. If they are unwritten and are read again,
// the operating system brings them back from the file.
void drop_mapped_pages(const Tensor& weight) {
  const Storage& storage = *storage_of(weight);
  if (storage.mapped && storage.stamp() == 0)
    drop_pages(pointer(weight), extent(weight.shape(), weight.strides()) * itemsize(weight.dtype()));
}

// The graph may come from a file, and the kernel is called without the usual checks.
void check_packing(const Node& node) {
  Values results;
  call_meta(*node.op, node.inputs, results);
  check(results[0].get<Tensor>().shape() == node.result().shape(),
        "a weight does not match its packed shape");
  for (const Value& input : node.inputs)
    for_tensors(input, [](const Tensor& t) { check(!is_meta(t), "a weight has no data"); });
}

// A build without training seldom has two graphs of one model, and leaves out the code that shares packings.
constexpr bool kSharesPackings = kHasTraining;

Tensor find_earlier_result(const Node& packing) {
  const std::optional<DType> dtype = plain_dtype_of_packing(packing);
  if (!kSharesPackings || !dtype || packing.result().numel() == 0) return {};
  return find_packed(weights_of_packing(packing), *dtype, packing.result().shape());
}

void run_packing_job(const PackingJob& job) {
  const TensorList weights = weights_of_packing(*job.node);
  std::vector<uint64_t> stamps;
  Node node = *job.node;
  if constexpr (kSharesPackings) {
    for (const Tensor& weight : weights) stamps.push_back(storage_of(weight)->stamp());
    for_tensors(node.input("weights"), [](Tensor& weight) { weight = readable_rows(weight); });
  }
  call_kernel(Context(), *node.op, node.inputs, {job.packed});
  for (const Tensor& weight : weights) drop_mapped_pages(weight);
  const std::optional<DType> dtype = plain_dtype_of_packing(node);
  if (!kSharesPackings || !dtype) return;
  for (size_t i = 0; const Tiling& tiling : tilings_of(weights, job.packed))
    note_packed(tiling, *dtype, stamps[i++]);
}

// Allocates one block of `total` floats, so that huge pages can back it, and packs the weights into it.
void run_packing_jobs(PackingJobs& jobs, int64_t total, const AfterPacking& after) {
  const Tensor block = allocate({{total}, DType::float32});
  for (auto& [key, job] : jobs) {
    const Tensor& declared = job.node->result();
    if (!job.is_shared) job.packed = block.narrow(0, job.offset, declared.numel()).view(declared.shape());
  }
  // Each thread takes the jobs whose middle lies in its stretch of the block, so two seldom fault on one
  // page.
  Context().parallel_for(total, 1, [&](int64_t begin, int64_t end) {
    for (const auto& [key, job] : jobs) {
      const int64_t middle = job.offset + job.packed.numel() / 2;
      if (job.is_shared || middle < begin || middle >= end || job.packed.numel() == 0) continue;
      run_packing_job(job);
      if (after) after(*job.node, job.packed);
    }
  });
}

}  // namespace

TensorList weights_of_packing(const Node& packing) {
  if (const auto words = match<nodes::pack_words>(packing)) return words->weights;
  return arguments_of<nodes::pack_weight>(packing).weights;
}

std::optional<DType> plain_dtype_of_packing(const Node& packing) {
  if (const auto words = match<nodes::pack_words>(packing)) return words->dtype;
  const auto floats = arguments_of<nodes::pack_weight>(packing);
  return floats.scale.defined() || floats.side.value() != 0 ? std::nullopt : std::optional(DType::float32);
}

std::vector<Tiling> tilings_of(const TensorList& weights, const Tensor& packed) {
  int64_t outputs = 0;
  for (const Tensor& weight : weights) outputs += weight.size(0);
  std::vector<Tiling> tilings;
  for (int64_t first = 0; const Tensor& weight : weights) {
    tilings.push_back({weight, packed, first, outputs});
    first += weight.size(0);
  }
  return tilings;
}

std::string packing_key(const Node& packing) {
  std::string key;
  if (const auto words = match<nodes::pack_words>(packing)) {
    key = format("{} {}", words->groups.value(), words->dtype);
  } else {
    const auto floats = arguments_of<nodes::pack_weight>(packing);
    key = format("{} {} {} {}", floats.groups.value(), floats.side.value(), floats.balanced.value(),
                 floats.uneven.value());
  }
  for (const Value& input : packing.inputs)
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
  const auto is_to_run = [&](const Node& node) {
    return is_packing(node) && std::ranges::all_of(node.inputs, is_constant) && is_chosen(node);
  };
  PackingJobs jobs;
  int64_t total = 0;
  for (const Node& node : graph.nodes) {
    if (!is_to_run(node)) continue;
    const auto [entry, is_new] = jobs.try_emplace(packing_key(node), PackingJob{&node, total});
    if (!is_new) continue;
    check_packing(node);
    PackingJob& job = entry->second;
    job.packed = find_earlier_result(node);
    job.is_shared = job.packed.defined();
    if (job.is_shared) continue;
    total = checked_add(total, round_up(node.result().numel(), kPackedAlignment));
  }
  if (jobs.empty()) return {};
  run_packing_jobs(jobs, total, after);

  std::vector<std::pair<TensorList, Tensor>> packed;
  packed.reserve(jobs.size());
  for (const auto& [key, job] : jobs) packed.emplace_back(weights_of_packing(*job.node), job.packed);
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    if (!is_to_run(node)) return false;
    rewriter.forward(node.result(), jobs.at(packing_key(node)).packed);
    return true;
  });
  return packed;
}

}  // namespace taper::detail
