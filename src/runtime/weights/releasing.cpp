#include "runtime/weights/releasing.h"

#include <mutex>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "backends/cpu/lowering/pack_weights.h"
#include "backends/cpu/lowering/packed_forms.h"
#include "backends/cpu/lowering/packed_matmuls.h"
#include "base/optional_parts.h"
#include "graph/pass.h"
#include "runtime/weights/packing.h"
#include "runtime/weights/residue.h"

namespace taper::detail {
namespace {

// A smaller weight would free few whole pages.
constexpr int64_t kMinReleasedBytes = int64_t{32} << 10;

// A mapped file's pages need no release, as the system can drop them whenever it likes.
bool may_release(const Storage* storage) {
  return storage->is_private && !storage->mapped && storage->size >= kMinReleasedBytes;
}

Tensor scale_of(const Node& packing) {
  return packing.op == &op_pack_weight::op ? packing.input("scale").as<Tensor>() : Tensor();
}

// Whether a Residue can describe what this packing node loses.
bool has_residue(const Node& packing) {
  const Tensor scale = scale_of(packing);
  if (!scale.defined()) return keeps_elements(packing);
  const auto has_whole_rows = [](const Tensor& w) { return w.stride(0) * w.size(0) == w.numel(); };
  return keeps_elements(packing) && scale.dim() == 1 && scale.dtype() == DType::float32 &&
         std::ranges::all_of(weights_of_packing(packing), has_whole_rows);
}

}  // namespace

void adopt_tilings(const std::vector<Tiling>& tilings) {
  std::map<const Storage*, std::vector<AbsentPart>> parts;
  for (const Tiling& tiling : tilings) {
    parts[storage_of(tiling.weight)].push_back({tiling});
    if constexpr (kHasTraining)
      note_packed(tiling, tiling.weight.dtype(), storage_of(tiling.weight)->stamp());
  }
  // A damaged file's tilings may leave gaps.
  for (auto& [storage, of_storage] : parts) leave_packed(std::move(of_storage), /*is_cleared=*/true);
}

void pack_and_release(Graph& graph) {
  const std::set<Symbol> chosen = packings_that_replace_weights(graph, &has_residue, &may_release, {});
  // A storage is released as soon as the last packing that reads it is done, so that peak memory stays near
  // one copy of the weights.
  struct Pending {
    int packings = 0;      // Those that have yet to read the storage.
    bool is_kept = false;  // Whether some part of the storage has no residue.
    std::vector<AbsentPart> parts;
  };
  std::map<Storage*, Pending> pending;
  std::set<std::string> keys;
  for (const Node& node : graph.nodes) {
    if (!is_packing(node) || !chosen.contains(symbol_of(node.result())) ||
        !keys.insert(packing_key(node)).second)
      continue;
    for (const Tensor& part : weights_of_packing(node)) {
      if (may_release(storage_of(part))) ++pending[storage_of(part)].packings;
    }
  }

  const uint64_t subnormals_before = cpu::panels_with_subnormals();
  std::mutex mutex;
  const auto release = [&](const Node& node, const Tensor& packed) {
    if (!chosen.contains(symbol_of(node.result()))) return;
    const Tensor scale = scale_of(node);
    const bool is_exact = node.op == &op_pack_words::op ||
                          (!scale.defined() && cpu::panels_with_subnormals() == subnormals_before);
    for (const Tiling& tiling : tilings_of(weights_of_packing(node), packed)) {
      Storage* const storage = storage_of(tiling.weight);
      if (!may_release(storage)) continue;
      std::optional<Residue> residue = is_exact ? Residue() : Residue::of(tiling.weight, scale, tiling.first);
      AbsentPart part{tiling};
      if (residue && !residue->is_empty())
        part.mend = [residue = std::move(*residue)](const Tensor& weight) { residue.apply(weight); };
      std::unique_lock lock(mutex);
      Pending& entry = pending.at(storage);
      entry.is_kept = entry.is_kept || !residue;
      entry.parts.push_back(std::move(part));
      --entry.packings;
      if (entry.packings > 0 || entry.is_kept) continue;
      lock.unlock();
      leave_packed(std::move(entry.parts), /*is_cleared=*/false);
      drop_pages(storage->data, storage->size);
    }
  };
  const auto every_weight = [](const Node&) { return true; };
  run_pass(graph, "pack_weights", [&](Graph& g) { pack_chosen_weights(g, every_weight, release); });
}

}  // namespace taper::detail
