#include "graph/verifier.h"

#include <algorithm>
#include <vector>

#include "core/dispatch/bind.h"
#include "graph/printer.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// Ends the search at the first fault. The node is null for a fault in a graph's inputs or outputs.
struct GraphFault {
  std::string description;
  const Node* node;
};

// Calls `body` for each tensor and each number in `value`, whether it is a constant or not.
void for_leaves(const Value& value, FunctionRef<void(const Value&)> body) {
  for_tensors(value, body);
  if (value.is<Scalar>()) body(value);
  if (!value.is<SizeList>()) return;
  for (const Size size : value.get<SizeList>()) body(size);
}

bool have_same_type(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.shape() == b.shape();
}

// Verifies one graph or block. Each has symbols of its own.
class GraphVerifier {
 public:
  // `owner` is the node that `graph` is a block of, if any.
  explicit GraphVerifier(const Graph& graph, const Node* owner = nullptr)
      : graph_(graph), owner_(owner), node_(owner), definitions_(graph.symbol_count()) {}

  void run() {
    const char* const title = owner_ ? "block" : "graph";
    for (size_t i = 0; i < graph_.inputs.size(); ++i) {
      const Value& input = graph_.inputs[i];
      require(owner_ || symbol_of(input) != kNoSymbol, "input {} of the graph is a constant", i);
      about_value("input", i, title, [&] { define(input); });
    }
    for (const Node& node : graph_.nodes) {
      node_ = &node;
      verify_node(node);
    }
    node_ = owner_;
    for (size_t i = 0; i < graph_.outputs.size(); ++i)
      about_value("output", i, title, [&] { use(graph_.outputs[i]); });
  }

 private:
  template <class... Arguments>
  void require(bool holds, const char* pattern, const Arguments&... arguments) const {
    if (!holds) throw GraphFault{format(pattern, arguments...), node_};
  }

  // Completes a fault from define() or use() with its subject, such as "argument 1 of the node".
  static void about_value(const char* role, size_t index, const char* owner, FunctionRef<void()> body) {
    try {
      body();
    } catch (GraphFault& fault) {
      fault.description = format("{} {} of the {} {}", role, index, owner, fault.description);
      throw;
    }
  }

  Value& definition_of(Symbol symbol) {
    require(symbol >= 0 && symbol < graph_.symbol_count(), "has symbol {}, but its graph has only {} symbols",
            symbol, graph_.symbol_count());
    return definitions_[symbol];
  }

  void define(const Value& value) {
    for_leaves(value, [&](const Value& leaf) {
      require(symbol_of(leaf) != kNoSymbol || leaf.is<Scalar>(), "is a tensor with no symbol");
      if (symbol_of(leaf) == kNoSymbol) return;
      require(!leaf.is<Tensor>() || is_meta(leaf.get<Tensor>()), "has both a symbol and data");
      Value& definition = definition_of(symbol_of(leaf));
      require(definition.is_none(), "is defined a second time");
      definition = leaf;
    });
  }

  void use(const Value& value) {
    for_leaves(value, [&](const Value& leaf) {
      if (symbol_of(leaf) == kNoSymbol) return;
      const Value& definition = definition_of(symbol_of(leaf));
      require(!definition.is_none(), "is used before it is defined");
      // A number may stand in a tensor's place, as in `x * size`.
      const bool is_number = leaf.is<Scalar>() || is_wrapped(leaf.get<Tensor>());
      const bool agrees =
          definition.is<Scalar>()
              ? is_number
              : leaf.is<Tensor>() && have_same_type(leaf.get<Tensor>(), definition.get<Tensor>());
      if (!agrees)
        require(false, "is used as {}, but defined as {}", print_type(leaf), print_type(definition));
    });
  }

  void verify_node(const Node& node) {
    for (size_t i = 0; i < node.inputs.size(); ++i)
      about_value("argument", i, "node", [&] { use(node.inputs[i]); });
    for (size_t i = 0; i < node.outputs.size(); ++i)
      about_value("result", i, "node", [&] { define(node.outputs[i]); });
    require(!node.autocast || !node.is_exact, "the node is marked with autocast both on and off");
    if (node.op) {
      verify_schema(node);
      verify_shapes(node);
    } else {
      verify_control_flow(node);
    }
  }

