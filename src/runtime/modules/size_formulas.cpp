#include "runtime/modules/size_formulas.h"

#include <taper/ops.h>

#include <numeric>

#include "graph/key.h"
#include "graph/node_builder.h"
#include "runtime/modules/call_graph.h"

namespace taper::detail {
namespace {

[[noreturn]] void refuse_dependence() {
  fail(
      "it depends on a dynamic size in a way that a trace cannot follow, such as a branch or a square root. "
      "Export the model with that size fixed");
}

// Replaces each integer among the node's arguments by what `body` returns for it.
void map_integers(Node& node, FunctionRef<Scalar(int64_t)> body) {
  for (Value& input : node.inputs) {
    if (input.is<Scalar>() && input.get<Scalar>().is_integer() && !input.get<Scalar>().is_bool()) {
      input = body(input.as<int64_t>());
    } else if (input.is<SizeList>()) {
      for (Size& size : input.get<SizeList>()) size = as_size(body(size.value()));
    } else if (input.is<Tensor>() && is_wrapped(input.get<Tensor>()) &&
               input.get<Tensor>().dtype() == DType::int64) {
      input = wrap(body(*pointer<int64_t>(input.get<Tensor>())));
    }
  }
}

// A traced graph, and the integers that were taken out of it.
struct Trace {
  explicit Trace(Graph traced) : graph(std::move(traced)) {
    for (Node& node : graph.nodes) {
      map_integers(node, [&](int64_t integer) {
        integers.push_back(integer);
        return 0;
      });
    }
  }

  // Each call may make its own tensor from the same literals.
  static bool is_same_argument(const Value& a, const Value& b) {
    std::array<Key, 2> keys;
    keys[0].add(Values{a});
    keys[1].add(Values{b});
    if (keys[0].bytes == keys[1].bytes) return true;
    return a.is<Tensor>() && b.is<Tensor>() && is_constant(a) && is_constant(b) &&
           a.get<Tensor>().shape() == b.get<Tensor>().shape() && equal(a.get<Tensor>(), b.get<Tensor>());
  }

  bool has_nodes_of(const Trace& other) const {
    const auto is_same_node = [](const Node& a, const Node& b) {
      return a.op == b.op && std::ranges::equal(a.inputs, b.inputs, is_same_argument);
    };
    return graph.symbol_count() == other.graph.symbol_count() &&
           std::ranges::equal(graph.nodes, other.graph.nodes, is_same_node) &&
           std::ranges::equal(graph.outputs, other.graph.outputs, is_same_argument);
  }

  Graph graph;
  std::vector<int64_t> integers;
};

// Dimensions of the arguments that always have one size.
struct SizeGroup {
  std::vector<std::pair<size_t, int64_t>> dims;  // An argument and its dimension.
  int64_t example;
};

// An integer as (numerator * a product of the groups' sizes) // denominator + offset.
struct SizeFormula {
  int64_t evaluate(const std::vector<int64_t>& sizes) const {
    int64_t total = numerator;
    for (const size_t group : factors) total *= sizes[group];
    return apply(Arithmetic::floordiv, total, denominator).to<int64_t>() + offset;
  }

  std::vector<size_t> factors;
  int64_t numerator;
  int64_t denominator = 1;
  int64_t offset = 0;
};

class SizeGeneralizer {
 public:
  SizeGeneralizer(const TensorList& arguments, FunctionRef<Graph(const TensorList&)> trace)
      : arguments_(arguments), trace_(trace), base_(trace(resized({}, 0))) {}

  Graph generalize() && {
    find_groups();
    for (size_t i = 0; i < base_.integers.size(); ++i) formulas_.push_back(fit(i));
    for (size_t group = 0; group < groups_.size(); ++group) verify(group);
    mark_dynamic_dims();
    Graph& graph = base_.graph;
    size_t next = 0;
    for (Node& node : std::exchange(graph.nodes, {})) {
      map_integers(node, [&](int64_t /*zero*/) { return add_formula(formulas_[next++], node); });
      graph.nodes.push_back(std::move(node));
    }
    return std::move(graph);
  }

 private:
  TensorList resized(const SizeGroup& group, int64_t size) const {
    TensorList examples;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      Shape shape = arguments_[i].shape();
      for (const auto& [argument, dim] : group.dims) {
        if (argument == i) shape[dim] = size;
      }
      examples.push_back(
          allocate({shape, arguments_[i].dtype(), dense_strides(shape, order_of(arguments_[i]))}, true));
    }
    return examples;
  }

  // Returns nothing if the module does not take that size.
  std::optional<Trace> probe(const SizeGroup& group, int64_t size) const {
    std::optional<Trace> traced;
    try {
      traced.emplace(trace_(resized(group, size)));
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
      return std::nullopt;
    }
    if (!traced->has_nodes_of(base_)) refuse_dependence();
    return traced;
  }

