#include "runtime/weights/packing.h"

#include <taper/ops.h>
#include <taper/settings.h>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/lowering/pack_weights.h"
#include "backends/cpu/lowering/packed_matmuls.h"
#include "formats/containers/zip.h"
#include "graph/pass.h"

namespace taper::detail {
namespace {

// Raise this when one of Taper's own operators changes its meaning but not its schema, or a pass is added
// or corrected.
constexpr int kOptimizerRevision = 5;

// Whether unpacking alone gives the weights back, with no Residue. Packing turns subnormal floats into 0.
bool unpacks_exactly(const Node& node) {
  if (!keeps_elements(node)) return false;
  if (node.op == &op_pack_words::op) return true;
  return node.input("scale").is_none() && std::ranges::none_of(weights_of_packing(node), [](const Tensor& w) {
           return any((abs(w) < std::numeric_limits<float>::min()) & (w != 0)).item<bool>();
         });
}

// Whether these dense views together cover all of their storage.
bool covers(const TensorList& views) {
  std::map<const std::byte*, int64_t> lengths;
  for (const Tensor& t : views) lengths[location(t)] = std::max(lengths[location(t)], nbytes(t));
  const Storage& storage = *storage_of(views[0]);
  const std::byte* end = storage.data;
  for (const auto& [start, length] : lengths) {
    if (start <= end) end = std::max(end, start + length);
  }
  return end == storage.data + storage.size;
}

}  // namespace

std::string optimizer_fingerprint() {
  std::string own(own_schemas());
  for (int step = 0; step <= static_cast<int>(PointwiseOp::row_min); ++step)
    own += name_of(static_cast<PointwiseOp>(step));
  const cpu::Kernels& simd = cpu::kernels();
  return format("{} {} {} {}x{}{}{}", version(), kOptimizerRevision, checksum_of(own), simd.lanes,
                simd.max_panel_width, simd.paired_micro_kernel() ? " paired" : "",
                simd.default_micro_kernel(cpu::NumberFormat::bfloat16) ? " bfloat16" : "");
}

bool keeps_elements(const Node& packing) {
  const bool has_words = packing.op == &op_pack_words::op;
  if (!has_words && packing.input("side").as<int64_t>() != 0) return false;
  const DType dtype = has_words ? packing.input("dtype").get<DType>() : DType::float32;
  return std::ranges::all_of(weights_of_packing(packing), [&](const Tensor& w) {
    return !is_meta(w) && w.dtype() == dtype && w.dim() >= 2 && is_dense(w);
  });
}

std::set<Symbol> packings_that_replace_weights(const Graph& graph,
                                               FunctionRef<bool(const Node&)> is_reversible,
                                               FunctionRef<bool(const Storage*)> is_weight,
                                               std::set<const Storage*> plain) {
  const auto keep_plain = [&](const Values& values) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        if (!is_meta(t) && is_weight(storage_of(t))) plain.insert(storage_of(t));
      });
    }
  };
  std::map<Symbol, const Node*> chosen;
  for (const Node& node : graph.nodes) {
    if (is_packing(node) && std::ranges::all_of(node.inputs, is_constant) && is_reversible(node)) {
      chosen[symbol_of(node.result())] = &node;
      if (const auto packing = match<nodes::pack_weight>(node)) keep_plain({packing->scale});
    } else {
      keep_plain(node.inputs);
    }
  }
  keep_plain(graph.outputs);
  // A node that reads one plain storage is dropped, which makes its other weights plain too. So is a storage
  // of which the chosen nodes pack only a part. This repeats until no more storages become plain.
  std::optional<size_t> plain_before;
  while (plain_before != plain.size()) {
    plain_before = plain.size();
    std::map<const Storage*, TensorList> views;
    std::erase_if(chosen, [&](const auto& entry) {
      const TensorList parts = weights_of_packing(*entry.second);
      const bool is_stored =
          std::ranges::any_of(parts, [&](const Tensor& t) { return plain.contains(storage_of(t)); });
      if (is_stored) keep_plain(entry.second->inputs);
      for (const Tensor& t : parts) views[storage_of(t)].push_back(t);
      return is_stored;
    });
    for (const auto& [storage, parts] : views) {
      if (is_weight(storage) && !covers(parts)) plain.insert(storage);
    }
  }

  std::set<Symbol> results;
  for (const auto& [symbol, node] : chosen) results.insert(symbol);
  return results;
}

OptimizedForFile pack_for_file(Graph graph, const Exported& model, const std::set<const Storage*>& state) {
  std::set<const Storage*> weights;
  for (const Weight& weight : model.weights) weights.insert(storage_of(weight.tensor));
  const auto is_weight = [&](const Storage* storage) { return weights.contains(storage); };
  const std::set<Symbol> chosen = packings_that_replace_weights(graph, &unpacks_exactly, is_weight, state);

  OptimizedForFile result{std::nullopt, {}, optimizer_fingerprint()};
  const auto is_chosen = [&](const Node& node) { return chosen.contains(symbol_of(node.result())); };
  std::vector<std::pair<TensorList, Tensor>> packings;
  run_pass(graph, "pack_weights", [&](Graph& g) { packings = pack_chosen_weights(g, is_chosen); });
  for (const auto& [parts, packed] : packings) {
    for (const Tiling& tiling : tilings_of(parts, packed)) {
      if (is_weight(storage_of(tiling.weight))) result.tilings.push_back(tiling);
    }
  }
  result.graph = std::move(graph);
  return result;
}

}  // namespace taper::detail
