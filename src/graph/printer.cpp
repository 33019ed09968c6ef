#include "graph/printer.h"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <utility>

namespace taper::detail {
namespace {

constexpr int64_t kMaxPrintedElements = 8;
// A longer list of inputs is printed with one input on each line.
constexpr size_t kMaxHeaderWidth = 100;

// Names and strings come from the user's file, so they must not be able to break a line or steer a terminal.
std::string escape_text(std::string_view text) {
  constexpr std::string_view kHexDigits = "0123456789abcdef";
  std::string escaped;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '\\' || c == '\'')
      escaped += {'\\', c};
    else if (byte < ' ' || byte > '~')
      escaped += {'\\', 'x', kHexDigits[byte / 16], kHexDigits[byte % 16]};
    else
      escaped += c;
  }
  return escaped;
}

std::string quote_text(std::string_view text) { return "'" + escape_text(text) + "'"; }

// A name is quoted if it could be taken for a value's number, or for the text around it.
std::string print_name(std::string_view name) {
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  const auto is_plain = [&](char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.';
  };
  const bool needs_quotes = std::ranges::all_of(name, is_digit) || !std::ranges::all_of(name, is_plain);
  return needs_quotes ? quote_text(name) : std::string(name);
}

template <class Range, class Print>
std::string print_each(const Range& items, Print print) {
  std::vector<std::string> texts;
  texts.reserve(items.size());
  for (const auto& item : items) texts.push_back(print(item));
  return join(texts);
}

// "aten::add.Tensor" is written as in `torch.ops`: "aten.add.Tensor".
std::string print_callee(const Node& node) {
  constexpr std::array<std::string_view, 4> kControlNames{"no_operator", "cond", "while_loop", "scan"};
  if (!node.op) return std::string(kControlNames.at(static_cast<size_t>(node.control)));
  std::string name = escape_text(node.op->name);
  if (const size_t colons = name.find("::"); colons != std::string::npos) name.replace(colons, 2, ".");
  return name;
}

std::string_view block_name(const Node& node, size_t index) {
  if (node.control == Control::cond) return index == 0 ? "then" : "else";
  return node.control == Control::while_loop && index == 0 ? "condition" : "body";
}

std::string print_elements(const Tensor& constant) {
  std::vector<std::string> texts;
  for (int64_t i = 0; i < constant.numel(); ++i) {
    Geometry element(constant);
    for (int64_t rest = i; !element.shape.empty();) {
      element.offset += rest % element.shape.back() * element.strides.back();
      rest /= element.shape.back();
      element.erase(element.shape.size() - 1);
    }
    const Scalar number = make_view(element).item();
    // Six digits, so that 0.1 in float32 is not printed as 0.10000000149011612.
    texts.push_back(number.is_floating_point() ? show_digits(number.to<double>(), 6) : to_string(number));
  }
  return "{" + join(texts) + "}";
}

bool can_read_elements(const Tensor& constant) {
  // A Scalar cannot hold the largest values of uint64.
  return !is_meta(constant) && has_host_memory(constant.device()) && !storage_of(constant)->planned &&
         constant.dtype() != DType::uint64;
}

class GraphPrinter {
 public:
  // If there is a `wanted` node, its line is kept apart as well.
  GraphPrinter(const Graph& graph, const PrintOptions& options, const Node* wanted = nullptr)
      : options_(options), wanted_(wanted) {
    const DispatchGuard guard(dispatch_state().for_internal_work());  // It reads constants' elements.
    print_block("graph", graph, options.input_names, "");
  }

  std::string text;
  std::string wanted_line;

 private:
  // Each block has symbols of its own.
  struct Scope {
    const Graph& graph;
    std::unordered_map<Symbol, std::string> names = {};
  };

