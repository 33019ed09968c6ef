#include "cli/outputs.h"

#include "base/platform/files.h"
#include "formats/tensors/tensor_files.h"

namespace taper::cli {
namespace {

using namespace detail;

std::vector<std::string> files_behind(const std::string& input) {
  std::vector<std::string> files;
  try {
    files = shards_of(input);
  } catch (const Error& error) {  // The command reports it when it reads the file.
    rethrow_if_interrupted(error);
  }
  files.push_back(input);
  return files;
}

}  // namespace

void check_outputs(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& output = outputs[i];
    const auto is_output = [&](const std::string& path) {
      return !path.empty() && about(output, [&] { return platform::is_same_file(output, path); });
    };
    if (output.empty()) continue;
    check(std::none_of(outputs.begin(), outputs.begin() + static_cast<ptrdiff_t>(i), is_output),
          "{}: two outputs would go to this file. Give each a name of its own", output);
    for (const std::string& input : inputs) {
      check(std::ranges::none_of(files_behind(input), is_output),
            "{}: the output would replace the input {}. Give the output another name", output, input);
    }
  }
}

void check_outputs(const Options& options) {
  std::vector<std::string> inputs{options.path, options.baseline};
  inputs.insert(inputs.end(), options.inputs.begin(), options.inputs.end());
  inputs.insert(inputs.end(), options.plugins.begin(), options.plugins.end());
  check_outputs({options.output, options.trace, options.html}, inputs);
}

}  // namespace taper::cli
