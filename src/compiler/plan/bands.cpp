#include "compiler/plan/bands.h"

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "base/machine.h"
#include "base/text.h"
#include "core/fused/conv_params.h"
#include "core/fused/fused_program.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// Each band reads all the weights, so it has about as many rows as share one pass over a weight in a matmul.
constexpr int64_t kBandRows = 264;
constexpr int64_t kMinRowsOfThread = 300;
// A band of wider rows would leave the cache anyway.
constexpr int64_t kMaxWrittenRowBytes = 16 << 10;
constexpr size_t kMaxChainCalls = 16;
// Bands start at multiples of this, which the heights of the matmuls' tiles divide.
constexpr int64_t kRowMultiple = 30;

// Bands pay when the values that a thread hands on from call to call take more bytes than this. Below it they
// stay in that thread's share of the caches anyway, and bands cost 2% to 3%.
int64_t min_handed_bytes() {
  const char* const text = std::getenv("TAPER_BAND_BYTES");
  if (!text || *text == '\0') return 3 * l2_cache_bytes();
  const std::optional<int64_t> bytes = parse_decimal<int64_t>(text);
  check(bytes && *bytes >= 0, "TAPER_BAND_BYTES is '{}', but must be a number of bytes", text);
  return *bytes;
}

const Value& argument(const Call& call, std::string_view name) { return call.arguments[call.op->find(name)]; }

bool is_pointwise_convolution(const Call& call) {
  const auto& conv = argument(call, "conv").get<ConvParams>();
  const Shape weight = argument(call, "weight_shape").as<Shape>();
  const auto all_are = [](const Shape& list, int64_t value) {
    return std::ranges::count(list, value) == list.size();
  };
  return conv.groups == 1 && all_are(weight.slice(2, weight.size()), 1) && all_are(conv.stride, 1) &&
         all_are(conv.padding, 0);
}

// Returns the dimension of the call's first result along which its rows run, if it treats each row alone.
std::optional<int64_t> column_dim(const Call& call) {
  if (call.results.empty() || call.results[0].dim() < 2) return std::nullopt;
  const Tensor& result = call.results[0];
  const int64_t last = result.dim() - 1;
  const Op* const op = call.op;
  if (op == &op_packed_linear::op) return last;
  if (op == &op_low_precision_matmul::op && argument(call, "weight_shape").as<Shape>().size() == 2)
    return last;
  if (op == &op_packed_convolution::op || op == &op_low_precision_matmul::op)
    return is_pointwise_convolution(call) ? std::optional<int64_t>(1) : std::nullopt;
  if (op == &op_native_layer_norm::op || op == &op_rms_norm::op)
    return argument(call, "normalized_shape").as<Shape>().size() == 1 ? std::optional(last) : std::nullopt;
  if (op != &op_fused::op) return std::nullopt;
  const bool is_channels_last = result.size(1) > 1 && result.stride(1) == 1;
  return is_channels_last && !argument(call, "program").get<FusedProgram>().has_reduction() ? 1 : last;
}

// How a call reads or writes one tensor.
struct Access {
  Region* region() const { return region_of(tensor); }
  // Whether row i lies inside the i-th `row_bytes` of the region, where no other row of any such access does.
  bool has_own_stripes() const {
    const int64_t item = itemsize(tensor.dtype());
    return row_bytes > 0 &&
           (tensor.storage_offset() + (tensor.size(dim) - 1) * tensor.stride(dim) + 1) * item <= row_bytes;
  }

  Tensor tensor;
  bool writes;
  int64_t dim = -1;       // The dimension of the columns. It is -1 for a weight.
  int64_t row_bytes = 0;  // The distance between two rows. It is 0 if all rows are the same.
};

// A call whose tensors are views that have all their rows along one dimension.
struct RowCall {
  size_t index;  // In the trace.
  Call call;
  int64_t rows;
  std::vector<Access> accesses;
};

int64_t row_dim(int64_t column_dim) { return column_dim == 0 ? 1 : 0; }

// Views `t`, which broadcasts to `shape`, with its rows along one dimension. They must be evenly spaced.
std::optional<Access> view_rows(const Tensor& t, const Shape& shape, int64_t dim, bool writes) {
  Geometry view(t);
  while (view.shape.size() < shape.size()) view.insert(0, 1, 0);
  std::optional<int64_t> stride;
  int64_t rows = 1;
  for (int64_t d = shape.size() - 1; d >= 0; --d) {
    if (d == dim || shape[d] == 1) continue;
    const int64_t step = view.shape[d] == 1 ? 0 : view.strides[d];
    if (!stride) stride = step;
    if (step != *stride * rows) return std::nullopt;
    rows *= shape[d];
  }
  for (int64_t d = 0; d < shape.size(); ++d) {
    if (d == dim) continue;
    view.shape[d] = d == row_dim(dim) && stride != 0 ? rows : 1;
    view.strides[d] = stride.value_or(0);
  }
  return Access{make_view(view), writes, dim, stride.value_or(0) * itemsize(t.dtype())};
}

