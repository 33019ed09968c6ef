#include "quantization/calibration_files.h"

#include <taper/ops.h>

#include <algorithm>

#include "runtime/files/input_files.h"
#include "runtime/session.h"

namespace taper::detail {
namespace {

// The inputs as the files hold them, with all the samples together.
struct CalibrationSet {
  // The inputs of one call, which takes `count` samples from `start`. If the samples are stacked, `count`
  // is 1. An input of another length, such as a table of positions, goes whole into every call.
  Values slice(int64_t start, int64_t count) const {
    Values call = inputs;
    for (size_t i = 0; i < call.size(); ++i) {
      const Value& example = signature.inputs[i].example;
      if (!example.is<Tensor>()) continue;
      for_tensors(call[i], [&](Tensor& input) {
        if (input.dim() == 0 || input.size(0) != samples) return;
        if (!is_stacked) {
          input = input.narrow(0, start, count);
        } else if (input.dim() > example.get<Tensor>().dim()) {
          input = input[start];
        }
      });
    }
    return call;
  }

  bool fits_in_calls_of(int64_t count) const {
    if (count < 1 || count > samples) return false;
    const Values first_call = slice(0, count);
    try {
      signature.check_inputs(first_call);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  const Signature& signature;
  const Values& inputs;
  int64_t samples;
  bool is_stacked;  // Whether the samples have a first dimension of their own.
};

}  // namespace

std::vector<Values> read_calibration_files(const Program& program, const std::vector<std::string>& paths) {
  // If the batch size may vary, this one is used. It bounds the memory of a call.
  constexpr int64_t kMaxBatch = 16;
  if (paths.empty()) return {};
  const Signature& signature = program.session_().model().signature;
  const Values inputs = read_input_files(program, paths);

  // The first input that has a dimension says how many samples there are, and how they lie.
  const auto has_dimension = [](const Value& input) {
    return input.is<Tensor>() && input.get<Tensor>().dim() > 0;
  };
  const auto first = std::ranges::find_if(inputs, has_dimension);
  if (first == inputs.end()) return {inputs};
  const Value& example_value = signature.inputs[first - inputs.begin()].example;
  if (!example_value.is<Tensor>()) return {inputs};
  const Tensor& example = example_value.get<Tensor>();
  const Tensor& given = first->get<Tensor>();
  const CalibrationSet set{signature, inputs, given.size(0), given.dim() > example.dim()};
  check(set.samples > 0, "{}: it holds no samples", paths[0]);

  const int64_t example_batch = example.dim() > 0 ? example.size(0) : 1;
  for (const int64_t batch : {std::min(set.samples, kMaxBatch), example_batch}) {
    const int64_t count = set.is_stacked ? 1 : batch;
    if (!set.fits_in_calls_of(count)) continue;
    // The last call overlaps the one before it if the samples do not divide evenly.
    std::vector<Values> calls;
    for (int64_t start = 0; start < set.samples; start += count)
      calls.push_back(set.slice(std::min(start, set.samples - count), count));
    return calls;
  }
  return {inputs};
}

}  // namespace taper::detail
