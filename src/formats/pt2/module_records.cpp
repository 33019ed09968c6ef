#include "formats/pt2/module_records.h"

#include "base/text.h"
#include "formats/pt2/metadata.h"

namespace taper::detail {
namespace {

constexpr std::string_view kSlice = "slice(";

// Removes and returns the text before the first separator that is not in parentheses.
std::string_view take_field(std::string_view& text, char separator) {
  size_t end = 0;
  for (int depth = 0; end < text.size() && (text[end] != separator || depth > 0); ++end) {
    if (text[end] == '(') ++depth;
    if (text[end] == ')') --depth;
  }
  const std::string_view field = text.substr(0, end);
  text.remove_prefix(std::min(end + 1, text.size()));
  return field;
}

// Returns the position in a list of `length` of item `index` of a slice such as "slice(1, None, 2)".
int64_t position_in_list(std::string_view slice, int64_t index, int64_t length) {
  slice = slice.substr(kSlice.size(), slice.size() - kSlice.size() - 1);
  std::array<std::optional<int32_t>, 3> bounds;
  for (std::optional<int32_t>& bound : bounds) {
    const std::string_view field = take_field(slice, ',');
    bound = parse_decimal<int32_t>(field.substr(field.starts_with(' ') ? 1 : 0));
  }
  const int64_t step = bounds[2].value_or(1);
  const int64_t start = bounds[0].value_or(step > 0 ? 0 : -1);
  const int64_t first = start < 0 ? std::max<int64_t>(start + length, 0) : std::min(start, length - 1);
  return first + index * step;
}

void shift_calls(Graph& graph, int32_t shift) {
  for (Node& node : graph.nodes) {
    if (node.call >= 0) node.call += shift;
    for (Graph& block : node.blocks) shift_calls(block, shift);
  }
}

}  // namespace

ModuleRecordReader::ModuleRecordReader(const Json& module, Exported& out) : out_(out) {
  record_of("");
  for (const Json& entry : module["module_call_graph"].items()) {
    const std::optional<Json> path = entry.find("fqn");
    if (path && path->string().find('@') == std::string_view::npos) record_of(std::string(path->string()));
  }
  lists_modules_ = records_.size() > 1;
  for (const Json& node : module["graph"]["nodes"].items())
    find_renumbered_slices(metadata_of(node, "nn_module_stack"));
}

// A slice of a ModuleList numbers its items from 0, and a slice of a Sequential keeps their names.
void ModuleRecordReader::find_renumbered_slices(std::string_view stack) {
  if (stack.find(kSlice) == std::string_view::npos) return;
  while (!stack.empty()) {
    std::string_view entry = take_field(stack, ';');
    take_field(entry, ',');
    const std::string_view path = take_field(entry, ',');
    for (std::string_view rest = path; !rest.empty();) {
      if (!take_field(rest, '.').starts_with(kSlice) || (rest != "0" && !rest.starts_with("0."))) continue;
      renumbered_.insert(path.substr(0, path.size() - rest.size() - 1));
    }
  }
}

ModuleRecord& ModuleRecordReader::record_of(const std::string& path) {
  const auto [entry, is_new] = records_.try_emplace(path, out_.modules.size());
  if (is_new) out_.modules.push_back({path, ""});
  return out_.modules[entry->second];
}

void ModuleRecordReader::locate(Node& node, std::string_view stack) {
  const auto [known, is_new] = stacks_.try_emplace(stack);
  if (is_new) known->second = read_stack(stack);
  node.call = known->second;
  node.module = node.call < 0 ? "" : out_.calls[node.call].path;
}

int32_t ModuleRecordReader::read_stack(std::string_view stack) {
  int32_t call = -1;
  while (!stack.empty()) {
    std::string_view entry = take_field(stack, ';');
    const std::string_view key = take_field(entry, ',');
    const std::optional<std::string> path = resolve(take_field(entry, ','));
    if (!path) continue;
    if (ModuleRecord& record = record_of(*path); record.type.empty()) record.type = entry;
    if (path->empty()) continue;
    const auto [known, is_new] = calls_.try_emplace({call, key}, static_cast<int32_t>(out_.calls.size()));
    if (is_new) out_.calls.push_back({*path, call});
    call = known->second;
  }
  return call;
}

// A stack spells a path as the model's code reached the module, as in "layers.slice(1, None, None).0". This
// returns the module's path in the tree, or nothing if the module is not in the tree.
std::optional<std::string> ModuleRecordReader::resolve(std::string_view path) const {
  if (path.starts_with("_empty_nn_module_stack")) return std::nullopt;
  const std::string_view whole = path;
  std::string result;
  while (!path.empty()) {
    std::string name(take_field(path, '.'));
    const std::string prefix = result.empty() ? "" : result + ".";
    if (name.starts_with(kSlice) && name.ends_with(')')) {
      if (path.empty()) return std::nullopt;
      const bool is_renumbered = renumbered_.contains(whole.substr(0, whole.size() - path.size() - 1));
      const std::string slice = std::exchange(name, std::string(take_field(path, '.')));
      const std::optional<int32_t> index = parse_decimal<int32_t>(name);
      int64_t length = 0;
      while (records_.contains(prefix + std::to_string(length))) ++length;
      if (index && is_renumbered) name = std::to_string(position_in_list(slice, *index, length));
    }
    result = prefix + name;
  }
  if (lists_modules_ && !records_.contains(result)) return std::nullopt;
  return result;
}

void merge_module_records(Exported& other, Exported& out) {
  std::map<std::string, size_t> known;
  for (size_t i = 0; i < out.modules.size(); ++i) known[out.modules[i].path] = i;
  for (const ModuleRecord& record : other.modules) {
    const auto found = known.find(record.path);
    if (found == known.end())
      out.modules.push_back(record);
    else if (out.modules[found->second].type.empty())
      out.modules[found->second].type = record.type;
  }
  const auto shift = static_cast<int32_t>(out.calls.size());
  for (const ModuleCall& call : other.calls)
    out.calls.push_back({call.path, call.caller < 0 ? -1 : call.caller + shift});
  shift_calls(other.graph, shift);
}

}  // namespace taper::detail
