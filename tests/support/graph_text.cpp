#include "support/graph_text.h"

#include <taper/ops.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "core/dispatch/bind.h"
#include "graph/capture.h"

namespace taper::detail {
namespace {

std::optional<DType> dtype_named(std::string_view name) {
  for (const DType dtype : {DType::bool_, DType::uint8, DType::int8, DType::int16, DType::int32, DType::int64,
                            DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
    if (to_string(dtype) == name) return dtype;
  }
  return std::nullopt;
}

// Splits the text into words, quoted strings and punctuation. Line ends matter only in that they end
// comments.
class GraphLexer {
 public:
  explicit GraphLexer(std::string_view text) : rest_(text) {}

  bool peek(std::string_view token) {
    skip_spaces();
    return rest_.starts_with(token);
  }
  bool take(std::string_view token) {
    if (!peek(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }
  void expect(std::string_view token) { require(take(token), format("'{}'", token)); }
  void require(bool found, std::string_view expected) const {
    check(found, "expected {} in the graph's text, before: {}", expected, rest_.substr(0, rest_.find('\n')));
  }
  bool at_end() {
    skip_spaces();
    return rest_.empty();
  }
  // Takes `token` only if it comes next on the same line.
  bool take_on_line(std::string_view token) {
    const size_t next = std::min(rest_.find_first_not_of(' '), rest_.size());
    if (!rest_.substr(next).starts_with(token)) return false;
    rest_.remove_prefix(next + token.size());
    return true;
  }
  std::string_view take_line() {
    const std::string_view line = rest_.substr(0, rest_.find('\n'));
    rest_.remove_prefix(line.size());
    return line;
  }
  bool at_line_end() { return take_on_line("\n") || rest_.empty(); }

  // A name, with any dots, or a number.
  std::string_view peek_word() {
    skip_spaces();
    const auto is_word = [](char c) {
      return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.' || c == '-' || c == '+';
    };
    return {rest_.begin(), std::ranges::find_if_not(rest_, is_word)};
  }
  std::string word() {
    std::string found(peek_word());
    require(!found.empty(), "a name or a number");
    rest_.remove_prefix(found.size());
    return found;
  }
  // Takes `name=` if it comes next, and returns the name.
  std::string_view keyword() {
    const std::string_view name = peek_word();
    if (name.empty() || !rest_.substr(name.size()).starts_with('=')) return {};
    rest_.remove_prefix(name.size() + 1);
    return name;
  }
  // The rest of a string, after its opening quote. Escapes are not read.
  std::string quoted() {
    std::string text(rest_.substr(0, rest_.find('\'')));
    rest_.remove_prefix(text.size());
    expect("'");
    return text;
  }
  // Calls `item` for each element of a list with commas, and takes the closing bracket.
  void list(std::string_view close, FunctionRef<void()> item) {
    if (take(close)) return;
    item();
    while (take(",")) item();
    expect(close);
  }

 private:
  void skip_spaces() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_[0])) != 0) rest_.remove_prefix(1);
  }

  std::string_view rest_;
};

// What stands before the `=` of a node, or in a list of inputs.
struct Declaration {
  std::string name = {};  // Empty for "_".
  Value example = {};     // None if the type is to be inferred.
  uint64_t dynamic_dims = 0;
  bool is_pinned = false;
  bool is_list = false;
  std::vector<Declaration> items = {};
};

class GraphParser {
 public:
  explicit GraphParser(std::string_view text) : lexer_(text) {}

  ParsedGraph run() && {
    lexer_.expect("graph");
    Graph graph = block(&names_.input_names);
    lexer_.require(lexer_.at_end(), "the end");
    return {std::move(graph), std::move(names_)};
  }

 private:
  struct Scope {
    Graph graph;
    std::map<std::string, Value> values = {};
  };

  // The inputs, the nodes and the `return` of a graph or a block.
  Graph block(std::vector<std::string>* input_names = nullptr) {
    Scope scope{};
    lexer_.expect("(");
    lexer_.list(")", [&] {
      const Declaration input = declaration();
      const bool is_numbered = input.name.find_first_not_of("0123456789") == std::string::npos;
      if (input_names) input_names->push_back(is_numbered ? "" : input.name);
      scope.graph.inputs.push_back(define(scope, input, {}));
    });
    lexer_.expect(":");
    while (!lexer_.take("return")) scope.graph.nodes.push_back(node(scope));
    if (lexer_.at_line_end()) return std::move(scope.graph);
    scope.graph.outputs.push_back(value(scope));
    while (lexer_.take(",")) scope.graph.outputs.push_back(value(scope));
    return std::move(scope.graph);
  }