  void print_block(std::string_view title, const Graph& graph, std::span<const std::string> input_names,
                   const std::string& indent) {
    Scope scope{graph};
    std::vector<std::string> inputs;
    inputs.reserve(graph.inputs.size());
    for (size_t i = 0; i < graph.inputs.size(); ++i)
      inputs.push_back(define(scope, graph.inputs[i], i < input_names.size() ? input_names[i] : ""));
    std::string header = join(inputs);
    if (header.size() > kMaxHeaderWidth) header = "\n    " + indent + join(inputs, ",\n    " + indent);
    text += format("{}{}({}):\n", indent, title, header);

    for (const Node& node : graph.nodes) {
      const std::string line = print_line(scope, node);
      if (&node == wanted_) wanted_line = line;
      text += format("{}  {}\n", indent, line);
      for (size_t i = 0; i < node.blocks.size(); ++i)
        print_block(block_name(node, i), node.blocks[i], {}, indent + "    ");
    }
    const std::string outputs = print_each(graph.outputs, [&](const Value& v) { return use(scope, v); });
    text += format("{}  return{}{}\n", indent, outputs.empty() ? "" : " ", outputs);
  }

  std::string print_line(Scope& scope, const Node& node) {
    std::string line = format("{}({})", print_callee(node), join(print_arguments(scope, node)));
    if (!node.outputs.empty())
      line = print_each(node.outputs, [&](const Value& v) { return define(scope, v); }) + " = " + line;
    if (node.autocast) line += format(" [autocast={}]", *node.autocast);
    if (node.is_exact) line += " [autocast=off]";
    if (!node.module.empty()) line += "  # " + escape_text(node.module);
    return line;
  }

