// The decoder for a program that takes its state as inputs and returns the next state, as a recurrent model's
// does. text/manifest.h describes those inputs. Sequences share a call where their state allows that.
#include <taper/autograd.h>
#include <taper/ops.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/dtype_names.h"
#include "text/execution/stepwise_decoder.h"

namespace taper::text {
namespace {

// The most elements in one tensor of the state that a sequence starts with.
constexpr int64_t kMaxInitialElements = int64_t{1} << 28;

// One tensor of the state.
struct StateTensor {
  explicit StateTensor(const Json& entry) : batch_axis(entry["batch_axis"].integer()) {
    std::vector<int64_t> shape;
    int64_t elements = 1;
    for (const Json& size : entry["shape"].items()) {
      shape.push_back(size.integer());
      check(shape.back() >= 0 && shape.back() <= kMaxInitialElements / elements,
            "a tensor of the state may have from 0 to {} elements", kMaxInitialElements);
      elements *= std::max<int64_t>(shape.back(), 1);
    }
    const auto has_size = [&](int64_t axis, int64_t size) {
      return axis >= 0 && axis < std::ssize(shape) && shape[axis] == size;
    };
    check(has_size(batch_axis, 1), "batch_axis must be an axis of size 1, and {} is not", batch_axis);
    if (const std::optional<Json> axis = entry.find("length_axis")) {
      length_axis = axis->integer();
      check(has_size(*length_axis, 0), "length_axis must be an axis of size 0, and {} is not", *length_axis);
    }
    const std::optional<DType> dtype = find_dtype(&DTypeNames::torch, entry["dtype"].string());
    if (!dtype) fail("the dtype '{}' is unknown", entry["dtype"].string());
    initial = full({}, entry["fill"].real(), dtype).expand(shape);
  }

  Tensor initial;
  int64_t batch_axis;
  std::optional<int64_t> length_axis;  // Keys and values grow along it.
};

// A feed, as far as a step has read it. Its sequence changes only when the whole step has succeeded.
struct FeedInProgress {
  int64_t length() const { return feed->sequence->size() + done; }
  int64_t remaining() const { return std::ssize(feed->tokens) - done; }

  const Feed* feed;
  TensorList state;
  int64_t done = 0;
  TensorList logits = {};
};

class StepwiseDecoder : public Decoder {
 public:
  StepwiseDecoder(Program program, const Json& description)
      : program_(std::move(program)),
        max_tokens_(description["max_tokens"].integer()),
        batching_(description["batching"].string()) {
    check(batching_ == "any" || batching_ == "equal_lengths" || batching_ == "none",
          "the batching '{}' is unknown", batching_);
    check(max_tokens_ > 0, "max_tokens must be positive, not {}", max_tokens_);
    const std::vector<Json> entries = description["tensors"].items();
    const size_t results = program_.output_names().size();
    check(results == entries.size() + 1, "the state has {} tensors, and the program has {} results",
          entries.size(), results);
    for (const Json& entry : entries) {
      tensors_.emplace_back(entry);
      (tensors_.back().length_axis ? grows_ : is_recurrent_) = true;
    }
  }

  std::vector<std::shared_ptr<const Source>> encode(const TensorList& /*inputs*/) override {
    fail("a stepwise model has no encoder");
  }

  Tensor step(std::span<const Feed> feeds) override {
    const NoGradGuard no_grad;
    std::vector<FeedInProgress> all;
    for (const Feed& feed : feeds)
      all.push_back({&feed, feed.sequence->tokens.empty() ? initial_state() : feed.sequence->state});
    for (Batches batches = next_batches(all); !batches.empty(); batches = next_batches(all)) {
      for (const auto& [key, batch] : batches) advance(batch, key.first);
    }

    TensorList rows;
    for (const FeedInProgress& part : all) rows.insert(rows.end(), part.logits.begin(), part.logits.end());
    Tensor logits = rows.empty() ? empty({0, 0}) : cat(rows).to(DType::float32).to(Device());
    for (const FeedInProgress& part : all) part.feed->sequence->tokens.reserve(part.length());
    for (FeedInProgress& part : all) {
      Sequence& sequence = *part.feed->sequence;
      sequence.tokens.insert(sequence.tokens.end(), part.feed->tokens.begin(), part.feed->tokens.end());
      sequence.state = std::move(part.state);
    }
    return logits;
  }

  bool can_truncate() const override { return !is_recurrent_; }

  void truncate(Sequence& sequence, int64_t size) const override {
    if (size == sequence.size()) return;
    check(can_truncate(), "recurrent state cannot go back to an earlier token");
    for (size_t i = 0; i < sequence.state.size(); ++i)
      sequence.state[i] = sequence.state[i].narrow(tensors_[i].length_axis.value_or(0), 0, size);
    sequence.tokens.resize(size);
  }

  int64_t bytes_of(const Sequence& sequence) const override {
    int64_t bytes = Decoder::bytes_of(sequence);
    for (const Tensor& tensor : sequence.state) bytes += tensor.numel() * itemsize(tensor.dtype());
    return bytes;
  }

