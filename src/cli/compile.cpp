// `taper compile`, which compiles a model's GPU kernels ahead of time.
#include <taper/gpu.h>

#include "base/optional_parts.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "runtime/files/input_files.h"
#include "runtime/session.h"

namespace taper::cli {
namespace {

// The tensors in the input files, in the order of the model's inputs. With no files the list is empty, and
// gpu::compile() then uses the archive's sample inputs.
TensorList given_inputs(const Options& options) {
  if (options.inputs.empty()) return {};
  // Only the signature is needed, so the program is loaded without its data.
  const Program program =
      load(options.path,
           {.model = options.load.model, .mmap = options.load.mmap, .device = "meta", .quiet = true});
  const detail::Values leaves = detail::read_input_files(program, options.inputs);
  detail::Values given;
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!program.session_().model().signature.inputs[i].is_constant) given.push_back(leaves[i]);
  }
  return detail::as_tensors(given);
}

}  // namespace

int compile_kernels(const Options& options) {
  const TensorList inputs = given_inputs(options);
  if constexpr (TAPER_HAS_GPU) {
    const std::vector<std::string> kernels =
        taper::gpu::compile(options.path, options.architecture, options.output, inputs, options.load);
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