  void verify_schema(const Node& node) const {
    const Op& op = *node.op;
    require(node.control == Control::none && node.blocks.empty(), "an operator's node has control flow");
    require(node.inputs.size() == op.parameters.size(),
            "the node has {} arguments, but the schema has {}: {}", node.inputs.size(), op.parameters.size(),
            op.schema);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Value& argument = node.inputs[i];
      if (!is_bound(op.parameters[i], argument))
        require(false, "argument '{}' cannot be {}: {}", op.parameters[i].name, argument.kind(), op.schema);
    }
    require(has_schema_results(node), "the results are not those of the schema: {}", op.schema);
  }

  // Whether the argument is as bind_arguments() would leave it: nothing converts it when the node runs.
  static bool is_bound(const Parameter& parameter, const Value& argument) {
    Value bound = argument;
    return coerce(parameter, bound, Match::convert) && bound.kind() == argument.kind();
  }

  void verify_shapes(const Node& node) const {
    const std::optional<Values> expected = infer_results(node);
    if (!expected) return;
    for (size_t i = 0; i < std::min(node.outputs.size(), expected->size()); ++i) {
      const TensorList declared = tensors_in(node.outputs[i]);
      const TensorList inferred = tensors_in((*expected)[i]);
      if (!node.outputs[i].is<TensorList>() && (declared.empty() || inferred.empty())) continue;
      require(declared.size() == inferred.size(), "result {} lists {} tensors, but the operator gives {}", i,
              declared.size(), inferred.size());
      for (size_t j = 0; j < declared.size(); ++j) {
        if (!declared[j].defined() || !inferred[j].defined() || have_same_type(declared[j], inferred[j]))
          continue;
        require(false, "result {} is declared as {}, but the operator gives {}", i, print_type(declared[j]),
                print_type(inferred[j]));
      }
    }
  }

  static TensorList tensors_in(const Value& value) {
    if (value.is<TensorList>()) return value.get<TensorList>();
    return value.is<Tensor>() ? TensorList{value.get<Tensor>()} : TensorList();
  }

  // What the operator's shape function gives, or nothing if only a run can tell.
  std::optional<Values> infer_results(const Node& node) const {
    // The interpreter runs `view` as `reshape`, so a view need not suit the example's strides.
    const Op& op = node.op == &op_view::op ? op_reshape::op : *node.op;
    const bool returns_tensors = op.returns != Returns::nothing && op.returns != Returns::scalar;
    if (!returns_tensors || op.custom || op.has(Tag::data_dependent)) return std::nullopt;
    const Values examples = examples_of(node.inputs);
    Values results;
    // A ref or a direct rule calls other operators, and may fail only because one of those needs data.
    bool has_shape_function = false;
    try {
      has_shape_function = !op.rules->is_direct && has_kernel_for(op, examples);
      if (node.autocast) {
        const DispatchGuard autocast(dispatch_state().with_autocast_type(node.autocast));
        call(op, examples, results);
      } else {
        call_meta(op, examples, results);
      }
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      require(!has_shape_function, "the operator refuses its arguments: {}", error.what());
      return std::nullopt;
    }
    return results;
  }

  void verify_control_flow(const Node& node) const {
    require(node.control != Control::none, "the node has neither an operator nor control flow");
    require(has_expected_blocks(node), "the blocks do not match the kind of control flow and its operands");
    const size_t operands = node.inputs.size() - (node.control == Control::cond ? 1 : 0);
    for (size_t i = 0; i < node.blocks.size(); ++i) {
      const Graph& block = node.blocks[i];
      require(block.inputs.size() == operands, "block {} takes {} inputs, but the node passes it {}", i,
              block.inputs.size(), operands);
      const bool is_condition = node.control == Control::while_loop && i == 0;
      require(is_condition || block.outputs.size() >= node.outputs.size(),
              "block {} returns {} values, but the node has {} results", i, block.outputs.size(),
              node.outputs.size());
      GraphVerifier(block, &node).run();
    }
  }

  const Graph& graph_;
  const Node* owner_;
  const Node* node_;    // The node being verified.
  Values definitions_;  // By symbol. None until the value is defined.
};

}  // namespace

std::optional<std::string> find_fault(const Graph& graph) {
  // The calls of shape functions must not be recorded by a mode or by autograd, and must allocate no data.
  const DispatchGuard guard(dispatch_state().for_kernel().with_shapes_only(true));
  try {
    GraphVerifier(graph).run();
    return std::nullopt;
  } catch (const GraphFault& fault) {
    if (!fault.node) return fault.description;
    return format("{}\n  at {}", fault.description, print_node(graph, *fault.node));
  }
}

void verify_after_pass(std::string_view pass, const Graph& graph) {
  if (const std::optional<std::string> fault = find_fault(graph))
    throw InvalidGraph(format("the pass '{}' left an invalid graph: {}", pass, *fault));
}

}  // namespace taper::detail
