#include "runtime/packing.h"

#include <taper/ops.h>
#include <taper/settings.h>

#include "compiler/passes.h"
#include "compiler/products.h"
#include "cpu/kernels.h"
#include "formats/zip.h"

namespace taper::detail {
namespace {

// Raise it when an operator of Taper's own changes its meaning but not its schema, or a pass is corrected.
constexpr int kOptimizerRevision = 1;

// Whether unpacking gives the weights back. Packing floats makes subnormal ones 0.
bool is_reversible(const Node& node) {
  const bool has_words = node.op == &op_pack_words::op;
  if (!has_words && (!node.input("scale").is_none() || node.input("side").as<int64_t>() != 0)) return false;
  return std::ranges::all_of(node.inputs[0].get<TensorList>(), [&](const Tensor& w) {
    if (w.dtype() != (has_words ? node.input("dtype").get<DType>() : DType::float32) || !is_dense(w))
      return false;
    return has_words || !any((abs(w) < std::numeric_limits<float>::min()) & (w != 0)).item<bool>();
  });
}

// Whether these dense views show all of their storage.
bool covers(const TensorList& views) {
  std::map<const std::byte*, int64_t> lengths;
  for (const Tensor& t : views) lengths[pointer(t)] = std::max(lengths[pointer(t)], nbytes(t));
  const Storage& storage = *storage_of(views[0]);
  const std::byte* end = storage.data;
  for (const auto& [start, length] : lengths) end = start <= end ? std::max(end, start + length) : end;
  return end == storage.data + storage.size;
}

}  // namespace

std::string optimizer_fingerprint() {
  std::string own(own_schemas());
  for (int step = 0; step <= static_cast<int>(Step::row_min); ++step) own += name_of(static_cast<Step>(step));
  return format("{} {} {} {}x{}", version(), kOptimizerRevision, checksum_of(own), cpu::kernels().lanes,
                cpu::kernels().max_panel_width);
}

OptimizedForFile pack_for_file(Graph graph, const Exported& model, const std::set<const Storage*>& state) {
  std::set<const Storage*> weights;
  for (const Weight& weight : model.weights) weights.insert(storage_of(weight.tensor));
  std::set<const Storage*> plain = state;  // What must be stored as it is.
  const auto keep_plain = [&](const Values& values) {
    for (const Value& value : values) {
      for_tensors(value, [&](const Tensor& t) {
        if (weights.contains(storage_of(t))) plain.insert(storage_of(t));
      });
    }
  };
  std::map<Symbol, const Node*> chosen;
  for (const Node& node : graph.nodes) {
    if (is_packing(node) && std::ranges::all_of(node.inputs, is_constant) && is_reversible(node))
      chosen[symbol_of(node.result())] = &node;
    else
      keep_plain(node.inputs);
  }
  keep_plain(graph.outputs);
  for (size_t before = 0; before != plain.size() + 1;) {
    before = plain.size() + 1;
    std::map<const Storage*, TensorList> views;
    std::erase_if(chosen, [&](const auto& entry) {
      const TensorList& parts = entry.second->inputs[0].template get<TensorList>();
      const bool is_stored =
          std::ranges::any_of(parts, [&](const Tensor& t) { return plain.contains(storage_of(t)); });
      if (is_stored) keep_plain(entry.second->inputs);
      for (const Tensor& t : parts) views[storage_of(t)].push_back(t);
      return is_stored;
    });
    for (const auto& [storage, parts] : views) {
      if (weights.contains(storage) && !covers(parts)) plain.insert(storage);
    }
  }

  OptimizedForFile result{std::nullopt, {}, optimizer_fingerprint()};
  const auto is_chosen = [&](const Node& node) { return chosen.contains(symbol_of(node.result())); };
  for (const auto& [parts, packed] : pack_some_weights(graph, is_chosen)) {
    int64_t outputs = 0;
    for (const Tensor& part : parts) outputs += part.size(0);
    for (int64_t first = 0; const Tensor& part : parts) {
      if (weights.contains(storage_of(part))) result.tilings.push_back({part, packed, first, outputs});
      first += part.size(0);
    }
  }
  result.graph = std::move(graph);
  return result;
}

}  // namespace taper::detail
