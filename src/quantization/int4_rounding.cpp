#include "quantization/int4_rounding.h"

#include <taper/ops.h>

#include <numeric>

#include "backends/cpu/kernels/matmul/gemm.h"

namespace taper::detail {
namespace {

// Returns the order in which the columns are rounded. Large inputs go first, while many columns are left to
// make up for them. A group's columns stay together, so that its scale can be chosen when its turn comes.
Tensor rounding_order(const Tensor& energies) {
  const Tensor groups = energies.view({-1, kInt4Group});
  const Tensor group_order = argsort(sum(sqrt(groups), {1}), 0, true);
  return (argsort(groups, 1, true).index_select(0, group_order) + group_order.unsqueeze(1) * kInt4Group)
      .flatten();
}

// Fills `out`, which starts as zeros, with the upper triangle S for which the inverse of `matrix` is S^T S.
// Only the upper triangle of `matrix` is read. No pivot is taken as less than `min_pivot`.
void factor_inverse(const Tensor& out, const Tensor& matrix, float min_pivot) {
  const int64_t size = matrix.size(0);
  if (size == 1) {
    *pointer<float>(out) = 1 / std::sqrt(std::max(*pointer<float>(matrix), min_pivot));
    return;
  }
  const int64_t half = size / 2;
  const auto quarter = [&](const Tensor& t, bool is_low, bool is_right) {
    return t.slice(0, is_low ? half : 0, is_low ? size : half)
        .slice(1, is_right ? half : 0, is_right ? size : half);
  };
  const Tensor first = quarter(out, false, false);
  const Tensor second = quarter(out, true, true);
  factor_inverse(second, quarter(matrix, true, true), min_pivot);
  const Tensor coupling = mm(quarter(matrix, false, true), second.t());
  factor_inverse(first, quarter(matrix, false, false) - mm(coupling, coupling.t()), min_pivot);
  quarter(out, false, true).copy_(-mm(mm(first, coupling), second));
}

// Returns the factor S of the inverse of the damped products. The damping keeps the feedback from trusting
// correlations that the rows show only by chance, so fewer rows need more of it.
Tensor damped_inverse_factor(const Tensor& products, int64_t rows) {
  const int64_t size = products.size(0);
  const double damping = 0.005 + 0.25 * static_cast<double>(size) / static_cast<double>(rows);
  // An input that the samples never use may still matter for other data.
  const Tensor energies = products.diagonal();
  const Tensor floor = maximum(median(energies), mean(energies) * 1e-3);
  const Tensor added = (energies * 0.5 + floor) * damping;
  // With ones on its diagonal, the matrix is conditioned well enough for float32.
  const Tensor inverse_norms = rsqrt(energies + added);
  const Tensor correlations = products * inverse_norms * inverse_norms.unsqueeze(1);
  correlations.diagonal().fill_(1);
  Tensor factor = zeros({size, size}, DType::float32);
  factor_inverse(factor, correlations, static_cast<float>(damping / 16));
  return factor.mul_(inverse_norms);
}

// Returns what each column is divided by. All columns of a group get one step, so a column whose errors cost
// more is enlarged, until the coarser step costs the others as much as it gains.
Tensor balancing_scales(const Tensor& weight, const Tensor& costs) {
  // A quarter would be best if a group's step followed its mean square, but it follows its extreme.
  constexpr double kPower = 0.18;
  constexpr double kMaxLog = 2.5;
  const Tensor squares = square(weight / clamp_min(amax(abs(weight)), std::numeric_limits<float>::min()));
  const Tensor sizes = mean(squares / clamp_min(mean(squares, {1}, true), 1e-30), {0}) + 1e-3;
  const Tensor logs = log(sizes / costs) * kPower;
  return exp(clamp(logs - median(logs), -kMaxLog, kMaxLog));
}

// Rounds the rows of a weight whose columns are in the order of rounding.
class FeedbackRounder {
 public:
  // Row i of `feedback` says how much of column i's error each later column gives up.
  FeedbackRounder(const Tensor& feedback, const Tensor& costs, const Tensor& order, bool uneven)
      : feedback_(feedback.contiguous()),
        costs_((costs / amax(costs)).contiguous()),
        order_(order),
        levels_(int4_levels(uneven)),
        inputs_(order.numel()) {
    TensorList blocks;
    for (int64_t first = 0; first < inputs_; first += kInt4Group)
      blocks.push_back(feedback.narrow(0, first, kInt4Group).narrow(1, first, kInt4Group).t());
    inside_groups_ = stack(blocks).contiguous();
  }