std::optional<RowCall> as_row_call(const Trace& trace, size_t index) {
  const Call& call = trace.calls[index];
  const std::optional<int64_t> dim = column_dim(call);
  if (!dim || call.results[0].numel() < kMinRowsOfThread * std::max<int64_t>(call.results[0].size(*dim), 1))
    return std::nullopt;
  const Shape shape = call.results[0].shape();
  RowCall found{index, call, product(shape) / shape[*dim], {}};
  bool is_viewed = true;
  const auto view = [&](Tensor& t, bool writes) {
    const std::optional<Access> access = t.numel() > 0 ? view_rows(t, shape, *dim, writes) : std::nullopt;
    // Two of a plan's inputs may be the same memory.
    is_viewed = is_viewed && access &&
                (!writes || (access->has_own_stripes() && access->region()->kind != Region::Kind::input));
    if (access) t = found.accesses.emplace_back(*access).tensor;
  };
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const std::string_view name = call.op->parameters[i].name;
    const bool has_rows = name == "input" || name == "inputs" || name == "operands";
    for_tensors(found.call.arguments[i], [&](Tensor& t) {
      if (has_rows)
        view(t, false);
      else
        found.accesses.push_back({t, false});
    });
  }
  for (Tensor& t : found.call.results) view(t, true);
  return is_viewed ? std::optional(std::move(found)) : std::nullopt;
}

// Whether two bands can make these accesses in any order.
bool are_independent(const Access& a, const Access& b) {
  if (a.region() != b.region() || (!a.writes && !b.writes)) return true;
  return a.row_bytes == b.row_bytes && a.has_own_stripes() && b.has_own_stripes();
}

int64_t written_row_bytes(const RowCall& call) {
  int64_t bytes = 0;
  for (const Access& access : call.accesses)
    bytes += access.writes ? access.tensor.size(access.dim) * itemsize(access.tensor.dtype()) : 0;
  return bytes;
}

}  // namespace

// Gathers row calls for as long as they can share bands.
class ChainFinder {
 public:
  explicit ChainFinder(Trace& trace) {
    size_t position = 0;
    for (size_t i = 0; i < trace.calls.size(); ++i) {
      if (!trace.calls[i].op) continue;
      std::optional<RowCall> call = as_row_call(trace, i);
      if (!call || !can_join(*call)) finish(position);
      ++position;
      if (!call) continue;
      written_row_bytes_ += written_row_bytes(*call);
      accesses_.insert(accesses_.end(), call->accesses.begin(), call->accesses.end());
      members_.push_back(std::move(*call));
    }
    finish(position);
  }

  std::vector<BandChain> chains;

 private:
  bool can_join(const RowCall& call) const {
    if (members_.empty() || members_.size() == kMaxChainCalls || call.rows != members_[0].rows ||
        written_row_bytes_ + written_row_bytes(call) > kMaxWrittenRowBytes)
      return false;
    return std::ranges::all_of(call.accesses, [&](const Access& added) {
      return std::ranges::all_of(accesses_,
                                 [&](const Access& other) { return are_independent(added, other); });
    });
  }

  // Returns the most threads for which the members gain from bands.
  int64_t most_threads() const {
    int64_t row_bytes = 0;
    for (auto write = accesses_.begin(); write != accesses_.end(); ++write) {
      const auto reads = [&](const Access& later) {
        return !later.writes && later.region() == write->region();
      };
      if (write->writes && std::any_of(write, accesses_.end(), reads))
        row_bytes += write->tensor.size(write->dim) * itemsize(write->tensor.dtype());
    }
    if (row_bytes == 0) return 0;
    const int64_t rows = members_[0].rows;
    return rows / std::max(kMinRowsOfThread, min_handed_bytes_ / row_bytes);
  }

  bool is_local(const Region* region) const {
    return region && region->kind == Region::Kind::inner &&
           region->uses.front().call >= members_.front().index &&
           region->uses.back().call <= members_.back().index;
  }

  // Bands run ahead of each other, so the region's memory must be its own from the first call to the last.
  void keep_alive(const Access& access) const {
    std::vector<Region::Use>& uses = access.region()->uses;
    if (uses.front().call > members_.front().index)
      uses.insert(uses.begin(), {members_.front().index, access.tensor, false});
    if (uses.back().call < members_.back().index)
      uses.push_back({members_.back().index, access.tensor, false});
  }