  Declaration declaration() {
    Declaration result;
    if (lexer_.take("_")) return result;
    if (lexer_.take("[")) {
      result.is_list = true;
      lexer_.list("]", [&] { result.items.push_back(declaration()); });
      return result;
    }
    lexer_.expect("%");
    result.name = lexer_.word();
    if (lexer_.take(":")) type(result);
    return result;
  }

  // Such as `int(8?)` or `float32[8?, 3] pinned(1, 0)`.
  void type(Declaration& result) {
    const std::string kind = lexer_.word();
    if (lexer_.take("(")) {
      result.example = number(lexer_.word());
      lexer_.expect("?)");
      return;
    }
    const std::optional<DType> dtype = dtype_named(kind);
    lexer_.require(dtype.has_value(), "a dtype");
    Shape shape;
    lexer_.expect("[");
    lexer_.list("]", [&] {
      shape.push_back(std::stoll(lexer_.word()));
      if (lexer_.take("?")) result.dynamic_dims |= uint64_t{1} << (shape.size() - 1);
    });
    Shape order = row_major_order(shape.size());
    result.is_pinned = lexer_.take("pinned");
    names_.show_layouts = names_.show_layouts || result.is_pinned;
    if (result.is_pinned && lexer_.take("(")) {
      order = {};
      lexer_.list(")", [&] { order.push_back(std::stoll(lexer_.word())); });
    }
    result.example = allocate({shape, dtype.value_or(DType::float32), dense_strides(shape, order)}, true);
  }

  // `inferred` is what the shape function gave for the value, or None.
  Value define(Scope& scope, const Declaration& declared, const Value& inferred) {
    if (declared.is_list) {
      TensorList tensors;
      for (size_t i = 0; i < declared.items.size(); ++i) {
        const Value item = inferred.is_none() ? Value() : Value(inferred.get<TensorList>().at(i));
        tensors.push_back(define(scope, declared.items[i], item).as<Tensor>());
      }
      return tensors;
    }
    if (declared.name.empty()) return {};
    Value example = declared.example.is_none() ? inferred : declared.example;
    check(!example.is_none(), "%{} needs a type, as its shape function gives none", declared.name);
    if (example.is<Scalar>())
      return scope.values[declared.name] = scope.graph.add_number(example.get<Scalar>());

    // The text does not give the strides of a view, so they come from the shape function.
    const bool is_as_inferred = inferred.is<Tensor>() && !declared.is_pinned &&
                                inferred.get<Tensor>().shape() == example.get<Tensor>().shape() &&
                                inferred.get<Tensor>().dtype() == example.get<Tensor>().dtype();
    const auto& like = (is_as_inferred ? inferred : example).get<Tensor>();
    const uint64_t dynamic_dims =
        declared.example.is_none() ? like.impl_().dynamic_dims : declared.dynamic_dims;
    const Tensor tensor = scope.graph.add_tensor(like, dynamic_dims);
    scope.graph.pinned[symbol_of(tensor)] = declared.is_pinned;
    scope.values[declared.name] = tensor;
    return tensor;
  }

  Node node(Scope& scope) {
    std::vector<Declaration> results;
    if (lexer_.peek("%") || lexer_.peek("[") || lexer_.peek("_"))
      lexer_.list("=", [&] { results.push_back(declaration()); });
    std::string callee = lexer_.word();
    std::vector<Argument> arguments;
    lexer_.expect("(");
    lexer_.list(")", [&] {
      const std::string_view name = lexer_.keyword();
      arguments.push_back({name, value(scope)});
    });

    const size_t dot = callee.find('.');
    Node made = dot == std::string::npos ? control_flow(callee, arguments)
                                         : operator_call(callee.replace(dot, 1, "::"), std::move(arguments));
    if (lexer_.take_on_line("[autocast=")) {
      made.autocast = dtype_named(lexer_.word());
      made.is_exact = !made.autocast;
      lexer_.expect("]");
    }
    if (lexer_.take_on_line("# ")) made.module = lexer_.take_line();
    while (!made.op && std::ssize(made.blocks) < (made.control == Control::scan ? 1 : 2)) {
      lexer_.word();
      made.blocks.push_back(block());
    }

    const Values inferred = infer_results(made);
    for (size_t i = 0; i < results.size(); ++i)
      made.outputs.push_back(define(scope, results[i], i < inferred.size() ? inferred[i] : Value()));
    return made;
  }

  static Node operator_call(const std::string& name, std::vector<Argument> arguments) {
    const Op* op = find_op(name);
    if (!op) fail("there is no operator {}", name);
    // The printer leaves out None, even for a parameter that has no default.
    const auto positional = std::ranges::count(arguments, std::string_view(), &Argument::name);
    for (const Parameter& parameter :
         op->parameters.subspan(std::min<size_t>(positional, op->parameters.size()))) {
      const bool is_given = std::ranges::count(arguments, parameter.name, &Argument::name) > 0;
      if (!is_given && parameter.optional && !parameter.default_value)
        arguments.push_back({parameter.name, {}});
    }
    return Node{op, bind_arguments(*op, arguments)};
  }