  TensorList first_inputs(std::span<const Token> tokens) const {
    Sequence sequence;
    const Feed feed{&sequence, tokens};
    FeedInProgress part{&feed, initial_state()};
    return inputs_of({&part}, std::ssize(tokens), 0);
  }

 private:
  using Batch = std::vector<FeedInProgress*>;
  // By the number of new tokens, and then by a number that the feeds of one call have in common.
  using Batches = std::map<std::pair<int64_t, int64_t>, Batch>;

  TensorList initial_state() const {
    TensorList state;
    for (const StateTensor& tensor : tensors_) state.push_back(tensor.initial.to(program_.device()));
    return state;
  }

  Batches next_batches(std::vector<FeedInProgress>& all) const {
    Batches batches;
    for (FeedInProgress& part : all) {
      if (part.remaining() == 0) continue;
      int64_t group = 0;
      if (batching_ == "equal_lengths") group = part.length();
      if (batching_ == "none") group = std::ssize(batches);
      batches[{std::min(part.remaining(), max_tokens_), group}].push_back(&part);
    }
    return batches;
  }

  // Returns one tensor of the batch's state. Keys and values are padded on the left to the length `past`.
  Tensor joined_state(const Batch& batch, size_t index, int64_t past) const {
    const StateTensor& tensor = tensors_[index];
    TensorList parts;
    for (const FeedInProgress* part : batch) {
      Tensor own = part->state[index];
      if (tensor.length_axis && part->length() < past) {
        std::vector<int64_t> shape(own.shape().begin(), own.shape().end());
        shape[*tensor.length_axis] = past - part->length();
        own = cat({own.new_zeros(shape), own}, *tensor.length_axis);
      }
      parts.push_back(own);
    }
    return parts.size() == 1 ? parts[0].contiguous() : cat(parts, tensor.batch_axis);
  }

  TensorList inputs_of(const Batch& batch, int64_t count, int64_t past) const {
    const int64_t rows = std::ssize(batch);
    const Tensor ids = empty({rows, count}, DType::int64);
    const Tensor positions = empty({rows, count}, DType::int64);
    const Tensor past_mask = zeros({rows, grows_ ? past : 0}, DType::int64);
    for (int64_t row = 0; row < rows; ++row) {
      const FeedInProgress& part = *batch[row];
      std::ranges::copy(part.feed->tokens.subspan(part.done, count), ids.data<int64_t>() + row * count);
      int64_t* const own_positions = positions.data<int64_t>() + row * count;
      std::iota(own_positions, own_positions + count, part.length());
      if (grows_) std::fill_n(past_mask.data<int64_t>() + (row + 1) * past - part.length(), part.length(), 1);
    }
    TensorList inputs{ids, positions};
    if (grows_) inputs.push_back(past_mask);
    for (size_t i = 0; i < tensors_.size(); ++i) inputs.push_back(joined_state(batch, i, past));
    return inputs;
  }

  // Reads the next `count` tokens of each feed in one call.
  void advance(const Batch& batch, int64_t count) const {
    const int64_t past = std::ranges::max(batch, {}, &FeedInProgress::length)->length();
    const TensorList results = program_(inputs_of(batch, count, past));
    check(results.size() == tensors_.size() + 1 && std::ranges::all_of(results, &Tensor::defined),
          "the program must return the logits and {} tensors of state", tensors_.size());
    for (int64_t row = 0; row < std::ssize(batch); ++row) {
      FeedInProgress& part = *batch[row];
      part.done += count;
      const int64_t wanted = std::min(part.feed->logits - part.remaining(), count);
      if (wanted > 0) part.logits.push_back(results[0].select(0, row).narrow(0, count - wanted, wanted));
      for (size_t i = 0; i < tensors_.size(); ++i) {
        Tensor own = results[i + 1].narrow(tensors_[i].batch_axis, row, 1);
        if (const std::optional<int64_t> axis = tensors_[i].length_axis)
          own = own.narrow(*axis, past + count - part.length(), part.length());
        // A view would keep the whole batch's state alive.
        part.state[i] = batch.size() == 1 ? own : own.clone();
      }
    }
  }

  Program program_;
  int64_t max_tokens_;
  std::string batching_;
  std::vector<StateTensor> tensors_;
  bool grows_ = false;
  bool is_recurrent_ = false;
};

}  // namespace

TensorList first_stepwise_inputs(const Program& program, const Manifest& manifest,
                                 std::span<const Token> tokens) {
  return static_cast<const StepwiseDecoder&>(*make_stepwise_decoder(program, manifest)).first_inputs(tokens);
}

std::shared_ptr<Decoder> make_stepwise_decoder(const Program& program, const Manifest& manifest) {
  return with_error_context(kTextManifestFile, [&] {
    const std::optional<Json> state = manifest.find("state");
    if (!state) fail("stepwise execution needs the member 'state'");
    return std::make_shared<StepwiseDecoder>(program, *state);
  });
}

}  // namespace taper::text
