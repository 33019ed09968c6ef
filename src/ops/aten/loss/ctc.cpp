// The CTC (connectionist temporal classification) loss, by the forward-backward algorithm in float64.
#include "ops/aten/loss/losses.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

double log_sum_exp(double a, double b, double c = -kInfinity) {
  const double largest = std::max({a, b, c});
  if (largest == -kInfinity) return largest;
  return largest + std::log(std::exp(a - largest) + std::exp(b - largest) + std::exp(c - largest));
}

// One item of the batch. Its states are its target labels, with a blank before, between and after them. A
// path visits one state in each frame, and the loss is minus the log of the total probability of all paths
// from start to end.
struct CtcItem {
  int64_t states() const { return std::ssize(labels); }
  // The log probability of a state's label in a frame.
  double at(int64_t frame, int64_t state) const { return logs[frame * stride + labels[state]]; }

  // The table alpha, or beta with `from_end`, as [frames, states]. An entry is the log probability of all the
  // paths from the start (or the end) to that state and frame.
  std::vector<double> paths(bool from_end) const {
    std::vector table(frames * states(), -kInfinity);
    const int64_t direction = from_end ? -1 : 1;
    for (int64_t i = 0; i < frames; ++i) {
      for (int64_t j = 0; j < states(); ++j) {
        const int64_t t = from_end ? frames - 1 - i : i;
        const int64_t s = from_end ? states() - 1 - j : j;
        const auto before = [&](int64_t by) {
          return j < by ? -kInfinity : table[(t - direction) * states() + s - by * direction];
        };
        // A path stays in its state, moves to the next, or skips a blank that lies between two different
        // labels.
        const bool may_skip = j >= 2 && labels[s] != labels[s - 2 * direction];
        // It starts at the first blank or at the first label.
        double arriving = j < 2 ? 0 : -kInfinity;
        if (i > 0) arriving = log_sum_exp(before(0), before(1), may_skip ? before(2) : -kInfinity);
        table[t * states() + s] = at(t, s) + arriving;
      }
    }
    return table;
  }

  // A path ends at the last label or at the last blank.
  double loss(const std::vector<double>& from_start) const {
    if (frames == 0) return states() == 1 ? 0 : kInfinity;
    return states() == 1 ? -from_start.back() : -log_sum_exp(from_start.back(), from_start.end()[-2]);
  }

  const double* logs;  // This item's log probabilities, with `stride` elements from one frame to the next.
  int64_t stride;
  int64_t frames;
  std::vector<int64_t> labels;  // One for each state.
};

template <class Args>
void check_ctc_arguments(const Args& a) {
  check_rank(a.log_probs, 3, 3, "log_probs");
  check_floating(a.log_probs);
  check_rank(a.targets, 1, 2, "the targets");
  const Shape batch{a.log_probs.size(1)};
  check(a.input_lengths.shape() == batch && a.target_lengths.shape() == batch &&
            (a.targets.dim() == 1 || a.targets.size(0) == batch[0]),
        "there must be targets and lengths for each of the {} items", batch[0]);
  check(is_integral(a.input_lengths.dtype()) && is_integral(a.target_lengths.dtype()),
        "the lengths must be integers");
  check(a.blank >= 0 && a.blank < a.log_probs.size(2), "the blank {} is not one of the {} classes", a.blank,
        a.log_probs.size(2));
}

// Checks the lengths and targets, and calls body(index, item) for each item of the batch, in parallel.
template <class Args>
void for_each_ctc_item(const Context& c, const Args& a, FunctionRef<void(int64_t, const CtcItem&)> body) {
  const Tensor logs = as_dense(a.log_probs, DType::float64);
  const std::vector<int64_t> targets = a.targets.template to_vector<int64_t>();
  const std::vector<int64_t> frames = a.input_lengths.template to_vector<int64_t>();
  const int64_t classes = logs.size(2);
  // The targets are either a padded matrix, or all the items' labels one after another.
  const bool is_padded = a.targets.dim() == 2;
  std::vector<CtcItem> items;
  int64_t start = 0;
  for (const int64_t length : a.target_lengths.template to_vector<int64_t>()) {
    const int64_t item = std::ssize(items);
    check(frames[item] >= 0 && frames[item] <= logs.size(0) && length >= 0 &&
              length <= a.targets.size(-1) - (is_padded ? 0 : start),
          "item {} has {} frames and {} targets, which are not all there", item, frames[item], length);
    CtcItem& x = items.emplace_back(
        CtcItem{pointer<double>(logs) + item * classes, logs.size(1) * classes, frames[item], {a.blank}});
    for (const int64_t label : std::span(targets).subspan(start, length)) {
      check_index(label >= 0 && label < classes, "target {} is out of range for {} classes", label, classes);
      x.labels.insert(x.labels.end(), {label, a.blank});
    }
    start += is_padded ? a.targets.size(1) : length;
  }
  c.parallel_for(std::ssize(items), 256 * logs.size(0), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i, items[i]);
  });
}

Tensor lengths_tensor(const Shape& numbers) {
  Tensor t = allocate({{numbers.size()}, DType::int64});
  std::ranges::copy(numbers, pointer<int64_t>(t));
  return t;
}

}  // namespace