  // It overwrites `weight`, which must be contiguous, with the errors.
  IntegerWeight round(const Tensor& weight) const {
    const int64_t outputs = weight.size(0);
    const Tensor values = zeros({outputs, inputs_ / 2}, DType::uint8);
    const Tensor scales = empty({outputs, inputs_ / kInt4Group}, DType::float32);
    Context().parallel_for(
        ceil_div(outputs, kBlockRows), kBlockRows * inputs_ * 64, [&](int64_t begin, int64_t end) {
          for (int64_t row = begin * kBlockRows; row < std::min(end * kBlockRows, outputs);
               row += kBlockRows) {
            round_block(pointer<float>(weight) + row * inputs_, std::min(kBlockRows, outputs - row),
                        pointer<uint8_t>(values) + row * inputs_ / 2,
                        pointer<float>(scales) + row * inputs_ / kInt4Group);
          }
        });
    return {values, scales.to(DType::bfloat16)};
  }

 private:
  static constexpr int64_t kBlockRows = 48;

  void round_block(float* weight, int64_t rows, uint8_t* values, float* scales) const {
    std::array<float, kBlockRows * kInt4Group> fed{};
    for (int64_t first = 0; first < inputs_; first += kInt4Group) {
      if (first > 0) {
        const cpu::StridedMatrix earlier{cpu::as_words(pointer<float>(feedback_) + first), inputs_, 1};
        cpu::gemm(Context::serial(), {rows, kInt4Group, first},
                  cpu::GemmOperands{{cpu::as_words(weight), inputs_}, earlier, fed.data(), kInt4Group});
      }
      const cpu::Int4Search search{&levels_, pointer<float>(inside_groups_) + first * kInt4Group,
                                   pointer<float>(costs_) + first};
      const int64_t* const columns = pointer<int64_t>(order_) + first;
      for (int64_t row = 0; row < rows; ++row) {
        float* const group = weight + row * inputs_ + first;
        for (int64_t i = 0; i < kInt4Group; ++i) group[i] -= fed[row * kInt4Group + i];
        const cpu::Int4Choice choice = cpu::kernels().choose_int4_group(group, search);
        std::ranges::copy(choice.errors, group);
        scales[(row * inputs_ + columns[0]) / kInt4Group] = choice.scale;
        for (int64_t i = 0; i < kInt4Group; ++i)
          values[(row * inputs_ + columns[i]) / 2] |= choice.nibbles[i] << columns[i] % 2 * 4;
      }
    }
  }

  Tensor feedback_;
  Tensor inside_groups_;  // The blocks on the diagonal of `feedback_`, as Int4Search takes them.
  Tensor costs_;
  Tensor order_;
  const Int4Levels& levels_;
  int64_t inputs_;
};

bool is_all_finite(const Tensor& t) { return all(isfinite(t)).item<bool>(); }

}  // namespace

std::optional<RoundedWeight> round_with_feedback(const Tensor& weight, const InputMoments& moments,
                                                 const Tensor& drift, bool uneven, DType dtype) {
  const Tensor energies = moments.products.diagonal().contiguous();
  const auto energy = mean(energies).item<double>();
  if (!std::isfinite(energy) || energy < std::numeric_limits<float>::min()) return std::nullopt;
  const Tensor order = rounding_order(energies);
  const Tensor factor = damped_inverse_factor(
      moments.products.index_select(0, order).index_select(1, order).div_(energy), moments.rows);

  // The weight moves towards the least-squares fit of the float model's results. The whole way would fit the
  // samples' noise too.
  constexpr double kCorrectionShare = 0.5;
  const Tensor correction = mm(mm(drift.index_select(1, order).div_(energy), factor.t()), factor);
  const Tensor target = weight.index_select(1, order) + correction * kCorrectionShare;

  const Tensor pivots = factor.diagonal().clone();
  const Tensor costs = reciprocal(square(pivots));
  const Tensor column_scales = balancing_scales(target, costs).to(dtype);
  const Tensor divisors = column_scales.to(DType::float32);
  const Tensor feedback = factor.div_(divisors).mul_((divisors / pivots).unsqueeze(1));
  const FeedbackRounder rounder(feedback, costs * square(divisors), order, uneven);
  const Tensor errors = (target / divisors).contiguous();
  const IntegerWeight integers = rounder.round(errors);
  if (!is_all_finite(integers.scales) || !is_all_finite(divisors)) return std::nullopt;
  return RoundedWeight{integers, column_scales.index_select(0, argsort(order))};
}

}  // namespace taper::detail
