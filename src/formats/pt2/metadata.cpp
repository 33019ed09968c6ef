#include "formats/pt2/metadata.h"

namespace taper::detail {
namespace {

// Returns a source file's path from its package on, or only the file's name if it is in no package.
// `backslash` is how the text spells Windows' separator, which JSON doubles.
std::string_view portable_path(std::string_view path, std::string_view backslash) {
  // Python names generated code "<eval_with_key>.5 from /folder/file.py:12 in wrapped".
  const bool is_absolute = path.starts_with('/') || path.starts_with(backslash) || path.starts_with('<') ||
                           (path.size() > 1 && path[1] == ':');
  size_t start = 0;
  for (size_t i = 0; is_absolute && i < path.size(); ++i) {
    const bool is_backslash = path.substr(i).starts_with(backslash);
    if (path[i] != '/' && !is_backslash) continue;
    start = i + (is_backslash ? backslash.size() : 1);
    if (path.substr(0, i).ends_with("-packages")) break;
    i = start - 1;
  }
  return path.substr(start);
}

// Turns each line of the form `File "model.py", line 12, in forward` into `model.py(12): forward`, with the
// innermost frame first.
std::string frames_of(std::string_view traceback) {
  constexpr std::string_view kFile = "File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kIn = ", in ";
  std::vector<std::string> frames;
  while (!traceback.empty()) {
    std::string_view line = traceback.substr(0, traceback.find('\n'));
    traceback.remove_prefix(std::min(line.size() + 1, traceback.size()));
    line.remove_prefix(std::min(line.find_first_not_of(' '), line.size()));
    const size_t number = line.rfind(kLine);
    const size_t function = line.find(kIn, number);
    if (!line.starts_with(kFile) || function == std::string_view::npos || number < kFile.size()) continue;
    const auto part = [&](size_t begin, size_t end) { return line.substr(begin, end - begin); };
    frames.push_back(format("{}({}): {}", part(kFile.size(), number), part(number + kLine.size(), function),
                            line.substr(function + kIn.size())));
  }
  std::ranges::reverse(frames);
  return join(frames, "\n");
}

}  // namespace

std::string_view metadata_of(const Json& node, const char* name) {
  const std::optional<Json> metadata = node.find("metadata");
  const std::optional<Json> found = metadata ? metadata->find(name) : std::nullopt;
  return found && found->is_string() ? found->string() : "";
}

std::string with_portable_tracebacks(std::string_view json) {
  constexpr std::string_view kFile = R"(File \")";
  constexpr std::string_view kEnd = R"(\", line )";
  std::string result;
  for (size_t start = json.find(kFile); start != std::string_view::npos; start = json.find(kFile)) {
    result += json.substr(0, start + kFile.size());
    json.remove_prefix(start + kFile.size());
    const size_t quote = json.find('"');
    if (quote == 0 || quote == std::string_view::npos || !json.substr(quote - 1).starts_with(kEnd)) continue;
    result += portable_path(json.substr(0, quote - 1), R"(\\)");
    json.remove_prefix(quote - 1);
  }
  result += json;
  return result;
}

std::string portable_stack(std::string_view stack) {
  std::vector<std::string_view> frames;
  while (!stack.empty()) {
    const std::string_view frame = stack.substr(0, stack.find('\n'));
    stack.remove_prefix(std::min(frame.size() + 1, stack.size()));
    frames.push_back(portable_path(frame, R"(\)"));
  }
  return join(frames, "\n");
}

void NodeLocator::locate(Node& node, const Json& json) {
  const auto [known, is_new] = stacks_.try_emplace(metadata_of(json, "stack_trace"));
  if (is_new && !known->first.empty()) known->second = std::make_shared<std::string>(frames_of(known->first));
  node.sources = source_info_of(node, known->second);
}

}  // namespace taper::detail
