#include "backends/cpu/kernels/pointwise/updater.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/pointwise/convert.h"
#include "base/memory.h"

namespace taper::detail::cpu {
namespace {

constexpr int kMaxUpdateValues = FusedProgram::kMaxInputs + FusedProgram::kMaxInstructions;
// A block of each input and of each live value fit the L1 cache together.
constexpr int64_t kUpdateBlock = 512;

}  // namespace

Updater::Updater(const FusedProgram& program, std::span<const int64_t> results, DType dtype)
    : dtype_(dtype),
      compute_(dtype == DType::float64 ? dtype : DType::float32),
      input_count_(program.input_count()),
      place_count_(input_count_) {
  const auto instructions = program.instructions();
  std::array<int64_t, kMaxUpdateValues> last_use{};
  for (int64_t i = 0; i < program.size(); ++i) {
    for (const int value : instructions[i].operands) {
      if (value >= 0) last_use[value] = i;
    }
  }
  uint64_t busy = (uint64_t{1} << input_count_) - 1;
  uint64_t ever_used = busy;
  uint64_t kept = busy;  // The places that are never given to another value.
  for (int64_t i = 0; i < program.size(); ++i) {
    const FusedProgram::Instruction& instruction = instructions[i];
    const bool is_constant = instruction.op == PointwiseOp::constant;
    const int64_t replaced = std::ranges::find(results, input_count_ + i) - results.begin();
    const bool is_result = replaced < std::ssize(results);
    // A result goes straight over its input if nothing reads that input later. A constant is written once for
    // all blocks, so nothing may share its buffer.
    const bool is_in_place = is_result && !is_constant && last_use[replaced] <= i;
    const int64_t place = is_in_place ? replaced : std::countr_one(is_constant ? ever_used : busy);
    steps_.push_back({is_constant ? nullptr : pointwise_function(instruction.op, compute_),
                      instruction.constants(), instruction.operands, place});
    place_count_ = std::max(place_count_, place + 1);
    busy |= uint64_t{1} << place;
    ever_used |= busy;
    if (is_result || is_constant) kept |= uint64_t{1} << place;
    for (const int value : instruction.operands) {
      if (value >= input_count_ && last_use[value] == i)
        busy &= kept | ~(uint64_t{1} << steps_[value - input_count_].place);
    }
  }
  for (const int64_t value : results) result_places_.push_back(steps_[value - input_count_].place);
}

void Updater::run_block(std::span<std::byte* const> places, int64_t count) const {
  for (const Step& step : steps_) {
    if (!step.function) continue;
    PointwiseArgs args{places[step.place], {}, count, step.constants};
    for (int j = 0; j < 3 && step.operands[j] >= 0; ++j) {
      const int64_t value = step.operands[j];
      args.in[j] = places[value < input_count_ ? value : steps_[value - input_count_].place];
    }
    step.function(args);
  }
}

void Updater::run(std::span<std::byte* const> arrays, int64_t count) const {
  const int64_t block_bytes = kUpdateBlock * itemsize(compute_);
  const Scratch<std::byte> buffers(place_count_ * block_bytes);
  std::array<std::byte*, kMaxUpdateValues> places{};
  for (int64_t i = 0; i < place_count_; ++i) places[i] = buffers.data() + i * block_bytes;
  for (const Step& step : steps_) {
    if (step.function) continue;
    const int64_t length = std::min(count, kUpdateBlock);
    const double value = step.constants.real[0];
    if (compute_ == DType::float64)
      std::fill_n(reinterpret_cast<double*>(places[step.place]), length, value);
    else
      std::fill_n(reinterpret_cast<float*>(places[step.place]), length, static_cast<float>(value));
  }
  for (int64_t done = 0; done < count; done += kUpdateBlock) {
    const int64_t length = std::min(kUpdateBlock, count - done);
    const int64_t offset = done * itemsize(dtype_);
    for (int64_t i = 0; i < input_count_; ++i) {
      if (dtype_ == compute_)
        places[i] = arrays[i] + offset;
      else
        convert({places[i], compute_}, {arrays[i] + offset, dtype_}, length);
    }
    run_block(places, length);
    for (size_t k = 0; k < result_places_.size(); ++k) {
      std::byte* result = places[result_places_[k]];
      if (result != arrays[k] + offset) convert({arrays[k] + offset, dtype_}, {result, compute_}, length);
    }
  }
}

}  // namespace taper::detail::cpu
