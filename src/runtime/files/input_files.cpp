#include "runtime/files/input_files.h"

#include <algorithm>

#include "runtime/inputs.h"
#include "runtime/session.h"

namespace taper::detail {
namespace {

// Whether the file held a bare tensor, a tuple or a list of tensors, or what numpy.savez() was given by
// position. The loader makes up names for those.
bool has_made_up_names(const TensorDict& tensors, const std::vector<std::string>& input_names) {
  size_t position = 0;
  for (const auto& [name, tensor] : tensors) {
    const bool is_made_up = name == std::to_string(position) || name == format("arr_{}", position) ||
                            (name == "tensor" && tensors.size() == 1);
    if (!is_made_up || std::ranges::count(input_names, name) > 0) return false;
    ++position;
  }
  return true;
}

}  // namespace

Values read_input_files(const Program& program, const std::vector<std::string>& paths) {
  if (paths.empty()) return sample_leaves(program.session_());
  const std::vector<std::string> input_names = program.input_names();
  TensorDict named;
  TensorList positional;
  for (const std::string& path : paths) {
    const TensorDict tensors = load_tensors(path);
    const bool is_positional = has_made_up_names(tensors, input_names);
    for (const auto& [name, tensor] : tensors) {
      if (is_positional) {
        positional.push_back(tensor);
      } else {
        check(!named.contains(name), "{}: input '{}' is given twice", path, name);
        named[name] = tensor;
      }
    }
  }
  if (named.empty()) return leaves_for(program.session_(), positional);
  size_t used = 0;
  for (const std::string& name : input_names) {
    if (named.contains(name) || used == positional.size()) continue;
    named[name] = positional[used];
    ++used;
  }
  check(used == positional.size(), "there are more input files than the model has inputs: {}",
        join(input_names));
  return leaves_for(program.session_(), named);
}

}  // namespace taper::detail