  std::vector<std::string> print_arguments(const Scope& scope, const Node& node) const {
    const bool has_schema = node.op && node.op->parameters.size() == node.inputs.size();
    std::vector<std::string> arguments;
    bool by_position = true;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Value& argument = node.inputs[i];
      const Parameter* parameter = has_schema ? &node.op->parameters[i] : nullptr;
      by_position = by_position && (!parameter || is_required_tensor(*parameter));
      if (by_position)
        arguments.push_back(use(scope, argument));
      else if (!is_default(scope, *parameter, argument))
        arguments.push_back(format("{}={}", parameter->name, use(scope, argument)));
    }
    if (node.carried != 0) arguments.push_back(format("carried={}", node.carried));
    if (node.scanned != 0) arguments.push_back(format("scanned={}", node.scanned));
    if (node.reversed) arguments.emplace_back("reversed=True");
    return arguments;
  }

  static bool is_required_tensor(const Parameter& parameter) {
    if (parameter.keyword_only) return false;
    return parameter.type == Type::tensors || (parameter.type == Type::tensor && !parameter.optional);
  }

  bool is_default(const Scope& scope, const Parameter& parameter, const Value& argument) const {
    if (!parameter.default_value && !parameter.constant) return parameter.optional && argument.is_none();
    if (!is_constant(argument)) return false;
    const Value fallback = parameter.constant ? *parameter.constant : parameter.default_value();
    // A Scalar's kind affects type promotion, but 1 and 1.0 are the same `float`, as 0 and False are one
    // `bool`.
    if (parameter.type != Type::scalar && argument.is<Scalar>() && fallback.is<Scalar>())
      return argument.get<Scalar>().to<Complex>() == fallback.get<Scalar>().to<Complex>();
    return use(scope, argument) == use(scope, fallback);
  }

  // Names a new value, and returns its declaration. A result that is not kept is printed as "_".
  std::string define(Scope& scope, const Value& value, std::string_view name = {}) {
    if (value.is<TensorList>())
      return "[" + print_each(value.get<TensorList>(), [&](const Tensor& t) { return define(scope, t); }) +
             "]";
    const Symbol symbol = symbol_of(value);
    if (symbol == kNoSymbol) return "_";
    const bool is_named = !name.empty() && taken_names_.emplace(name).second;
    const std::string label = "%" + (is_named ? print_name(name) : std::to_string(next_number_++));
    // Only an invalid graph defines a symbol twice. Both definitions then show the same name.
    const std::string& kept = scope.names.try_emplace(symbol, label).first->second;
    return format("{}: {}{}", kept, print_type(value), print_layout(scope.graph, value));
  }

  std::string print_layout(const Graph& graph, const Value& value) const {
    const Symbol symbol = symbol_of(value);
    const bool is_pinned = symbol >= 0 && symbol < graph.symbol_count() && graph.pinned[symbol];
    if (!options_.show_layouts || !is_pinned || !value.is<Tensor>()) return "";
    const auto& tensor = value.get<Tensor>();
    if (is_dense(tensor, row_major_order(tensor.dim()))) return " pinned";
    return format(" pinned({})", join(order_of(tensor)));
  }

  std::string use(const Scope& scope, const Value& value) const {
    constexpr std::array<std::string_view, 4> kMemoryFormats{"contiguous_format", "preserve_format",
                                                             "channels_last", "channels_last_3d"};
    const auto list = [&](const auto& items) {
      return "[" + print_each(items, [&](const auto& item) { return use(scope, Value(item)); }) + "]";
    };
    if (const Symbol symbol = symbol_of(value); symbol != kNoSymbol) {
      const auto found = scope.names.find(symbol);
      return found != scope.names.end() ? found->second : "<undefined>";
    }
    if (value.is<Tensor>()) return print_constant(value.get<Tensor>());
    if (value.is<TensorList>()) return list(value.get<TensorList>());
    if (value.is<SizeList>()) return list(value.get<SizeList>());
    if (value.is<Floats>()) return list(value.get<Floats>());
    if (value.is<std::string>()) return quote_text(value.get<std::string>());
    if (value.is<DType>()) return to_string(value.get<DType>());
    if (value.is<Device>()) return quote_text(to_string(value.get<Device>()));
    if (value.is<Layout>()) return "strided";
    if (value.is<MemoryFormat>())
      return std::string(kMemoryFormats.at(static_cast<size_t>(value.get<MemoryFormat>())));
    return to_string(value);
  }

  std::string print_constant(const Tensor& constant) const {
    if (is_wrapped(constant) && can_read_elements(constant)) return to_string(constant.item());
    const std::string declaration = "const " + print_type(constant);
    if (is_meta(constant)) return declaration + " on 'meta'";
    const auto name = options_.constant_names.find(view_key(constant));
    if (name != options_.constant_names.end()) return declaration + " @" + print_name(name->second);
    if (is_meta(constant) || !has_host_memory(constant.device()))
      return format("{} on '{}'", declaration, constant.device());
    const bool shows_elements = constant.numel() <= kMaxPrintedElements && can_read_elements(constant);
    return shows_elements ? declaration + " " + print_elements(constant) : declaration;
  }

  const PrintOptions& options_;
  const Node* wanted_;
  std::set<std::string, std::less<>> taken_names_;
  int64_t next_number_ = 0;
};

}  // namespace

std::string print_graph(const Graph& graph, const PrintOptions& options) {
  return GraphPrinter(graph, options).text;
}

std::string print_node(const Graph& graph, const Node& node) {
  return GraphPrinter(graph, {}, &node).wanted_line;
}

std::string print_type(const Value& value) {
  if (value.is<Tensor>()) {
    const auto& tensor = value.get<Tensor>();
    std::vector<std::string> sizes;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim)
      sizes.push_back(format("{}{}", tensor.size(dim), is_dynamic_dim(tensor, dim) ? "?" : ""));
    return format("{}[{}]", tensor.dtype(), join(sizes));
  }
  if (!value.is<Scalar>()) return value.kind();
  const auto& number = value.get<Scalar>();
  std::string_view kind = "float";
  if (number.is_bool()) kind = "bool";
  if (number.is_integer()) kind = "int";
  if (number.is_complex()) kind = "complex";
  return format("{}({}{})", kind, number.example_(), number.id_() == kNoSymbol ? "" : "?");
}

}  // namespace taper::detail
