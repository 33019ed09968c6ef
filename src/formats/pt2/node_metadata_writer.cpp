#include "formats/pt2/node_metadata_writer.h"

#include <ranges>

#include "formats/pt2/metadata.h"

namespace taper::detail {
namespace {

// Turns each line `model.py(12): forward` back into one of Python's, with the innermost frame last.
std::string traceback_of(const Node& node) {
  if (!node.sources || node.sources->empty() || !node.sources->front()->stack) return "";
  const std::string stack = portable_stack(*node.sources->front()->stack);
  std::vector<std::string> lines;
  for (std::string_view rest = stack; !rest.empty();) {
    const std::string_view frame = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(frame.size() + 1, rest.size()));
    const size_t close = frame.rfind("): ");
    const size_t open = frame.rfind('(', close);
    if (close == std::string_view::npos || open == std::string_view::npos) continue;
    lines.push_back(format("File \"{}\", line {}, in {}", frame.substr(0, open),
                           frame.substr(open + 1, close - open - 1), frame.substr(close + 3)));
  }
  return join(lines | std::views::reverse, "\n  ");
}

}  // namespace

NodeMetadataWriter::NodeMetadataWriter(const Exported& model) : model_(model) {
  for (const ModuleRecord& record : model.modules) types_[record.path] = record.type;
  enter(-1, "");
}

// The keys of a module's later calls end in "@1", "@2" and so on.
void NodeMetadataWriter::enter(int32_t call, const std::string& path) {
  std::string entry = call < 0 ? "" : entries_[call];
  if (entry.empty()) {
    const int earlier = call_counts_[path]++;
    const std::string& type = types_[path];
    entry = format("L__self__{}{},{},{}", path, earlier == 0 ? "" : format("@{}", earlier), path,
                   type.empty() ? "torch.nn.modules.module.Module" : type);
  }
  if (call >= 0) entries_[call] = entry;
  stack_.push_back({call, path, std::move(entry)});
}

void NodeMetadataWriter::move_to(const Node& node) {
  if (node.call >= 0 && model_.calls[node.call].path == node.module) {
    if (stack_.back().call == node.call) return;
    std::vector<int32_t> calls;
    for (int32_t call = node.call; call >= 0; call = model_.calls[call].caller) calls.push_back(call);
    stack_.resize(1);
    for (const int32_t call : calls | std::views::reverse) enter(call, model_.calls[call].path);
    return;
  }
  // A node with no record continues the calls of the node before it, as far as it lies inside their modules.
  const auto contains_node = [&](const Frame& frame) {
    return node.module == frame.path || node.module.starts_with(frame.path + ".");
  };
  while (stack_.size() > 1 && !contains_node(stack_.back())) stack_.pop_back();
  if (stack_.back().path != node.module) enter(-1, node.module);
}

JsonObject NodeMetadataWriter::write(const Node& node) {
  move_to(node);
  JsonObject metadata;
  if (const std::string traceback = traceback_of(node); !traceback.empty())
    metadata.add("stack_trace", traceback);
  metadata.add("nn_module_stack", join(stack_ | std::views::transform(&Frame::entry), ";"));
  return metadata;
}

std::vector<std::string> NodeMetadataWriter::modules() const {
  const auto paths = call_counts_ | std::views::keys;
  return {paths.begin(), paths.end()};
}

}  // namespace taper::detail
