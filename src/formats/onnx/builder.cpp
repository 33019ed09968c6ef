#include "formats/onnx/builder.h"

#include <taper/ops.h>

#include "base/scoped.h"
#include "core/dispatch/op.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail::onnx {
namespace {

constexpr int64_t kMostComparedBytes = 256;

// Equal for statements that have equal results. Nothing for one that draws numbers or holds a block.
std::optional<std::string> key_of(const Statement& statement) {
  if (statement.type.starts_with("Random")) return std::nullopt;
  std::string key = format("{} {}", statement.type, statement.outputs.size());
  for (const std::string& input : statement.inputs) key += format(" {}:{}", input.size(), input);
  for (const auto& [name, value] : statement.attributes) {
    if (std::holds_alternative<std::shared_ptr<Block>>(value)) return std::nullopt;
    const auto show = []<class T>(const T& item) {
      if constexpr (std::is_same_v<T, Texts>)
        return join(item);
      else if constexpr (std::is_same_v<T, std::shared_ptr<Block>>)
        return std::string();
      else
        return format("{}", item);
    };
    key += format(" {}={}", name, std::visit(show, value));
  }
  return key;
}

void keep_needed(Block& block, std::set<std::string>& needed, std::set<std::string>& refused) {
  for (const Port& port : block.outputs) needed.insert(port.name);
  std::vector<Statement> kept;
  for (auto s = block.statements.rbegin(); s != block.statements.rend(); ++s) {
    if (std::ranges::none_of(s->outputs, [&](const std::string& name) { return needed.contains(name); }))
      continue;
    if (s->type.empty()) refused.insert(s->origin);
    needed.insert(s->inputs.begin(), s->inputs.end());
    for (const Attribute& attribute : s->attributes) {
      if (const auto* inner = std::get_if<std::shared_ptr<Block>>(&attribute.value))
        keep_needed(**inner, needed, refused);
    }
    kept.push_back(std::move(*s));
  }
  block.statements.assign(std::make_move_iterator(kept.rbegin()), std::make_move_iterator(kept.rend()));
}

}  // namespace

std::string Builder::claim(const std::string& wanted) {
  std::string name = wanted;
  while (name.empty() || !taken_.insert(name).second) name = format("{}_{}", wanted, ++count_);
  return name;
}

Name Builder::constant(const Tensor& tensor, const std::string& text) {
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  const bool is_compared = text.empty() && nbytes(tensor) <= kMostComparedBytes;
  Name& name = constants_[is_compared ? format("{} {} {}", tensor.dtype(), tensor.shape(),
                                               raw_bytes(tensor.contiguous()))
                                      : view_key(tensor)];
  if (!name.text.empty()) return name;
  name = text.empty() ? fresh(tensor.dtype()) : Name(text, tensor.dtype());
  initializers_.push_back({name.text, values_[name.text] = tensor});
  return name;
}

Tensor Builder::value_of(const Name& name) const {
  const auto found = values_.find(name.text);
  return found == values_.end() ? Tensor() : found->second;
}

Names Builder::add(const std::string& type, const Names& inputs, const std::vector<DType>& results,
                   const Attributes& attributes) {
  Statement statement{type, {}, Texts(results.size()), attributes, ""};
  for (const Name& input : inputs) statement.inputs.push_back(input.text);
  while (!statement.inputs.empty() && statement.inputs.back().empty()) statement.inputs.pop_back();
  const std::optional<std::string> key = key_of(statement);
  for (const Scope& scope : scopes_) {
    if (key && scope.known.contains(*key)) return scope.known.at(*key);
  }
  Names names;
  for (size_t i = 0; i < results.size(); ++i)
    statement.outputs[i] = names.emplace_back(fresh(results[i])).text;
  statement.origin = format("{}/{}_{}", module, type, ++count_);
  block().statements.push_back(std::move(statement));
  if (key) scopes_.back().known[*key] = names;
  return names;
}

Name Builder::refuse(DType dtype, const std::string& what) {
  Name name = fresh(dtype);
  block().statements.push_back({"", {}, {name.text}, {}, what});
  return name;
}

void Builder::output(const Name& value, const Port& port) {
  Statement copy{"Identity", {value.text}, {port.name}, {}, format("output_{}", ++count_)};
  if (value.dtype != port.dtype) {
    copy.type = "Cast";
    copy.attributes.emplace_back("to", code_of(port.dtype));
  }
  block().statements.push_back(std::move(copy));
  block().outputs.push_back(port);
}

std::shared_ptr<Block> Builder::nested(FunctionRef<void()> body) {
  scopes_.emplace_back();
  try {
    body();
  } catch (...) {
    scopes_.pop_back();
    throw;
  }
  auto made = std::make_shared<Block>(std::move(block()));
  scopes_.pop_back();
  return made;
}

Model Builder::finish() {
  std::set<std::string> needed;
  std::set<std::string> refused;
  for (const Port& port : block().inputs) needed.insert(port.name);
  keep_needed(block(), needed, refused);
  check(refused.empty(), "{} cannot be expressed in ONNX: {}",
        refused.size() == 1 ? "an operator" : format("{} operators", refused.size()), join(refused));
  std::erase_if(initializers_, [&](const Initializer& one) { return !needed.contains(one.name); });
  return {std::move(block()), std::move(initializers_), ""};
}

}  // namespace taper::detail::onnx
