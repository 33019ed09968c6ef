// Collectives on strings, and on many tensors at once.
#include "distributed/collectives/collectives.h"
#include "distributed/collectives/operands.h"

namespace taper::detail::cluster {
namespace {

// A tensor of at least this size is worth a collective of its own.
constexpr int64_t kUncoalescedBytes = int64_t{1} << 20;
// Smaller tensors are packed into buckets of about this size.
constexpr int64_t kCoalescedBucketBytes = int64_t{32} << 20;

// Broadcasts the tensors as one buffer, in which each starts at a multiple of 16 bytes.
void broadcast_bucket(const TensorList& tensors, int source, bool if_changed,
                      const distributed::ProcessGroup& group, const Site& site) {
  const bool is_source = group.rank() == source;
  std::vector<int64_t> offsets{0};
  for (const Tensor& t : tensors) offsets.push_back(offsets.back() + round_up(nbytes(t), 16));
  const Tensor flat = allocate({{offsets.back()}, DType::uint8}, tensors[0].device()).zero_();
  const auto piece = [&](size_t i) {
    return make_tensor(flat.impl_().storage, {tensors[i].shape(), tensors[i].dtype()},
                       offsets[i] / itemsize(tensors[i].dtype()));
  };
  if (is_source || if_changed) {
    for (size_t i = 0; i < tensors.size(); ++i) piece(i).copy_(tensors[i]);
  }
  const Tensor before = if_changed && !is_source ? contiguous_copy(flat, {}) : Tensor();
  distributed::broadcast(flat, group.ranks()[source], {group}, site);
  const Tensor after = before.defined() ? contiguous_on(flat, {}) : Tensor();
  if (is_source) return;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool is_unchanged = if_changed && std::memcmp(pointer(before) + offsets[i],
                                                        pointer(after) + offsets[i], nbytes(tensors[i])) == 0;
    if (!is_unchanged) tensors[i].copy_(piece(i));
  }
}

}  // namespace

std::vector<std::string> all_gather_strings(const std::string& text, const distributed::ProcessGroup& group,
                                            const Site& site) {
  const EagerScope eagerly;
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

void broadcast_coalesced(const TensorList& tensors, const std::vector<int>& sources, bool if_changed,
                         const distributed::ProcessGroup& group, const Site& site) {
  if (group.size() == 1) return;
  const EagerScope eagerly;
  const NoGrad no_grad;
  std::vector<distributed::Work> works;
  // The open bucket of each source, with its size in bytes.
  std::map<int, std::pair<TensorList, int64_t>> buckets;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor t = operand(tensors[i], false);
    if (t.numel() == 0) continue;
    if (!if_changed && nbytes(t) >= kUncoalescedBytes) {
      works.push_back(distributed::broadcast(t, group.ranks()[sources[i]], {group, true}, site));
      continue;
    }
    auto& [bucket, bytes] = buckets[sources[i]];
    bucket.push_back(t);
    bytes += nbytes(t);
    if (bytes >= kCoalescedBucketBytes) {
      broadcast_bucket(bucket, sources[i], if_changed, group, site);
      buckets.erase(sources[i]);
    }
  }
  for (const auto& [source, bucket] : buckets)
    broadcast_bucket(bucket.first, source, if_changed, group, site);
  for (const distributed::Work& work : works) work.wait();
}

}  // namespace taper::detail::cluster
