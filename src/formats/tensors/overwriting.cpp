#include "formats/tensors/overwriting.h"

#include <algorithm>

#include "base/platform/files.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {
namespace {

std::vector<std::string> file_and_its_shards(const std::string& input) {
  std::vector<std::string> files;
  try {
    files = shards_of(input);
  } catch (const Error& error) {
    // The caller will report a bad file when it reads that file.
    rethrow_if_interrupted(error);
  }
  files.push_back(input);
  return files;
}

}  // namespace

void check_no_overwriting(const std::vector<std::string>& outputs, const std::vector<std::string>& inputs) {
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    if (output->empty()) continue;
    const auto is_this_output = [&](const std::string& path) {
      return !path.empty() &&
             with_error_context(*output, [&] { return platform::is_same_file(*output, path); });
    };
    check(std::none_of(outputs.begin(), output, is_this_output),
          "{}: two outputs would go to this file. Give each a name of its own", *output);
    for (const std::string& input : inputs) {
      check(std::ranges::none_of(file_and_its_shards(input), is_this_output),
            "{}: the output would replace the input {}. Give the output another name", *output, input);
    }
  }
}

}  // namespace taper::detail
