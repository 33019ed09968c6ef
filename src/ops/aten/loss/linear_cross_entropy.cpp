// The cross-entropy of a linear layer's results, for a layer with so many classes that its logits should
// never exist at once.
//
// The work goes through the classes in blocks. So each block of the weight is read once in each pass, however
// many rows there are, and a captured graph serves any number of rows.
#include "ops/aten/loss/losses.h"
#include "ops/support/define.h"

namespace taper::detail {
namespace {

// Narrower blocks would save little memory, and make the matmuls slow.
constexpr int64_t kMinClassBlock = 512;

// One block of the classes, and where the targets lie in it.
struct ClassBlock {
  ClassBlock(const op_linear_softmax_loss::Args& a, int64_t first) {
    const int64_t count = std::min(a.block, size_of(a.weight, 0).value() - first);
    weight = a.weight.narrow(0, first, count);
    logits = upcast_half(linear(a.input, weight, a.bias.defined() ? a.bias.narrow(0, first, count) : a.bias));
    const Tensor offset = (a.target - first).unsqueeze(1);
    column = clamp(offset, 0, count - 1);
    has_target = offset == column;
  }

  Tensor weight;
  Tensor logits;
  Tensor column;      // [rows, 1]: each row's target, or the nearest class in the block.
  Tensor has_target;  // [rows, 1]
};

void check_linear_loss(const op_linear_softmax_loss::Args& a) {
  check_rank(a.input, 2, 2);
  check_rank(a.weight, 2, 2, "the linear weight");
  check_floating(a.input);
  check(a.weight.size(0) > 0 && a.block > 0, "there must be at least one class, and one in a block");
  check(!a.bias.defined() || a.bias.shape() == Shape{a.weight.size(0)},
        "the bias must have one element for each of the {} classes, not the shape {}", a.weight.size(0),
        a.bias.defined() ? a.bias.shape() : Shape());
  check(a.target.dtype() == DType::int64 && a.target.shape() == Shape{a.input.size(0)},
        "an input of shape {} needs an int64 target for each row, not {} of shape {}", a.input.shape(),
        a.target.dtype(), a.target.shape());
}

// Returns the gradients of the input, the weight and the bias.
TensorList linear_softmax_loss_gradients(const op_linear_softmax_loss::Args& a, const Back& b) {
  using Arg = op_linear_softmax_loss::Arg;
  const Tensor totals = b.results[1].unsqueeze(1);
  // A loss is the row's total less its target's logit.
  const Tensor loss_grad = b.grad.defined() ? b.grad : zeros_shaped_like(b.results[1]);
  const Tensor target_grad = where(a.target == a.ignore_index, 0, -loss_grad).unsqueeze(1);
  const Tensor total_grad = b.grads[1].defined() ? b.grads[1].unsqueeze(1) - target_grad : -target_grad;
  Tensor input_grad;
  TensorList weight_grads;
  TensorList bias_grads;
  for (int64_t first = 0; first < size_of(a.weight, 0).value(); first += a.block) {
    const ClassBlock block(a, first);
    const Tensor at_targets = where(block.has_target, target_grad, 0);
    const Tensor grad = (exp(block.logits - totals) * total_grad)
                            .scatter_add(1, block.column, at_targets)
                            .to(a.input.dtype());
    if (b.needs(Arg::input)) {
      const Tensor part = upcast_half(linear(grad, block.weight.t()));
      input_grad = input_grad.defined() ? part + input_grad : part;
    }
    if (b.needs(Arg::weight)) weight_grads.push_back(linear(grad.t(), a.input.t()));
    if (b.needs(Arg::bias)) bias_grads.push_back(sum(grad, {0}));
  }
  const auto joined = [](const TensorList& parts) { return parts.empty() ? Tensor() : cat(parts); };
  return {input_grad.defined() ? input_grad.to(a.input.dtype()) : input_grad, joined(weight_grads),
          joined(bias_grads)};
}

int64_t reduction_named(std::string_view name) {
  check(name == "mean" || name == "sum", "the reduction must be 'mean' or 'sum', not '{}'", name);
  return name == "mean" ? kReduceMean : kReduceSum;
}

// Returns the classes in a block whose logits take as much memory as those of `batch_chunk_size` whole rows.
template <class Args>
int64_t class_block_for(const Args& a) {
  const int64_t chunk = a.batch_chunk_size.example_();
  check(chunk > 0, "batch_chunk_size must be positive, not {}", chunk);
  const int64_t chunks = std::max<int64_t>(ceil_div(a.input.size(0), chunk), 1);
  return round_up(ceil_div(std::max<int64_t>(a.linear_weight.size(0), 1), chunks), kMinClassBlock);
}

}  // namespace

// Returns each row's cross-entropy, and the logsumexp of its logits. Both are float32 for 16-bit inputs.
TAPER_OP(linear_softmax_loss,
         "taper::linear_softmax_loss(Tensor input, Tensor weight, Tensor? bias, Tensor target, SymInt "
         "ignore_index, int block) -> (Tensor, Tensor)"){
  .tags = Tag::autocast_low,
  .ref =
      [](const Args& a) {
        check_linear_loss(a);
        const int64_t classes = size_of(a.weight, 0).value();
        const Tensor is_ignored = a.target == a.ignore_index;
        _assert_async(all(is_ignored | ((a.target >= 0) & (a.target < classes))),
                      format("a target is out of range for {} classes", classes));
        TensorList totals;
        Tensor target_logits;
        for (int64_t first = 0; first < classes; first += a.block) {
          const ClassBlock block(a, first);
          totals.push_back(logsumexp(block.logits, {1}, true));
          const Tensor picked = block.logits.gather(1, block.column);
          target_logits = target_logits.defined() ? where(block.has_target, picked, target_logits) : picked;
        }
        const Tensor total = logsumexp(cat(totals, 1), {1});
        return std::array{where(is_ignored, 0, total - target_logits.squeeze(1)), total};
      },
  .vjp = {Arg::input | Arg::weight | Arg::bias,
          Arg::input | Arg::weight | Arg::bias | Arg::target | kOtherResults,
          [](const Args& a, const Back& b) { return linear_softmax_loss_gradients(a, b); }},
};

// cross_entropy_loss(linear(input, linear_weight, linear_bias), target, ...) for a matrix of inputs and for
// class indices, with the logits of `block` classes at a time.
TAPER_OP(linear_cross_entropy,
         "taper::linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, Tensor? "
         "linear_bias=None, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100, int block=2048) "
         "-> "
         "Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor losses = linear_softmax_loss(a.input, a.linear_weight, a.linear_bias, a.target,
                                                  a.ignore_index, a.block)[0];
        const Tensor is_counted = a.target != a.ignore_index;
        Tensor weights;
        if (a.weight.defined()) {
          check(a.weight.shape() == Shape{a.linear_weight.size(0)},
                "there must be a weight for each of the {} classes", a.linear_weight.size(0));
          weights = upcast_half(take(a.weight.detach(), where(is_counted, a.target, 0))) * is_counted;
        }
        const Tensor loss = apply_weighted_reduction(scale_and_shift(losses, weights, Tensor()), a.reduction,
                                                     weights.defined() ? weights : is_counted);
        return loss.to(promote_types(a.input.dtype(), a.linear_weight.dtype()));
      },
};