  // `end` is the position of the call after the members.
  void finish(size_t end) {
    if (const int64_t threads = most_threads(); threads > 0) {
      BandChain& chain = chains.emplace_back();
      chain.most_threads_ = threads;
      chain.first_ = end - members_.size();
      chain.rows_ = members_[0].rows;
      chain.written_row_bytes_ = written_row_bytes_;
      for (RowCall& member : members_) chain.calls_.push_back(std::move(member.call));
      std::vector<const Region*> buffered;
      for (const Access& access : accesses_) {
        int64_t buffer = -1;
        if (is_local(access.region())) {
          buffer = std::ranges::find(buffered, access.region()) - buffered.begin();
          if (buffer == std::ssize(buffered)) {
            buffered.push_back(access.region());
            chain.buffer_row_bytes_.push_back(access.row_bytes);
          }
        } else if (access.region()) {
          keep_alive(access);
        }
        if (access.row_bytes != 0) chain.row_tensors_.push_back({access.tensor, row_dim(access.dim), buffer});
      }
    }
    members_.clear();
    accesses_.clear();
    written_row_bytes_ = 0;
  }

  int64_t min_handed_bytes_ = min_handed_bytes();  // Every plan reads it, so a wrong setting shows at once.
  std::vector<RowCall> members_;
  std::vector<Access> accesses_;  // Those of all the members, in order.
  int64_t written_row_bytes_ = 0;
};

// One thread's copy of a chain's calls, whose tensors it moves from band to band.
class BandWorker {
 public:
  BandWorker(const BandChain& chain, int64_t max_rows)
      : chain_(chain), calls_(chain.calls_), memory_(buffers_bytes(max_rows)) {
    std::vector<std::shared_ptr<Storage>> buffers;
    std::byte* next = memory_.data();
    for (const int64_t row_bytes : chain.buffer_row_bytes_) {
      buffers.push_back(std::make_shared<Storage>(Bytes{next, row_bytes * max_rows, nullptr}));
      next += buffer_bytes(row_bytes, max_rows);
    }
    const auto make_own = [&](Tensor& t) {
      if (views_.size() == chain.row_tensors_.size()) return;
      const BandChain::RowTensor& source = chain.row_tensors_[views_.size()];
      if (!is_same(t, source.view)) return;
      t = views_.emplace_back(make_view(Geometry(source.view)));
      if (source.buffer >= 0) t.impl_().storage = buffers[source.buffer];
    };
    // This is the order of the chain's row tensors.
    for (Call& call : calls_) {
      for (Value& value : call.arguments) for_tensors(value, make_own);
      std::ranges::for_each(call.results, make_own);
    }
  }

  void run(ItemRange band) {
    for (size_t i = 0; i < views_.size(); ++i) {
      const auto& [whole, dim, buffer] = chain_.row_tensors_[i];
      TensorImpl& view = views_[i].impl_();
      view.shape[dim] = band.size();
      view.numel = product(view.shape);
      view.offset = whole.storage_offset() + (buffer >= 0 ? 0 : band.begin * view.strides[dim]);
    }
    for (const Call& call : calls_) call.run(Context::serial(), ignored_);
  }

 private:
  static int64_t buffer_bytes(int64_t row_bytes, int64_t rows) { return round_up(row_bytes * rows, 64); }

  int64_t buffers_bytes(int64_t rows) const {
    int64_t bytes = 0;
    for (const int64_t row_bytes : chain_.buffer_row_bytes_) bytes += buffer_bytes(row_bytes, rows);
    return bytes;
  }

  const BandChain& chain_;
  std::vector<Call> calls_;
  Scratch<std::byte> memory_;
  TensorList views_;
  Values ignored_;
};

void BandChain::run(const Context& context) const {
  const int64_t parts = context.threads();
  const int64_t fitting = l2_cache_bytes() / 2 / (kBandRows * written_row_bytes_);
  const int64_t most_rows = kBandRows * std::clamp<int64_t>(fitting, 1, 4);
  const int64_t whole_bands = std::max<int64_t>(ceil_div(rows_, parts * most_rows), 2);
  // Each thread has its own part of the rows. Its last band is cut into a half and two quarters, which a
  // faster thread can take over.
  const int64_t bands = whole_bands + (parts > 1 ? 2 : 0);
  const auto first_row = [&](int64_t band) {
    const int64_t in_part = band % bands;
    const int64_t quarters = in_part < whole_bands ? 4 * in_part : 3 * whole_bands - 2 + in_part;
    const int64_t row = rows_ * (band / bands * 4 * whole_bands + quarters) / (parts * 4 * whole_bands);
    // No band is left with so few rows that a matmul would choose another kernel, which may round otherwise.
    return row == rows_ ? row : (row + kRowMultiple / 2) / kRowMultiple * kRowMultiple;
  };
  const int64_t max_rows = ceil_div(rows_, parts * whole_bands) + kRowMultiple;
  context.share(
      parts * bands, std::max(max_rows * written_row_bytes_, 8 * Context::kGrain), [&](NextRange next_range) {
        const NoGrad no_grad;
        BandWorker worker(*this, max_rows);
        for_each_item(next_range, [&](int64_t band) { worker.run({first_row(band), first_row(band + 1)}); });
      });
}

std::vector<BandChain> find_band_chains(Trace& trace) { return ChainFinder(trace).chains; }

}  // namespace taper::detail
