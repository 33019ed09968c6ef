#include "distributed/reducer.h"

#include <numeric>

#include "distributed/collectives/operands.h"
#include "distributed/collectives/reduction.h"
#include "distributed/flight/common.h"

namespace taper::detail::cluster {
namespace {

// The first bucket is small, so that communication starts early in the backward pass.
constexpr int64_t kFirstBucketBytes = int64_t{1} << 20;

// A rank that has no gradient for a parameter sends -0.0 as its first element, and no other rank does. A sum
// is -0.0 only if all its terms are, so the result tells whether any rank had a gradient, with no extra
// message. Reading that element from a GPU would synchronize for each parameter, so GPUs use used_anywhere()
// instead.
//
// Returns the byte that holds the sign of the first element, or of its real part.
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

// Returns the view of a bucket that holds a parameter's gradient.
Tensor bucket_view(const Tensor& flat, const Tensor& parameter, int64_t offset) {
  return make_tensor(flat.impl_().storage,
                     {parameter.shape(), parameter.dtype(), gradient_strides(parameter)},
                     flat.storage_offset() + offset);
}

// Writes grad * scale into the bucket. Scaling comes before the sum, so that a sum of 16-bit floats does not
// overflow. A first element of -0.0 becomes 0.0, so that the gradient does not look unused.
void write_scaled(const Tensor& slot, const Tensor& grad, double scale) {
  mul_out(slot, grad, wrap(scale));
  if (has_host_memory(slot.device()) && is_marked_unused(slot)) sign_byte(slot) = std::byte{0};
}

// Returns the indices of the rows in which some rank has a nonzero bit.
Tensor used_rows(Communicator& communicator, const Tensor& table) {
  const Tensor flags = empty({table.size(0)}, DType::bool_);
  const int64_t width = nbytes(table) / table.size(0);
  const std::vector<std::byte> zero_row(width);
  for (int64_t row = 0; row < table.size(0); ++row)
    pointer<bool>(flags)[row] = std::memcmp(pointer(table) + row * width, zero_row.data(), width) != 0;
  communicator.all_reduce(bytes_of(flags), reduction_for(DType::bool_, ReduceOp::bor));
  return nonzero(flags).view({-1});
}

// An all-reduce that skips empty rows. An embedding's gradient is mostly rows of zeros, and it arrives last,
// when no computation is left to overlap with. So if at least half of the rows are zero on all ranks, only
// the others are sent.
void sum_rows(Communicator& communicator, const Tensor& table, std::optional<double> scale) {
  const Tensor rows = table.size(0) > 1 ? used_rows(communicator, table) : Tensor();
  const bool is_sparse = rows.defined() && rows.numel() <= table.size(0) / 2;
  const Tensor sent = is_sparse ? table.index_select(0, rows) : table;
  if (sent.numel() == 0) return;
  if (scale) write_scaled(sent, sent, *scale);
  communicator.all_reduce(bytes_of(sent), reduction_for(sent.dtype(), ReduceOp::sum));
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

void Reducer::assign_buckets(const std::vector<size_t>& order) {
  buckets_.clear();
  int64_t total = 0;
  // A bucket holds one dtype on one device, so several can be open at a time.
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
      // A large parameter gets its own bucket, so that earlier gradients need not wait for it.
      for (auto& [type, bucket] : std::exchange(open, {})) close(std::move(bucket));
    }
    const Device device = p.tensor.device();
    const std::tuple kind(dtype, device.type(), device.index());
    Bucket& bucket = open.try_emplace(kind, Bucket{{}, dtype, device}).first->second;
    p.offset = round_up(bucket.elements, 16);
    bucket.members.push_back(index);
    bucket.elements = p.offset + p.tensor.numel();
    const int64_t capacity = buckets_.empty() ? std::min(bucket_bytes_, kFirstBucketBytes) : bucket_bytes_;
    if (bucket.elements * itemsize(dtype) >= capacity) {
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
    bucket.pending = bucket.members.size();
  }
  for (Parameter& p : parameters_) {
    p.has_arrived = false;
    p.is_new = false;
  }
  is_running_ = false;
  launched_ = 0;
  arrivals_.clear();
}

void Reducer::prepare(bool reduces, Site site) {
  if (is_running_ && is_in_backward()) return;  // Activation checkpointing is repeating the forward pass.
  reset();
  site_ = std::move(site);
  site_.purpose = flight::kGradientReduction;
  is_armed_ = reduces;
  // Parameters may have been frozen, unfrozen, converted or moved since the last pass.
  const bool has_changed = std::ranges::any_of(parameters_, [&](const Parameter& p) {
    return p.is_trained != p.tensor.requires_grad() ||
           (p.is_trained &&
            (p.tensor.dtype() != buckets_[p.bucket].dtype || p.tensor.device() != buckets_[p.bucket].device));
  });
  if (!has_changed) return;
  // Until a pass has been measured, gradients are expected in the reverse order of the parameters.
  std::vector<size_t> order;
  for (size_t index = parameters_.size(); index-- > 0;) {
    Parameter& p = parameters_[index];
    p.listener = nullptr;
    p.is_trained = p.tensor.requires_grad();
    if (!p.is_trained) continue;
    order.push_back(index);
    p.listener = std::make_shared<AccumulateGrad::Listener>([weak = weak_from_this(), index](bool is_new) {
      if (const std::shared_ptr<Reducer> self = weak.lock()) self->on_gradient(index, is_new);
    });
    leaf_of(p.tensor)->listen(p.listener);
  }
  assign_buckets(order);
  is_ordered_ = false;
}

// This does not use register_hook(), which would split a compiled graph in order to show the whole gradient.
void Reducer::watch(const TensorList& outputs) {
  for (const Tensor& output : outputs) {
    const Edge edge = output.defined() ? edge_of(output) : Edge();
    if (!edge.node || edge.node->is_leaf()) continue;
    const auto arm = [weak = weak_from_this()](const Tensor&) {
      if (const std::shared_ptr<Reducer> self = weak.lock()) {
        self->is_armed_ = true;
        // The other ranks wait for this rank's buckets, even if no parameter gets a gradient here.
        if (reaches_all_leaves()) self->begin();
      }
      return Tensor();
    };
    edge.node->hooks.push_back(std::make_shared<Hook>(Hook{edge.index, arm}));
  }
}

void Reducer::shadow(Site site) {
  for (const Parameter& p : parameters_) p.tensor.set_grad({});
  prepare(false, std::move(site));
  reset();
  finish();
}

TensorList Reducer::parameters() const {
  TensorList tensors;
  for (const Parameter& p : parameters_) tensors.push_back(p.tensor);
  return tensors;
}

void Reducer::begin() {
  if (is_running_) return;
  reset();
  is_running_ = true;
  after_backward([self = shared_from_this()](bool has_succeeded) {
    self->is_running_ = false;
    self->is_armed_ = false;
    if (has_succeeded) self->finish();
  });
}

void Reducer::on_gradient(size_t index, bool is_new) {
  if (!is_armed_) return;
  begin();
  Parameter& p = parameters_[index];
  if (p.has_arrived) {
    return check(
        p.bucket >= launched_,
        "'{}' got a second gradient in one backward pass, after its first was sent. Do not call backward "
        "inside a backward pass on parameters that are also used outside it",
        p.name);
  }
  p.has_arrived = true;
  p.is_new = is_new;
  arrivals_.push_back(index);
  --buckets_[p.bucket].pending;
  while (launched_ < buckets_.size() && buckets_[launched_].pending == 0) launch(buckets_[launched_]);
}

void Reducer::launch(Bucket& bucket) {
  const NoGrad no_grad;
  const double scale = 1.0 / (join && !join->divides_by_group_size ? join->active_ranks : group.size());
  const Tensor& first = parameters_[bucket.members[0]].tensor;
  const bool is_alone = bucket.members.size() == 1;
  const Tensor own_grad = is_alone ? first.grad() : Tensor();
  bucket.is_in_place = own_grad.defined() && own_grad.strides() == gradient_strides(first);
  bucket.flat = bucket.is_in_place ? make_tensor(own_grad.impl_().storage, {{bucket.elements}, bucket.dtype},
                                                 own_grad.storage_offset())
                                   : allocate({{bucket.elements}, bucket.dtype}, bucket.device);
  const bool in_host_memory = has_host_memory(bucket.device);
  if (!in_host_memory && !bucket.is_in_place) bucket.flat.zero_();
  int64_t filled = 0;
  for (const size_t index : bucket.members) {
    const Parameter& p = parameters_[index];
    const Tensor grad = p.tensor.grad();
    check(p.tensor.dtype() == bucket.dtype && p.offset + p.tensor.numel() <= bucket.elements,
          "'{}' has changed its shape or dtype during training", p.name);
    const Tensor slot = bucket_view(bucket.flat, p.tensor, p.offset);
    if (!in_host_memory) {
      if (grad.defined()) write_scaled(slot, bare(grad), scale);
      continue;
    }
    // Zero the padding before this gradient, and the gradient's own elements if it is missing.
    const int64_t end = grad.defined() ? p.offset : p.offset + slot.numel();
    std::memset(pointer(bucket.flat) + filled * itemsize(bucket.dtype), 0,
                (end - filled) * itemsize(bucket.dtype));
    filled = p.offset + slot.numel();
    if (!grad.defined()) sign_byte(slot) = std::byte{0x80};
    if (grad.defined() && !bucket.is_in_place) write_scaled(slot, bare(grad), scale);
  }
  // A bucket of one gradient may be an embedding's. If it is reduced in place, sum_rows() also scales it.
  std::function<void(Communicator&)> method;
  if (is_alone && in_host_memory) {
    const int64_t rows = first.dim() == 2 && nbytes(first) >= kFirstBucketBytes ? first.size(0) : 1;
    method = [table = bucket.flat.view({rows, -1}),
              scale = bucket.is_in_place ? std::optional(scale) : std::nullopt](Communicator& communicator) {
      sum_rows(communicator, table, scale);
    };
  }
  bucket.work = all_reduce_for(format("for bucket {} of model {}", launched_++, number_), bucket.flat,
                               ReduceOp::sum, {group, true}, site_, std::move(method));
}

Tensor Reducer::used_anywhere() const {
  if (std::ranges::all_of(buckets_, has_host_memory, &Bucket::device)) return {};
  const Tensor used = empty({std::ssize(parameters_)}, DType::bool_);
  for (size_t i = 0; i < parameters_.size(); ++i)
    pointer<bool>(used)[i] = parameters_[i].tensor.grad().defined();
  all_reduce_for(format("for the used parameters of model {}", number_), used, ReduceOp::bor, {group}, site_);
  return used;
}

// A gradient that this pass created is replaced by a view of the bucket. An older gradient is copied into,
// because the user may hold a reference to it.
void Reducer::unpack(const Bucket& bucket, const Tensor& used) const {
  for (const size_t index : bucket.members) {
    const Parameter& p = parameters_[index];
    const Tensor slot = bucket_view(bucket.flat, p.tensor, p.offset);
    if (bucket.is_in_place) continue;
    const bool is_unused =
        has_host_memory(bucket.device) ? is_marked_unused(slot) : !pointer<bool>(used)[index];
    if (is_unused) continue;
    const Tensor grad = p.tensor.grad();
    if (!grad.defined() || (p.is_new && !is_tracked(grad))) {
      p.tensor.set_grad(slot);
    } else {
      bare(grad).copy_(slot);
    }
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
  const bool was_ordered = std::exchange(is_ordered_, true);
  if (!was_ordered && !buckets_.empty()) rebuild_buckets();
}

// Gradients may arrive in another order on each rank, but all ranks must have the same buckets.
void Reducer::rebuild_buckets() {
  std::vector<int64_t> own(arrivals_.begin(), arrivals_.end());
  for (size_t index = parameters_.size(); index-- > 0;) {
    if (parameters_[index].is_trained && !parameters_[index].has_arrived)
      own.push_back(static_cast<int64_t>(index));
  }
  const Tensor shared = tensor(own);
  distributed::broadcast(shared, group.ranks()[0], {group}, site_.on_behalf(flight::kBucketOrder));
  const std::vector<int64_t> order = shared.to_vector<int64_t>();
  std::vector<int64_t> sorted = order;
  std::ranges::sort(own);
  std::ranges::sort(sorted);
  check(own == sorted, "the parameters that require grad are not those of rank {}", group.ranks()[0]);
  assign_buckets({order.begin(), order.end()});
}

}  // namespace taper::detail::cluster
