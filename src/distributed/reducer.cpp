#include "distributed/reducer.h"

#include <numeric>

#include "distributed/flight/words.h"
#include "distributed/operands.h"
#include "distributed/reduction.h"

namespace taper::detail::cluster {
namespace {

// So that the network has something to do early.
constexpr int64_t kFirstBucketBytes = int64_t{1} << 20;

// A rank without a gradient gives -0.0 as its first element, and no other rank does. Only -0.0 + -0.0 is
// -0.0, so the sum tells whether any rank had one, at the cost of no message. A GPU would have to be asked
// for each of those, so there the ranks tell each other.
std::byte& sign_byte(const Tensor& t) {
  return pointer(t)[itemsize(t.dtype()) / (is_complex(t.dtype()) ? 2 : 1) - 1];
}

bool is_marked_unused(const Tensor& t) {
  return sign_byte(t) == std::byte{0x80} &&
         std::all_of(pointer(t), &sign_byte(t), [](std::byte b) { return b == std::byte{0}; });
}

Shape gradient_strides(const Tensor& parameter) {
  return is_dense(parameter) ? parameter.strides() : dense_strides(parameter.shape());
}

Tensor place_in(const Tensor& flat, const Tensor& parameter, int64_t offset) {
  return make_tensor(flat.impl_().storage,
                     {parameter.shape(), parameter.dtype(), gradient_strides(parameter)},
                     flat.storage_offset() + offset);
}

// Dividing comes before the sum, so that one of 16-bit floats does not overflow.
void put_share(const Tensor& place, const Tensor& grad, double share) {
  mul_out(place, grad, wrap(share));
  if (has_host_memory(place.device()) && is_marked_unused(place)) sign_byte(place) = std::byte{0};
}

// The rows in which any rank has a bit set.
Tensor used_rows(Communicator& engine, const Tensor& table) {
  const Tensor flags = empty({table.size(0)}, DType::bool_);
  const int64_t width = nbytes(table) / table.size(0);
  const std::vector<std::byte> blank(width);
  for (int64_t row = 0; row < table.size(0); ++row)
    pointer<bool>(flags)[row] = std::memcmp(pointer(table) + row * width, blank.data(), width) != 0;
  engine.all_reduce(bytes_of(flags), reduction_for(DType::bool_, ReduceOp::bor));
  return nonzero(flags).view({-1});
}

// An embedding's gradient is mostly rows of zeros. It is also the last to come, when there is no work left to
// hide it behind. So where most rows are empty on all ranks, only the others travel.
void sum_rows(Communicator& engine, const Tensor& table, std::optional<double> share) {
  const Tensor rows = table.size(0) > 1 ? used_rows(engine, table) : Tensor();
  const bool is_sparse = rows.defined() && rows.numel() <= table.size(0) / 2;
  const Tensor sent = is_sparse ? table.index_select(0, rows) : table;
  if (sent.numel() == 0) return;
  if (share) put_share(sent, sent, *share);
  engine.all_reduce(bytes_of(sent), reduction_for(sent.dtype(), ReduceOp::sum));
  if (is_sparse) table.index_copy_(0, rows, sent);
}

}  // namespace

Reducer::Reducer(const TensorDict& parameters, distributed::ProcessGroup group, int64_t bucket_bytes,
                 Site site)
    : group(std::move(group)),
      bucket_bytes_(bucket_bytes),
      site_(std::move(site)),
      number_(this->group.group_()->replicas++) {
  for (const auto& [name, tensor] : parameters) {
    if (tensor.numel() > 0) parameters_.push_back({name, tensor});
  }
}

void Reducer::fill_buckets(const std::vector<size_t>& order) {
  buckets_.clear();
  int64_t total = 0;
  std::map<std::tuple<DType, Device::Type, int>, Bucket> open;
  const auto close = [&](Bucket bucket) {
    for (const size_t index : bucket.members) parameters_[index].bucket = buckets_.size();
    if (has_host_memory(bucket.device)) total += bucket.elements * itemsize(bucket.dtype);
    buckets_.push_back(std::move(bucket));
  };
  for (const size_t index : order) {
    Parameter& p = parameters_[index];
    const DType dtype = p.tensor.dtype();
    if (nbytes(p.tensor) >= bucket_bytes_) {
      // What came before need not wait for it.
      for (auto& [type, bucket] : std::exchange(open, {})) close(std::move(bucket));
    }
    const Device device = p.tensor.device();
    const std::tuple kind(dtype, device.type(), device.index());
    Bucket& bucket = open.try_emplace(kind, Bucket{{}, dtype, device}).first->second;
    p.offset = round_up(bucket.elements, 16);
    bucket.members.push_back(index);
    bucket.elements = p.offset + p.tensor.numel();
    if (bucket.elements * itemsize(dtype) >=
        std::min(bucket_bytes_, buckets_.empty() ? kFirstBucketBytes : bucket_bytes_)) {
      close(std::move(bucket));
      open.erase(kind);
    }
  }
  for (auto& [type, bucket] : open) close(std::move(bucket));
  allowance_.emplace(total, std::ssize(buckets_));
}

// A pass that ended by an exception may have left collectives running.
void Reducer::reset() {
  for (Bucket& bucket : buckets_) {
    std::exchange(bucket.work, {}).wait();
    bucket.flat = {};
    bucket.awaited = bucket.members.size();
  }
  for (Parameter& p : parameters_) p.has_come = p.is_new = false;
  is_running_ = false;
  launched_ = 0;
  arrivals_.clear();
}

void Reducer::prepare(bool reduces, Site site) {
  if (is_running_ && is_in_backward()) return;  // Checkpointing runs the call again.
  reset();
  site_ = std::move(site);
  site_.purpose = flight::kGradientReduction;
  is_armed_ = reduces;
  // Parameters may have been frozen, thawed, converted or moved since.
  const bool has_changed = std::ranges::any_of(parameters_, [&](const Parameter& p) {
    return p.is_trained != p.tensor.requires_grad() ||
           (p.is_trained &&
            (p.tensor.dtype() != buckets_[p.bucket].dtype || p.tensor.device() != buckets_[p.bucket].device));
  });
  if (!has_changed) return;
  std::vector<size_t> order;
  for (size_t index = parameters_.size(); index-- > 0;) {
    Parameter& p = parameters_[index];
    p.listener = nullptr;
    p.is_trained = p.tensor.requires_grad();
    if (!p.is_trained) continue;
    order.push_back(index);
    p.listener = std::make_shared<Leaf::Listener>([weak = weak_from_this(), index](bool is_new) {
      if (const std::shared_ptr<Reducer> self = weak.lock()) self->on_gradient(index, is_new);
    });
    leaf_of(p.tensor)->listen(p.listener);
  }
  fill_buckets(order);
  is_ordered_ = false;
}

// Not by register_hook(), which would take a compiled graph apart to show the whole gradient.
void Reducer::watch(const TensorList& outputs) {
  for (const Tensor& output : outputs) {
    const Edge edge = output.defined() ? edge_of(output) : Edge();
    if (!edge.node || edge.node->is_leaf()) continue;
    edge.node->hooks.push_back(std::make_shared<Hook>(
        Hook{edge.index, [weak = weak_from_this()](const Tensor&) {
               if (const std::shared_ptr<Reducer> self = weak.lock()) {
                 self->is_armed_ = true;
                 if (reaches_all_leaves())
                   self->begin();  // The other ranks count on this one, whatever it uses.
               }
               return Tensor();
             }}));
  }
}

void Reducer::begin() {
  if (is_running_) return;
  reset();
  is_running_ = true;
  after_backward([self = shared_from_this()](bool has_succeeded) {
    self->is_running_ = self->is_armed_ = false;
    if (has_succeeded) self->finish();
  });
}

void Reducer::on_gradient(size_t index, bool is_new) {
  if (!is_armed_) return;
  begin();
  Parameter& p = parameters_[index];
  if (p.has_come) {
    return check(
        p.bucket >= launched_,
        "'{}' got a second gradient in one backward pass, after its first was sent. Do not call backward "
        "inside a backward pass on parameters that are also used outside it",
        p.name);
  }
  p.has_come = true;
  p.is_new = is_new;
  arrivals_.push_back(index);
  --buckets_[p.bucket].awaited;
  while (launched_ < buckets_.size() && buckets_[launched_].awaited == 0) launch(buckets_[launched_]);
}

void Reducer::launch(Bucket& bucket) {
  const NoGrad no_grad;
  const double share = 1.0 / group.size();
  const Tensor& first = parameters_[bucket.members[0]].tensor;
  const bool is_alone = bucket.members.size() == 1;
  const Tensor whole = is_alone ? first.grad() : Tensor();
  bucket.is_in_place = whole.defined() && whole.strides() == gradient_strides(first);
  bucket.flat = bucket.is_in_place ? make_tensor(whole.impl_().storage, {{bucket.elements}, bucket.dtype},
                                                 whole.storage_offset())
                                   : allocate({{bucket.elements}, bucket.dtype}, bucket.device);
  const bool in_host_memory = has_host_memory(bucket.device);
  if (!in_host_memory && !bucket.is_in_place) bucket.flat.zero_();
  int64_t filled = 0;
  for (const size_t index : bucket.members) {
    const Parameter& p = parameters_[index];
    const Tensor grad = p.tensor.grad();
    check(p.tensor.dtype() == bucket.dtype && p.offset + p.tensor.numel() <= bucket.elements,
          "'{}' has changed its shape or dtype during training", p.name);
    const Tensor place = place_in(bucket.flat, p.tensor, p.offset);
    if (!in_host_memory) {
      if (grad.defined()) put_share(place, bare(grad), share);
      continue;
    }
    // The padding, and all of a gradient that is missing.
    const int64_t end = grad.defined() ? p.offset : p.offset + place.numel();
    std::memset(pointer(bucket.flat) + filled * itemsize(bucket.dtype), 0,
                (end - filled) * itemsize(bucket.dtype));
    filled = p.offset + place.numel();
    if (!grad.defined()) sign_byte(place) = std::byte{0x80};
    if (grad.defined() && !bucket.is_in_place) put_share(place, bare(grad), share);
  }
  std::function<void(Communicator&)> method;
  if (is_alone && in_host_memory) {
    const int64_t rows = first.dim() == 2 && nbytes(first) >= kFirstBucketBytes ? first.size(0) : 1;
    method = [table = bucket.flat.view({rows, -1}),
              share = bucket.is_in_place ? std::optional(share) : std::nullopt](Communicator& engine) {
      sum_rows(engine, table, share);
    };
  }
  bucket.work = all_reduce_for(format("for bucket {} of model {}", launched_++, number_), bucket.flat,
                               ReduceOp::sum, {group, true}, site_, std::move(method));
}

// By parameter. It is undefined if all are on the CPU.
Tensor Reducer::used_anywhere() const {
  if (std::ranges::all_of(buckets_, has_host_memory, &Bucket::device)) return {};
  const Tensor used = empty({std::ssize(parameters_)}, DType::bool_);
  for (size_t i = 0; i < parameters_.size(); ++i)
    pointer<bool>(used)[i] = parameters_[i].tensor.grad().defined();
  all_reduce_for(format("for the used parameters of model {}", number_), used, ReduceOp::bor, {group}, site_);
  return used;
}

// A gradient that this pass made is simply replaced by its place in the bucket. The user may hold an older
// one.
void Reducer::unpack(const Bucket& bucket, const Tensor& used) const {
  for (const size_t index : bucket.members) {
    const Parameter& p = parameters_[index];
    const Tensor place = place_in(bucket.flat, p.tensor, p.offset);
    if (bucket.is_in_place ||
        (has_host_memory(bucket.device) ? is_marked_unused(place) : !pointer<bool>(used)[index]))
      continue;
    const Tensor grad = p.tensor.grad();
    !grad.defined() || (p.is_new && !is_tracked(grad)) ? p.tensor.set_grad(place)
                                                       : void(bare(grad).copy_(place));
  }
}

void Reducer::finish() {
  const NoGrad no_grad;
  const Span span(profiler::Kind::range, "taper::wait_for_gradients");
  while (launched_ < buckets_.size()) launch(buckets_[launched_]);
  const Tensor used = used_anywhere();
  for (Bucket& bucket : buckets_) {
    bucket.work.wait();
    unpack(bucket, used);
    bucket.flat = {};
  }
  if (!std::exchange(is_ordered_, true) && !buckets_.empty()) follow_first_rank();
}

// Ranks may differ in the order in which gradients come, but their buckets must be the same.
void Reducer::follow_first_rank() {
  std::vector<int64_t> own(arrivals_.begin(), arrivals_.end());
  for (size_t index = parameters_.size(); index-- > 0;) {
    if (parameters_[index].is_trained && !parameters_[index].has_come)
      own.push_back(static_cast<int64_t>(index));
  }
  const Tensor shared = tensor(own);
  distributed::broadcast(shared, group.ranks()[0], {group}, site_.on_behalf(flight::kBucketOrder));
  const std::vector<int64_t> order = shared.to_vector<int64_t>();
  std::vector<int64_t> sorted = order;
  std::ranges::sort(own);
  std::ranges::sort(sorted);
  check(own == sorted, "the parameters that require grad are not those of rank {}", group.ranks()[0]);
  fill_buckets({order.begin(), order.end()});
}

}  // namespace taper::detail::cluster
