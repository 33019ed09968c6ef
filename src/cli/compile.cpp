// `taper compile`: a model's GPU kernels, ahead of time.
#include <taper/gpu.h>

#include "base/optional_parts.h"
#include "cli/inputs.h"
#include "cli/report.h"
#include "runtime/instance.h"

namespace taper::cli {
namespace {

// Those that are not constants. With no files there are none, which stands for the archive's samples.
TensorList given_inputs(const Options& options) {
  if (options.inputs.empty()) return {};
  const Program outline =
      load(options.path,
           {.model = options.load.model, .mmap = options.load.mmap, .device = "meta", .quiet = true});
  const detail::Values leaves = read_inputs(outline, options.inputs);
  detail::Values given;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!outline.instance_().model().signature.inputs[i].is_constant) given.push_back(leaves[i]);
  }
  return detail::as_tensors(given);
}

}  // namespace

int compile_kernels(const Options& options) {
  const TensorList inputs = given_inputs(options);
  if constexpr (TAPER_HAS_GPU) {
    const std::vector<std::string> kernels =
        gpu::compile(options.path, options.architecture, options.output, inputs, options.load);
    Report()
        .add("architecture", options.architecture)
        .add("directory", options.output)
        .add("kernels", kernels)
        .print(options.json);
    return 0;
  }
  detail::fail_not_built("GPUs (TAPER_GPU)");
}

}  // namespace taper::cli