// Returns each item's loss, and the first `states` columns of its table alpha, which ATen calls log_alpha.
TAPER_OP(align,
         "taper::align(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, int "
         "blank, bool zero_infinity, SymInt states) -> (Tensor, Tensor)"){
  .meta =
      [](const Args& a) {
        check_ctc_arguments(a);
        const int64_t batch = a.log_probs.size(1);
        return std::array{Spec{{batch}, a.log_probs.dtype()},
                          Spec{{batch, a.log_probs.size(0), a.states.value()}, a.log_probs.dtype()}};
      },
  .cpu =
      [](const Context& c, const Args& a, const Result& out) {
        const Tensor losses = empty_like(out[0], DType::float64);
        const Tensor table = full_like(out[1], -kInfinity, DType::float64);
        for_each_ctc_item(c, a, [&](int64_t item, const CtcItem& x) {
          const std::vector<double> alpha = x.paths(false);
          pointer<double>(losses)[item] = x.loss(alpha);
          for (int64_t t = 0; t < x.frames; ++t)
            std::copy_n(&alpha[t * x.states()], std::min(x.states(), table.size(2)),
                        pointer<double>(table) + (item * table.size(1) + t) * table.size(2));
        });
        copy_into(c, out[0], losses);
        copy_into(c, out[1], table);
      },
  .vjp = {Arg::log_probs, Arg::log_probs | Arg::targets | Arg::input_lengths | Arg::target_lengths,
          [](const Args& a, const Back& b) {
            return align_backward(a.log_probs, a.targets, a.input_lengths, a.target_lengths, a.blank,
                                  a.zero_infinity) *
                   b.grad.unsqueeze(1);
          }},
};

// As in PyTorch, this is the gradient with respect to the scores before a log_softmax. Its rows sum to 0, so
// the backward pass of that log_softmax leaves it unchanged.
TAPER_OP(align_backward,
         "taper::align_backward(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor "
         "target_lengths, int blank, bool zero_infinity) -> Tensor"){
  .meta =
      [](const Args& a) {
        check_ctc_arguments(a);
        return Spec{a.log_probs.shape(), a.log_probs.dtype()};
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const Tensor grad = zeros_like(out, DType::float64);
        const int64_t classes = out.size(2);
        for_each_ctc_item(c, a, [&](int64_t item, const CtcItem& x) {
          const std::vector<double> alpha = x.paths(false);
          const std::vector<double> beta = x.paths(true);
          const double loss = x.loss(alpha);
          for (int64_t t = 0; t < x.frames && !(a.zero_infinity && loss == kInfinity); ++t) {
            // Each class gets its probability, minus the share of all paths that emit it in this frame.
            double* row = pointer<double>(grad) + t * x.stride + item * classes;
            for (int64_t k = 0; k < classes; ++k)
              row[k] = loss == kInfinity ? std::nan("") : std::exp(x.logs[t * x.stride + k]);
            for (int64_t s = 0, i = t * x.states(); s < x.states(); ++s, ++i)
              row[x.labels[s]] -=
                  alpha[i] == -kInfinity ? 0 : std::exp(alpha[i] + beta[i] + loss - x.at(t, s));
          }
        });
        copy_into(c, out, grad);
      },
};

TAPER_OP(_ctc_loss_Tensor,
         "aten::_ctc_loss.Tensor(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor "
         "target_lengths, int blank=0, bool zero_infinity=False) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return align(a.log_probs, a.targets, a.input_lengths, a.target_lengths, a.blank, a.zero_infinity,
                     as_size(max(a.target_lengths).item()) * 2 + 1);
      },
};

TAPER_OP(_ctc_loss,
         "aten::_ctc_loss(Tensor log_probs, Tensor targets, int[] input_lengths, int[] target_lengths, int "
         "blank=0, bool zero_infinity=False) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        int64_t longest = 0;
        for (const int64_t length : a.target_lengths) longest = std::max(longest, length);
        return align(a.log_probs, a.targets, lengths_tensor(a.input_lengths),
                     lengths_tensor(a.target_lengths), a.blank, a.zero_infinity, Size(longest) * 2 + 1);
      },
};

TAPER_OP(ctc_loss_Tensor,
         "aten::ctc_loss.Tensor(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor "
         "target_lengths, int blank=0, int reduction=1, bool zero_infinity=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        const bool is_single = a.log_probs.dim() == 2;
        const Tensor lengths = a.target_lengths.flatten();
        Tensor losses = align(is_single ? a.log_probs.unsqueeze(1) : a.log_probs, a.targets,
                              a.input_lengths.flatten(), lengths, a.blank, a.zero_infinity, 0)[0];
        if (a.zero_infinity) losses = masked_fill(losses, isposinf(losses), 0);
        if (a.reduction == kReduceMean) losses = losses / clamp_min(lengths, 1);
        return apply_reduction(is_single ? losses.squeeze(0) : losses, a.reduction);
      },
};

TAPER_OP(ctc_loss_IntList,
         "aten::ctc_loss.IntList(Tensor log_probs, Tensor targets, int[] input_lengths, int[] "
         "target_lengths, int blank=0, int reduction=1, bool zero_infinity=False) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref =
      [](const Args& a) {
        return ctc_loss(a.log_probs, a.targets, lengths_tensor(a.input_lengths),
                        lengths_tensor(a.target_lengths), a.blank, a.reduction, a.zero_infinity);
      },
};

}  // namespace taper::detail
