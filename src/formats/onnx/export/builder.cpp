#include "formats/onnx/export/builder.h"

#include <taper/ops.h>

#include "base/scoped.h"
#include "core/dispatch/op.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail::onnx {
namespace {

constexpr int64_t kMaxComparedBytes = 256;

// Returns a key that is equal for nodes with equal results. A node that is random or has a subgraph has none.
std::optional<std::string> key_of(const NodeProto& proto) {
  if (proto.type.starts_with("Random")) return std::nullopt;
  std::string key = format("{} {}", proto.type, proto.outputs.size());
  for (const std::string& input : proto.inputs) key += format(" {}:{}", input.size(), input);
  for (const auto& [name, value] : proto.attributes) {
    if (std::holds_alternative<std::shared_ptr<GraphProto>>(value)) return std::nullopt;
    const auto show = []<class T>(const T& item) {
      if constexpr (std::is_same_v<T, Strings>)
        return join(item);
      else if constexpr (std::is_same_v<T, std::shared_ptr<GraphProto>>)
        return std::string();
      else
        return format("{}", item);
    };
    key += format(" {}={}", name, std::visit(show, value));
  }
  return key;
}

// Removes the nodes that no output needs. It adds the names that are read to `needed`, and the texts of the
// remaining placeholders to `refused`.
void keep_needed(GraphProto& graph, std::set<std::string>& needed, std::set<std::string>& refused) {
  for (const ValueInfo& info : graph.outputs) needed.insert(info.name);
  std::vector<NodeProto> kept;
  for (auto s = graph.nodes.rbegin(); s != graph.nodes.rend(); ++s) {
    if (std::ranges::none_of(s->outputs, [&](const std::string& name) { return needed.contains(name); }))
      continue;
    if (s->type.empty()) refused.insert(s->name);
    needed.insert(s->inputs.begin(), s->inputs.end());
    for (const Attribute& attribute : s->attributes) {
      if (const auto* inner = std::get_if<std::shared_ptr<GraphProto>>(&attribute.value))
        keep_needed(**inner, needed, refused);
    }
    kept.push_back(std::move(*s));
  }
  graph.nodes.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

}  // namespace

std::string Builder::claim(const std::string& wanted) {
  std::string name = wanted;
  while (name.empty() || !taken_.insert(name).second) name = format("{}_{}", wanted, ++count_);
  return name;
}

OnnxValue Builder::constant(const Tensor& tensor, const std::string& text) {
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  const bool is_compared = text.empty() && nbytes(tensor) <= kMaxComparedBytes;
  const std::string key =
      is_compared ? format("{} {} {}", tensor.dtype(), tensor.shape(), raw_bytes(tensor.contiguous()))
                  : view_key(tensor);
  OnnxValue& name = constants_[key];
  if (!name.text.empty()) return name;
  name = text.empty() ? fresh(tensor.dtype()) : OnnxValue(text, tensor.dtype());
  values_[name.text] = tensor;
  initializers_.push_back({name.text, tensor});
  return name;
}

Tensor Builder::value_of(const OnnxValue& name) const {
  const auto found = values_.find(name.text);
  return found == values_.end() ? Tensor() : found->second;
}

OnnxValues Builder::add(const std::string& type, const OnnxValues& inputs, const std::vector<DType>& results,
                        const Attributes& attributes) {
  NodeProto proto{type, {}, Strings(results.size()), attributes, ""};
  for (const OnnxValue& input : inputs) proto.inputs.push_back(input.text);
  while (!proto.inputs.empty() && proto.inputs.back().empty()) proto.inputs.pop_back();
  const std::optional<std::string> key = key_of(proto);
  for (const Scope& scope : scopes_) {
    if (key && scope.known.contains(*key)) return scope.known.at(*key);
  }
  OnnxValues names;
  for (size_t i = 0; i < results.size(); ++i) {
    names.push_back(fresh(results[i]));
    proto.outputs[i] = names.back().text;
  }
  proto.name = format("{}/{}_{}", module, type, ++count_);
  graph().nodes.push_back(std::move(proto));
  if (key) scopes_.back().known[*key] = names;
  return names;
}

OnnxValue Builder::refuse(DType dtype, const std::string& what) {
  OnnxValue name = fresh(dtype);
  graph().nodes.push_back({"", {}, {name.text}, {}, what});
  return name;
}

void Builder::output(const OnnxValue& value, const ValueInfo& info) {
  NodeProto copy{"Identity", {value.text}, {info.name}, {}, format("output_{}", ++count_)};
  if (value.dtype != info.dtype) {
    copy.type = "Cast";
    copy.attributes.emplace_back("to", code_of(info.dtype));
  }
  graph().nodes.push_back(std::move(copy));
  graph().outputs.push_back(info);
}

std::shared_ptr<GraphProto> Builder::nested(FunctionRef<void()> body) {
  scopes_.emplace_back();
  try {
    body();
  } catch (...) {
    scopes_.pop_back();
    throw;
  }
  auto made = std::make_shared<GraphProto>(std::move(graph()));
  scopes_.pop_back();
  return made;
}

Model Builder::finish() {
  std::set<std::string> needed;
  std::set<std::string> refused;
  for (const ValueInfo& info : graph().inputs) needed.insert(info.name);
  keep_needed(graph(), needed, refused);
  check(refused.empty(), "{} cannot be expressed in ONNX: {}",
        refused.size() == 1 ? "an operator" : format("{} operators", refused.size()), join(refused));
  std::erase_if(initializers_, [&](const Initializer& one) { return !needed.contains(one.name); });
  return {std::move(graph()), std::move(initializers_), ""};
}

}  // namespace taper::detail::onnx
