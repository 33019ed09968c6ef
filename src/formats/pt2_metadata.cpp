#include "formats/pt2_metadata.h"

namespace taper::detail {
namespace {

// The innermost module of "key,path,class;key,path,class".
std::string_view innermost_module(std::string_view text) {
  text = text.substr(text.rfind(';') + 1);
  text = text.substr(text.find(',') + 1);
  return text.substr(0, text.find(','));
}

// From a traceback's lines of the form: File "model.py", line 12, in forward
std::string frames_of(std::string_view traceback) {
  constexpr std::string_view kFile = "File \"", kLine = "\", line ", kIn = ", in ";
  std::vector<std::string> frames;
  while (!traceback.empty()) {
    std::string_view line = traceback.substr(0, traceback.find('\n'));
    traceback.remove_prefix(std::min(line.size() + 1, traceback.size()));
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    const size_t number = line.rfind(kLine), function = line.find(kIn, number);
    if (!line.starts_with(kFile) || function == std::string_view::npos || number < kFile.size()) continue;
    const auto part = [&](size_t begin, size_t end) { return line.substr(begin, end - begin); };
    frames.push_back(format("{}({}): {}", part(kFile.size(), number), part(number + kLine.size(), function),
                            line.substr(function + kIn.size())));
  }
  std::ranges::reverse(frames);
  return join(frames, "\n");
}

}  // namespace

void NodeLocator::locate(Node& node, const Json& json) {
  const std::optional<Json> metadata = json.find("metadata");
  const auto entry = [&](const char* name) {
    const std::optional<Json> found = metadata ? metadata->find(name) : std::nullopt;
    return found && found->is_string() ? found->string() : "";
  };
  node.module = innermost_module(entry("nn_module_stack"));
  const auto [known, is_new] = stacks_.try_emplace(entry("stack_trace"));
  if (is_new && !known->first.empty()) known->second = std::make_shared<std::string>(frames_of(known->first));
  node.places = place_of(node, known->second);
}

}  // namespace taper::detail