  // A dimension may change alone, with the same dimension of other arguments, or with all of its size. A
  // dimension that cannot change at all is in no group.
  void find_groups() {
    std::vector<std::pair<size_t, int64_t>> left;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      for (int64_t d = 0; d < arguments_[i].dim(); ++d) {
        if (is_dynamic_dim(arguments_[i], d) && arguments_[i].size(d) > 0) left.emplace_back(i, d);
      }
    }
    while (!left.empty()) {
      const auto [argument, dim] = left.front();
      std::array<SizeGroup, 3> candidates;
      for (SizeGroup& candidate : candidates) candidate.example = arguments_[argument].size(dim);
      candidates[0].dims = {left.front()};
      for (const auto& other : left) {
        if (arguments_[other.first].size(other.second) != candidates[0].example) continue;
        if (other.second == dim) candidates[1].dims.push_back(other);
        candidates[2].dims.push_back(other);
      }
      left.erase(left.begin());
      for (const SizeGroup& candidate : candidates) {
        std::optional<Trace> doubled = probe(candidate, 2 * candidate.example);
        if (!doubled) continue;
        std::erase_if(left, [&](const auto& other) { return std::ranges::count(candidate.dims, other) > 0; });
        groups_.push_back(candidate);
        doubled_.push_back(std::move(*doubled));
        break;
      }
    }
  }

  SizeFormula fit(size_t index) const {
    const int64_t value = base_.integers[index];
    SizeFormula formula{{}, value};
    for (size_t group = 0; group < groups_.size(); ++group) {
      const int64_t doubled = doubled_[group].integers[index];
      const int64_t size = groups_[group].example;
      if (doubled == value) continue;
      if (doubled != 2 * value && doubled != 4 * value) {
        if (!formula.factors.empty()) refuse_dependence();
        formula = {{group}, doubled - value, size, 2 * value - doubled};
        continue;
      }
      if (formula.offset != 0) refuse_dependence();
      for (int64_t power = doubled == 2 * value ? 1 : 2; power > 0; --power) {
        formula.factors.push_back(group);
        formula.denominator *= size;
      }
    }
    const int64_t common = std::gcd(formula.numerator, formula.denominator);
    formula.numerator /= common;
    formula.denominator /= common;
    return formula;
  }

  void verify(size_t group) {
    std::vector<int64_t> sizes;
    for (const SizeGroup& each : groups_) sizes.push_back(each.example);
    for (const int64_t size : {groups_[group].example + 1, 3 * groups_[group].example}) {
      std::optional<Trace> other = probe(groups_[group], size);
      sizes[group] = size;
      for (size_t i = 0; other && i < formulas_.size(); ++i) {
        if (formulas_[i].evaluate(sizes) != other->integers[i]) refuse_dependence();
      }
      if (other) others_.push_back(std::move(*other));
    }
  }

  static void for_defined_tensors(const Graph& graph, FunctionRef<void(const Tensor&)> body) {
    for_definitions(graph.inputs, [&](const Value& value) { body(value.get<Tensor>()); });
    for (const Node& node : graph.nodes)
      for_definitions(node.outputs, [&](const Value& value) { body(value.get<Tensor>()); });
  }

  void mark_dynamic_dims() {
    Graph& graph = base_.graph;
    Values values(graph.symbol_count());
    for_defined_tensors(graph, [&](const Tensor& t) { values[symbol_of(t)] = t; });
    for (const std::vector<Trace>* traces : {&doubled_, &others_}) {
      for (const Trace& other : *traces) {
        for_defined_tensors(other.graph, [&](const Tensor& t) {
          const auto& own = values[symbol_of(t)].get<Tensor>();
          if (own.dim() != t.dim()) refuse_dependence();
          for (int64_t d = 0; d < std::min<int64_t>(t.dim(), 64); ++d)
            own.impl_().dynamic_dims |= uint64_t{own.size(d) != t.size(d)} << d;
        });
      }
    }
    for (Node& node : graph.nodes) substitute_all(node.inputs, values);
    substitute_all(graph.outputs, values);
  }

  template <class Call>
  Scalar add_number(const Call& arguments, int64_t example, const Node& user) {
    Node node = make_node(arguments);
    const Scalar result = base_.graph.add_number(example);
    node.outputs = {result};
    node.call = user.call;
    node.module = user.module;
    base_.graph.nodes.push_back(std::move(node));
    return result;
  }

  Scalar add_formula(const SizeFormula& formula, const Node& user) {
    if (formula.factors.empty()) return formula.numerator;
    const auto combine = [&](Arithmetic function, const Scalar& a, const Scalar& b) {
      const auto example = apply(function, a.example_(), b.example_()).to<int64_t>();
      return add_number(nodes::arithmetic{.function = static_cast<int64_t>(function), .a = a, .b = b},
                        example, user);
    };
    std::optional<Scalar> total;
    for (const size_t group : formula.factors) {
      const auto [argument, dim] = groups_[group].dims[0];
      const Scalar size =
          add_number(nodes::sym_size_int{.self = base_.graph.inputs[argument].get<Tensor>(), .dim = dim},
                     groups_[group].example, user);
      total = total ? combine(Arithmetic::mul, *total, size) : size;
    }
    if (formula.numerator != 1) total = combine(Arithmetic::mul, *total, formula.numerator);
    if (formula.denominator != 1) total = combine(Arithmetic::floordiv, *total, formula.denominator);
    if (formula.offset != 0) total = combine(Arithmetic::add, *total, formula.offset);
    return *total;
  }

  const TensorList& arguments_;
  FunctionRef<Graph(const TensorList&)> trace_;
  Trace base_;
  std::vector<SizeGroup> groups_;
  std::vector<Trace> doubled_;  // For each group, the trace with twice its size.
  std::vector<Trace> others_;
  std::vector<SizeFormula> formulas_;  // For each of the base's integers.
};

}  // namespace

Graph trace_with_dynamic_sizes(const TensorList& arguments, FunctionRef<Graph(const TensorList&)> trace) {
  return SizeGeneralizer(arguments, trace).generalize();
}

}  // namespace taper::detail
