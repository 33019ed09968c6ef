#include "runtime/weights/weight_store.h"

#include <taper/ops.h>

#include "backends/cpu/kernels/matmul/gemm.h"
#include "backends/cpu/lowering/pack_weights.h"
#include "backends/cpu/lowering/packed_matmuls.h"
#include "core/dispatch/autocast.h"
#include "graph/pass.h"
#include "runtime/weights/packing.h"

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

WeightStore::WeightStore(std::vector<Tiling> tilings) : is_whole_(tilings.empty()) {
  for (Tiling& tiling : tilings) {
    never_filled_.insert(storage_of(tiling.weight));
    absent_.push_back({std::move(tiling), Residue()});
  }
}

void WeightStore::pack_and_release(Graph& graph) {
  const std::set<Symbol> chosen = packings_that_replace_weights(graph, &has_residue, &may_release, {});
  // A storage is released as soon as the last packing that reads it is done, so that peak memory stays near
  // one copy of the weights.
  struct Pending {
    int packings = 0;      // Those that have yet to read the storage.
    bool is_kept = false;  // Whether some part of the storage has no residue.
    std::vector<Absent> parts;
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
      std::unique_lock lock(mutex);
      Pending& entry = pending.at(storage);
      entry.is_kept = entry.is_kept || !residue;
      if (residue) entry.parts.push_back({tiling, std::move(*residue)});
      --entry.packings;
      if (entry.packings > 0 || entry.is_kept) continue;
      is_whole_ = false;
      std::ranges::move(entry.parts, std::back_inserter(absent_));
      lock.unlock();
      drop_pages(storage->data, storage->size);
    }
  };
  const auto every_weight = [](const Node&) { return true; };
  run_pass(graph, "pack_weights", [&](Graph& g) { pack_chosen_weights(g, every_weight, release); });
}

void WeightStore::restore_if_absent(const Storage& storage) {
  if (is_whole_.load(std::memory_order_acquire)) return;
  std::unique_lock lock(mutex_);
  const auto is_in_storage = [&](const Absent& part) { return storage_of(part.tiling.weight) == &storage; };
  if (std::ranges::none_of(absent_, is_in_storage)) return;
  lock.unlock();
  restore();
}

void WeightStore::restore() {
  if (is_whole_.load(std::memory_order_acquire)) return;
  const std::lock_guard lock(mutex_);
  const DefaultFloats floats;
  const DispatchGuard guard(dispatch_state().for_internal_work());
  // A damaged file's tilings may leave gaps.
  for (Storage* storage : std::exchange(never_filled_, {}))
    std::fill_n(storage->data, storage->size, std::byte{});
  for (; !absent_.empty(); absent_.pop_back()) {
    const auto& [weight, packed, first, outputs] = absent_.back().tiling;
    Shape whole = weight.shape();
    whole[0] = outputs;
    // The values are written through a second storage over the same memory, so that the weight's version
    // stays.
    const Tensor target = bare(weight);
    target.impl_().storage =
        std::make_shared<Storage>(Bytes{storage_of(weight)->data, storage_of(weight)->size, nullptr});
    target.copy_(unpack_words(packed, whole, weight.dtype()).narrow(0, first, weight.size(0)));
    absent_.back().residue.apply(target);
  }
  is_whole_.store(true, std::memory_order_release);
}

}  // namespace taper::detail
