#include "runtime/modules/numbers.h"

#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// The example's value of each symbol that is by itself the size of some input.
std::map<int, int64_t> examples_of_symbols(const Signature& signature) {
  std::map<int, int64_t> examples;
  for (const Signature::Input& input : signature.inputs) {
    for (int64_t d = 0; input.example.is<Tensor>() && d < std::ssize(input.sizes); ++d) {
      if (input.sizes[d] && input.sizes[d]->is_variable())
        examples[input.sizes[d]->variables()[0]] = input.example.get<Tensor>().size(d);
    }
  }
  return examples;
}

// Returns the graph's values for those values of the symbols, or nothing if the graph does not take them.
std::optional<Retracer> retrace_with(const CallGraph& source, const std::map<int, int64_t>& symbols) {
  std::vector<Scalar> variables(symbols.rbegin()->first + 1);
  for (const auto& [symbol, value] : symbols) variables[symbol] = value;
  const Values inputs = source.user_inputs();
  Retracer retracer;
  try {
    size_t next = 0;
    for (const Signature::Input& input : source.model.signature.inputs) {
      if (input.is_constant) continue;
      const Value& old = inputs[next++];
      if (!old.is<Tensor>()) continue;
      const auto& t = old.get<Tensor>();
      Shape shape = t.shape();
      for (int64_t d = 0; d < t.dim(); ++d) {
        const auto is_known = [&](int variable) { return symbols.contains(variable); };
        if (input.sizes[d] && std::ranges::all_of(input.sizes[d]->variables(), is_known))
          shape[d] = input.sizes[d]->evaluate(variables).to<int64_t>();
      }
      retracer.replace(t, with_example(t, allocate({shape, t.dtype()}, true), t.impl_().dynamic_dims));
    }
    for (Node node : source.graph.nodes) retracer.update(node);
    return retracer;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return std::nullopt;
  }
}

}  // namespace

void NumberFinder::run_probes() {
  probes_.emplace();
  const std::map<int, int64_t> examples = examples_of_symbols(source_.model.signature);
  for (const auto& [symbol, size] : examples) {
    for (const int64_t other : {2 * size, size + 1, size / 2, size - 1}) {
      std::map<int, int64_t> symbols = examples;
      symbols[symbol] = other;
      std::optional<Retracer> probe = other > 1 ? retrace_with(source_, symbols) : std::nullopt;
      if (!probe) continue;
      probes_->push_back(std::move(*probe));
      break;
    }
  }
  has_all_probes_ = probes_->size() == examples.size();
}

bool NumberFinder::is_size_of(const Scalar& number, const Tensor& tensor, int64_t dim) {
  if (!is_dynamic_dim(tensor, dim) || !number.is_integer() ||
      number.example_().to<int64_t>() != tensor.size(dim))
    return false;
  if (!probes_) run_probes();
  return std::ranges::all_of(*probes_, [&](const Retracer& probe) {
    return example_of(probe.present(number)).as<int64_t>() == probe.present(tensor).get<Tensor>().size(dim);
  });
}

bool NumberFinder::derive(const Value& number, const Values& tensors, std::set<Symbol>& known,
                          std::vector<Node>& nodes) {
  const Symbol symbol = symbol_of(number);
  if (known.contains(symbol)) return true;
  const auto define = [&](Node node) {
    node.outputs = {number};
    node.call = -1;
    node.module.clear();
    nodes.push_back(std::move(node));
    known.insert(symbol);
    return true;
  };
  const Node* producer = source_.producer(symbol);
  if (producer && is_bookkeeping(*producer)) {
    const std::set<Symbol> known_before = known;
    const size_t count_before = nodes.size();
    bool has_operands = true;
    for_symbols(producer->inputs, [&](Symbol operand) {
      const Value& value = source_.definition(operand);
      const auto is_operand = [&](const Value& tensor) { return symbol_of(tensor) == operand; };
      has_operands = has_operands && (value.is<Tensor>() ? std::ranges::any_of(tensors, is_operand)
                                                         : derive(value, tensors, known, nodes));
    });
    if (has_operands) return define(*producer);
    known = known_before;
    nodes.resize(count_before);
  }
  std::vector<nodes::sym_size_int> candidates;
  for (const Value& value : tensors) {
    for (int64_t d = 0; value.is<Tensor>() && d < value.get<Tensor>().dim(); ++d) {
      if (is_size_of(number.get<Scalar>(), value.get<Tensor>(), d))
        candidates.push_back({.self = value.get<Tensor>(), .dim = d});
    }
  }
  // Without a probe for each symbol, two dimensions may be equal only by chance.
  const auto is_other_dim = [&](const nodes::sym_size_int& other) { return other.dim != candidates[0].dim; };
  if (candidates.empty() || (!has_all_probes_ && std::ranges::any_of(candidates, is_other_dim))) return false;
  return define(make_node(candidates[0]));
}

}  // namespace taper::detail