  Node control_flow(const std::string& name, const std::vector<Argument>& arguments) const {
    const std::map<std::string, Control> kinds{
      {"cond", Control::cond}, {"while_loop", Control::while_loop}, {"scan", Control::scan}};
    lexer_.require(kinds.contains(name), "an operator with its namespace, such as aten.relu");
    Node made{.control = kinds.at(name)};
    for (const auto& [keyword, argument] : arguments) {
      if (keyword == "carried")
        made.carried = argument.as<int64_t>();
      else if (keyword == "scanned")
        made.scanned = argument.as<int64_t>();
      else if (keyword == "reversed")
        made.reversed = argument.as<bool>();
      else
        made.inputs.push_back(argument);
    }
    return made;
  }

  // The results as a Capture would declare them, or nothing if the shape function cannot tell.
  static Values infer_results(const Node& node) {
    if (!node.op) return {};
    Graph scratch;
    Values results;
    try {
      const DispatchGuard autocast(dispatch_state().with_autocast_type(node.autocast));
      const Capture capture(scratch, scratch.nodes, Capture::Depth::whole);
      call(*node.op, node.inputs, results);
    } catch (const Error&) {
      return {};
    } catch (const Undecided&) {
      return {};
    }
    return results;
  }

  Value value(const Scope& scope) {
    if (lexer_.take("%")) {
      const std::string name = lexer_.word();
      check(scope.values.contains(name), "%{} is not defined", name);
      return scope.values.at(name);
    }
    if (lexer_.take("'")) return std::string_view(lexer_.quoted());
    if (lexer_.take("[")) return list(scope);
    const std::string word = lexer_.word();
    if (word == "const") return constant();
    if (word == "None") return {};
    if (word == "strided") return Layout::strided;
    if (word == "contiguous_format") return MemoryFormat::contiguous_format;
    if (word == "channels_last") return MemoryFormat::channels_last;
    if (const std::optional<DType> dtype = dtype_named(word)) return *dtype;
    return number(word);
  }

  static Scalar number(const std::string& word) {
    if (word == "True" || word == "False") return word == "True";
    const bool is_integer = word.find_first_not_of("-0123456789") == std::string::npos;
    return is_integer ? Scalar(std::stoll(word)) : Scalar(std::stod(word));
  }

  Value list(const Scope& scope) {
    Values items;
    lexer_.list("]", [&] { items.push_back(value(scope)); });
    if (!std::ranges::all_of(items, &Value::is<Scalar>)) return as_tensors(items);
    SizeList sizes;
    Floats floats;
    for (const Value& item : items) {
      if (item.get<Scalar>().is_floating_point())
        floats.push_back(item.as<double>());
      else
        sizes.push_back(item.as<Size>());
    }
    lexer_.require(sizes.empty() || floats.empty(), "a list of only ints or only floats");
    return floats.empty() ? Value(sizes) : Value(floats);
  }

  Tensor constant() {
    Declaration declared;
    type(declared);
    const auto& example = declared.example.get<Tensor>();
    if (lexer_.take("{")) {
      std::vector<double> elements;
      lexer_.list("}", [&] { elements.push_back(number(lexer_.word()).to<double>()); });
      return tensor(elements).to(example.dtype()).view(example.shape());
    }
    Tensor made = arbitrary_tensor(example, ++constant_count_);
    if (!lexer_.take("@")) return made;
    const std::string name = lexer_.word();
    const Tensor& shared = named_constants_.try_emplace(name, made).first->second;
    names_.constant_names[view_key(shared)] = name;
    return shared;
  }

  GraphLexer lexer_;
  PrintOptions names_;
  std::map<std::string, Tensor> named_constants_;
  uint64_t constant_count_ = 0;
};

}  // namespace

ParsedGraph parse_graph(std::string_view text) { return GraphParser(text).run(); }

Tensor arbitrary_tensor(const Tensor& example, uint64_t seed) {
  std::mt19937_64 engine(seed);
  std::vector<double> elements(example.numel());
  for (double& element : elements) {
    const double fraction = static_cast<double>(engine() % 1001) / 1000;
    element = is_integral(example.dtype()) ? static_cast<double>(fraction > 0.5) : 2 * fraction - 1;
  }
  const Tensor result = allocate({example.shape(), example.dtype(), example.strides()});
  return result.copy_(tensor(elements).view(example.shape()));
}

}  // namespace taper::detail
