// Collectives on texts, and on many tensors at once.
#include "distributed/collectives.h"
#include "distributed/operands.h"

namespace taper::detail::cluster {
namespace {

// A tensor of this size repays a collective of its own.
constexpr int64_t kAloneBytes = int64_t{1} << 20, kBundleBytes = int64_t{32} << 20;

void broadcast_bundle(const TensorList& tensors, int source, bool if_changed,
                      const distributed::ProcessGroup& group, const Site& site) {
  const bool is_source = group.rank() == source;
  std::vector<int64_t> offsets{0};
  for (const Tensor& t : tensors) offsets.push_back(offsets.back() + round_up(nbytes(t), 16));
  const Tensor flat = allocate({{offsets.back()}, DType::uint8}, tensors[0].device()).zero_();
  const auto piece = [&](size_t i) {
    return make_tensor(flat.impl_().storage, {tensors[i].shape(), tensors[i].dtype()},
                       offsets[i] / itemsize(tensors[i].dtype()));
  };
  for (size_t i = 0; (is_source || if_changed) && i < tensors.size(); ++i) piece(i).copy_(tensors[i]);
  const Tensor before = if_changed && !is_source ? flat_copy(flat, {}) : Tensor();
  distributed::broadcast(flat, group.ranks()[source], {group}, site);
  const Tensor after = before.defined() ? flat_on(flat, {}) : Tensor();
  for (size_t i = 0; !is_source && i < tensors.size(); ++i) {
    if (!if_changed ||
        std::memcmp(pointer(before) + offsets[i], pointer(after) + offsets[i], nbytes(tensors[i])) != 0)
      tensors[i].copy_(piece(i));
  }
}

}  // namespace

std::vector<std::string> gather_texts(const std::string& text, const distributed::ProcessGroup& group,
                                      const Site& site) {
  const Eagerly eagerly;
  const Tensor lengths = empty({group.size()}, DType::int64);
  distributed::all_gather_single(lengths, tensor<int64_t>({std::ssize(text)}), {group}, site);
  const std::vector<int64_t> sizes = lengths.to_vector<int64_t>();
  const int64_t longest = std::ranges::max(sizes);
  if (longest == 0) return std::vector<std::string>(sizes.size());
  const Tensor own = zeros({longest}, DType::uint8);
  const Tensor all = empty({group.size(), longest}, DType::uint8);
  text.copy(pointer<char>(own), text.size());
  distributed::all_gather_single(all, own, {group}, site);
  std::vector<std::string> texts;
  for (const int64_t size : sizes) texts.emplace_back(pointer<char>(all) + std::ssize(texts) * longest, size);
  return texts;
}

void broadcast_all(const TensorList& tensors, const std::vector<int>& sources, bool if_changed,
                   const distributed::ProcessGroup& group, const Site& site) {
  if (group.size() == 1) return;
  const Eagerly eagerly;
  const NoGrad no_grad;
  std::vector<distributed::Work> works;
  std::map<int, std::pair<TensorList, int64_t>> bundles;  // By source, each with its bytes.
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor t = operand(tensors[i], false);
    if (t.numel() == 0) continue;
    if (!if_changed && nbytes(t) >= kAloneBytes) {
      works.push_back(distributed::broadcast(t, group.ranks()[sources[i]], {group, true}, site));
      continue;
    }
    auto& [bundle, bytes] = bundles[sources[i]];
    bundle.push_back(t);
    bytes += nbytes(t);
    if (bytes >= kBundleBytes) {
      broadcast_bundle(bundle, sources[i], if_changed, group, site);
      bundles.erase(sources[i]);
    }
  }
  for (const auto& [source, bundle] : bundles)
    broadcast_bundle(bundle.first, source, if_changed, group, site);
  for (const distributed::Work& work : works) work.wait();
}

}  // namespace taper::detail::cluster