// PyTorch exports its chunked loss as these two. Their sums over the classes are float32 at least, whatever
// `acc_policy` and `acc_dtype` say. The first also returns the gradients that it is asked for, and empty
// tensors for the others.

TAPER_OP(_linear_cross_entropy_batch_chunked,
         "torch_nn::_linear_cross_entropy_batch_chunked(Tensor input, Tensor linear_weight, Tensor target, "
         "Tensor? linear_bias, Tensor? weight, str reduction, SymInt ignore_index, float label_smoothing, "
         "SymInt "
         "batch_chunk_size, str acc_policy, ScalarType acc_dtype, bool allow_retain_graph, bool "
         "compute_input_grad, bool compute_linear_weight_grad, bool compute_linear_bias_grad) -> (Tensor, "
         "Tensor, "
         "Tensor, Tensor)"){
  .ref =
      [](const Args& a) {
        check(a.label_smoothing == 0, "a chunked loss has no label smoothing");
        const auto loss_of = [&](const TensorList& given) {
          const auto chosen = [&](size_t i, const Tensor& t) { return given[i].defined() ? given[i] : t; };
          return linear_cross_entropy(chosen(0, a.input), chosen(1, a.linear_weight), a.target,
                                      chosen(2, a.linear_bias), a.weight, reduction_named(a.reduction),
                                      a.ignore_index, class_block_for(a));
        };
        const TensorList wanted{a.compute_input_grad ? a.input : Tensor(),
                                a.compute_linear_weight_grad ? a.linear_weight : Tensor(),
                                a.compute_linear_bias_grad ? a.linear_bias : Tensor()};
        const Tensor loss = loss_of(TensorList(3));
        const bool wants_any = std::ranges::any_of(wanted, &Tensor::defined);
        const TensorList grads = wants_any ? pull_back(loss_of, wanted, loss.new_ones({})) : wanted;
        const auto or_empty = [&](size_t i, const Shape& shape) {
          return grads[i].defined() ? grads[i].detach() : loss.new_zeros(shape);
        };
        return std::array{loss, or_empty(0, {0, 0}), or_empty(1, {0, 0}), or_empty(2, {0})};
      },
};

TAPER_OP(_linear_cross_entropy_batch_chunked_no_reduction,
         "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction(Tensor input, Tensor linear_weight, "
         "Tensor "
         "target, Tensor? linear_bias, Tensor? weight, SymInt ignore_index, SymInt batch_chunk_size, str "
         "acc_policy, ScalarType acc_dtype) -> Tensor"){
  .ref =
      [](const Args& a) {
        return linear_cross_entropy(a.input, a.linear_weight, a.target, a.linear_bias, a.weight, kReduceNone,
                                    a.ignore_index, class_block_for(a));
      },
};

}  // namespace taper::detail
