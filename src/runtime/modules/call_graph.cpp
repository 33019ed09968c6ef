#include "runtime/modules/call_graph.h"

#include "graph/node_builder.h"
#include "runtime/modules/paths.h"

namespace taper::detail {
namespace {

// Returns the call and the calls around it, outermost first.
std::vector<int32_t> chain_of(const std::vector<ModuleCall>& calls, int32_t call) {
  std::vector<int32_t> chain;
  for (; call >= 0; call = calls[call].caller) {
    check_limit(Limit::nesting, std::ssize(chain), "calls of modules are nested more than {} deep");
    chain.push_back(call);
  }
  std::ranges::reverse(chain);
  return chain;
}

// A file that lacks the record of calls spells a node's module as the export did.
std::string path_in_tree(const std::string& module) {
  if (module.starts_with("_empty_nn_module_stack")) return "";
  std::string path = module;
  for (size_t at = path.find("slice(None,"); at != std::string::npos; at = path.find("slice(None,"))
    path.erase(at, std::min(path.find(").", at), path.size()) + 2 - at);
  return path;
}

// Returns the innermost call around `call`, itself included, whose module holds `module`.
int32_t call_that_holds(const std::vector<ModuleCall>& calls, int32_t call, const std::string& module) {
  while (call >= 0 && !is_within(module, calls[call].path)) call = calls[call].caller;
  return call;
}

// An export may put a size's node anywhere after the tensor that has the size. Such a node is given to the
// innermost call that holds both of its neighbours, so that it parts no call in two.
void locate_bookkeeping(Graph& graph, const std::vector<ModuleCall>& calls) {
  int32_t previous = -1;
  size_t first_unlocated = 0;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (is_bookkeeping(graph.nodes[i])) continue;
    if (first_unlocated < i) {
      const std::vector<int32_t> before = chain_of(calls, previous);
      const std::vector<int32_t> after = chain_of(calls, graph.nodes[i].call);
      const auto parting = std::ranges::mismatch(before, after).in1;
      const int32_t shared = parting == before.begin() ? -1 : *(parting - 1);
      for (size_t k = first_unlocated; k < i; ++k) {
        graph.nodes[k].call = shared;
        graph.nodes[k].module = shared < 0 ? "" : calls[shared].path;
      }
    }
    previous = graph.nodes[i].call;
    first_unlocated = i + 1;
  }
  for (size_t k = first_unlocated; k < graph.nodes.size(); ++k) {
    graph.nodes[k].call = -1;
    graph.nodes[k].module.clear();
  }
}

bool is_cast_that_does_nothing(const Node& node) {
  if (!node.op || !has_one_tensor_result(node) || !node.op->name.starts_with("aten::to.")) return false;
  const Value& copy = node.input("copy");
  return is_constant(copy) && !copy.as<bool>() && node.input("memory_format").is_none() &&
         node.result().dtype() == self_tensor(node).dtype();
}

bool is_recurrent(const Node& node) {
  return node.op && node.op->find("hx") >= 0 && node.op->find("num_layers") >= 0;
}

}  // namespace

bool is_bookkeeping(const Node& node) {
  if (!node.op || node.op->has(Tag::data_dependent)) return false;
  if (node.op->returns == Returns::scalar) return true;
  return node.op->returns == Returns::nothing && (node.op->name.starts_with("aten::_assert_scalar") ||
                                                  node.op->name.starts_with("aten::sym_constrain") ||
                                                  node.op->name.starts_with("aten::_assert_tensor_metadata"));
}

bool is_quantizer(const Node& node) {
  return node.op && node.op->name.find("quantize") != std::string_view::npos;
}

void for_definitions(const Values& values, FunctionRef<void(const Value&)> body) {
  for (const Value& value : values) {
    if (value.is<TensorList>())
      for_tensors(value, [&](const Tensor& t) { body(t); });
    else if (symbol_of(value) != kNoSymbol)
      body(value);
  }
}

void define_anew(Values& values, const Graph& source, Graph& target, Values& table) {
  for (Value& value : values) {
    if (value.is<Scalar>() && !is_constant(value)) {
      const Symbol old = symbol_of(value);
      value = table[old] = target.add_number(value.get<Scalar>().example_());
    }
    for_tensors(value, [&](Tensor& t) {
      const Symbol old = symbol_of(t);
      table[old] = t = target.add_tensor(t, t.impl_().dynamic_dims);
      target.pinned.back() = source.pinned[old];
    });
  }
}

void locate_calls(Graph& graph, std::vector<ModuleCall>& calls) {
  const auto is_located = [&](const Node& node) {
    return node.call >= 0 && calls[node.call].path == node.module;
  };
  std::vector<int32_t> next_located(graph.nodes.size() + 1, -1);
  for (size_t i = graph.nodes.size(); i-- > 0;)
    next_located[i] = is_located(graph.nodes[i]) ? graph.nodes[i].call : next_located[i + 1];

  const auto length_of = [&](int32_t call) { return call < 0 ? 0 : calls[call].path.size(); };
  int32_t previous = -1;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    if (!is_located(node)) {
      node.module = path_in_tree(node.module);
      const int32_t before = call_that_holds(calls, previous, node.module);
      const int32_t after = call_that_holds(calls, next_located[i], node.module);
      node.call = length_of(after) > length_of(before) ? after : before;
      while (length_of(node.call) < node.module.size()) {
        calls.push_back({node.module.substr(0, node.module.find('.', length_of(node.call) + 1)), node.call});
        node.call = static_cast<int32_t>(calls.size() - 1);
      }
    }
    if (!is_bookkeeping(node)) previous = node.call;
  }
  locate_bookkeeping(graph, calls);
}

CallGraph::CallGraph(const Exported& exported, Graph source, const std::vector<ModuleCall>& recorded)
    : model(exported), graph(std::move(source)) {
  std::vector<ModuleCall> located = recorded;
  locate_calls(graph, located);
  index_values();
  read_own_weights();
  write_state_in_place();
  separate_shared_values();
  index_values();
  find_spans(located);
}

void CallGraph::index_values() {
  definitions_.assign(graph.symbol_count(), Value());
  producers_.assign(graph.symbol_count(), -1);
  last_uses_.assign(graph.symbol_count(), -1);
  weights_.assign(graph.symbol_count(), -1);
  for_definitions(graph.inputs, [&](const Value& input) { definitions_[symbol_of(input)] = input; });
  for (int64_t i = 0; i < std::ssize(model.weights); ++i) weights_[symbol_of(graph.inputs[i])] = i;
  for (int64_t i = 0; i < std::ssize(graph.nodes); ++i) {
    for_symbols(graph.nodes[i].inputs, [&](Symbol symbol) { last_uses_[symbol] = i; });
    for_definitions(graph.nodes[i].outputs, [&](const Value& output) {
      definitions_[symbol_of(output)] = output;
      producers_[symbol_of(output)] = i;
    });
  }
  for_symbols(graph.outputs, [&](Symbol symbol) { last_uses_[symbol] = std::ssize(graph.nodes); });
}

// An export reads a tied weight under one of its names everywhere. Each node is made to read the name that is
// nearest to its own module, so that replacing one module leaves the others their weight.
void CallGraph::read_own_weights() {
  std::map<std::string, std::vector<size_t>> ties;
  for (size_t i = 0; i < model.weights.size(); ++i) {
    if (model.weights[i].tensor.numel() > 0) ties[view_key(model.weights[i].tensor)].push_back(i);
  }
  std::map<size_t, const std::vector<size_t>*> names_of;
  for (const auto& [key, names] : ties) {
    for (size_t k = 0; names.size() > 1 && k < names.size(); ++k) names_of[names[k]] = &names;
  }
  if (names_of.empty()) return;
  for (Node& node : graph.nodes) {
    const auto nearness = [&](size_t weight) {
      std::string_view module = node.module;
      while (!is_within(model.weights[weight].name, module)) module = parent_path(module);
      return module.size();
    };
    for (Value& input : node.inputs) {
      for_tensors(input, [&](Tensor& t) {
        const std::optional<size_t> weight = weight_of(t);
        if (!weight || !names_of.contains(*weight)) return;
        const size_t nearest = std::ranges::max(*names_of.at(*weight), {}, nearness);
        if (nearness(nearest) > nearness(*weight)) t = graph.inputs[nearest].get<Tensor>();
      });
    }
  }
}

// A buffer's new value must not count as a result of the call that computes it. So later nodes read a buffer
// itself and not the result of a write to it, and the writes at the end of a functional graph move up to the
// nodes that compute their values.
void CallGraph::write_state_in_place() {
  std::vector<int64_t> last_read(graph.symbol_count(), -1);
  std::multimap<int64_t, Node> moved;  // By the node that each is to follow.
  Values buffers(graph.symbol_count());
  std::vector<Node> old = std::exchange(graph.nodes, {});
  std::vector<bool> is_moved(old.size());
  for (int64_t i = 0; i < std::ssize(old); ++i) {
    Node& node = old[i];
    substitute_all(node.inputs, buffers);
    const bool writes_weight = node.op && has_one_tensor_result(node) && node.op->parameters[0].written &&
                               !node.op->has(Tag::changes_shape) && weight_of(self_of(node));
    if (writes_weight) buffers[symbol_of(node.result())] = self_of(node);
    if (writes_weight && detail::calls<nodes::copy_>(node) && node.call < 0 &&
        !is_constant(node.input("src"))) {
      const int64_t source = producers_[symbol_of(node.input("src"))];
      is_moved[i] = source >= 0 && !is_moved[source] && last_read[symbol_of(self_of(node))] <= source;
      if (is_moved[i]) {
        node.call = old[source].call;
        node.module = old[source].module;
        moved.emplace(source, node);
      }
    }
    for_symbols(node.inputs, [&](Symbol symbol) { last_read[symbol] = i; });
  }
  for (int64_t i = 0; i < std::ssize(old); ++i) {
    if (!is_moved[i]) graph.nodes.push_back(std::move(old[i]));
    for (auto [write, end] = moved.equal_range(i); write != end; ++write)
      graph.nodes.push_back(write->second);
  }
}

// Two kinds of value leave a call without being its result. After a cast that does nothing, an export reads
// the cast's result wherever the model read its operand. And layers that read one tensor share its
// quantization. The optimizer merges the copies that this makes.
void CallGraph::separate_shared_values() {
  std::vector<Node> old = std::exchange(graph.nodes, {});
  std::map<Symbol, Node> shared;
  std::map<std::pair<Symbol, int32_t>, Tensor> copies;  // By the value and the call that reads it.
  const std::function<void(Tensor&, const Node&)> separate = [&](Tensor& t, const Node& reader) {
    const auto found = shared.find(symbol_of(t));
    if (found == shared.end() || found->second.call == reader.call) return;
    Node copy = found->second;
    for (Value& input : copy.inputs) for_tensors(input, [&](Tensor& operand) { separate(operand, reader); });
    if (is_cast_that_does_nothing(copy)) {
      t = self_tensor(copy);
      return;
    }
    Tensor& own = copies[{symbol_of(t), reader.call}];
    if (!own.defined()) {
      own = graph.add_tensor(t, t.impl_().dynamic_dims);
      copy.outputs = {own};
      copy.call = reader.call;
      copy.module = reader.module;
      graph.nodes.push_back(std::move(copy));
    }
    t = own;
  };
  for (size_t i = 0; i < old.size(); ++i) {
    Node& node = old[i];
    for (Value& input : node.inputs) for_tensors(input, [&](Tensor& t) { separate(t, node); });
    const bool ends_call = i + 1 == old.size() || !is_within(old[i + 1].module, node.module);
    const bool quantizes = is_quantizer(node) && has_one_tensor_result(node);
    if (!ends_call && node.call >= 0 && (quantizes || is_cast_that_does_nothing(node)))
      shared[symbol_of(node.result())] = node;
    graph.nodes.push_back(node);
  }
}

void CallGraph::find_spans(const std::vector<ModuleCall>& located) {
  std::vector<int32_t> open_calls;  // Indices into `located`, outermost first.
  std::vector<int32_t> open_spans;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const std::vector<int32_t> chain = chain_of(located, graph.nodes[i].call);
    open_spans.resize(std::ranges::mismatch(open_calls, chain).in1 - open_calls.begin());
    while (open_spans.size() < chain.size()) {
      const std::string& path = located[chain[open_spans.size()]].path;
      std::vector<size_t>& same = calls_by_path_[path];
      calls.push_back({path, open_spans.empty() ? -1 : open_spans.back(), i, i, same.size()});
      same.push_back(calls.size() - 1);
      open_spans.push_back(static_cast<int32_t>(calls.size() - 1));
    }
    for (const int32_t span : open_spans) calls[span].end = i + 1;
    graph.nodes[i].call = open_spans.empty() ? -1 : open_spans.back();
    open_calls = chain;
  }
}

const std::vector<size_t>& CallGraph::calls_of(const std::string& path) const {
  static const std::vector<size_t> kNone;
  const auto found = calls_by_path_.find(path);
  return found == calls_by_path_.end() ? kNone : found->second;
}

const Node* CallGraph::producer(Symbol symbol) const {
  return producers_[symbol] < 0 ? nullptr : &graph.nodes[producers_[symbol]];
}

std::optional<size_t> CallGraph::weight_of(const Value& value) const {
  const Symbol symbol = symbol_of(value);
  if (symbol == kNoSymbol || symbol >= std::ssize(weights_) || weights_[symbol] < 0) return std::nullopt;
  return weights_[symbol];
}

Values CallGraph::user_inputs() const {
  return {graph.inputs.begin() + std::ssize(model.weights), graph.inputs.end()};
}

// Another module's weight is an argument, as a learned query is, unless the call uses it as a weight of its
// own. That is a tie whose second name the export or quantization has dropped.
bool CallGraph::is_argument(const Tensor& value, const Node& reader, const CallSpan& span) const {
  const std::optional<size_t> index = weight_of(value);
  if (!index) return true;
  const Weight& weight = model.weights[*index];
  if (weight.kind == Weight::Kind::constant || weight.name.ends_with("_balance") || is_quantizer(reader))
    return false;
  for (int32_t call = reader.call; call >= 0 && calls[call].begin >= span.begin; call = calls[call].caller) {
    if (is_within(weight.name, calls[call].path)) return false;
    if (&calls[call] == &span) break;
  }
  const auto is_given_as = [&](const char* parameter) {
    const int position = reader.op ? reader.op->find(parameter) : -1;
    return position >= 0 && symbol_of(reader.inputs[position]) == symbol_of(value);
  };
  return !is_given_as("weight") && !is_given_as("bias");
}

Boundary CallGraph::boundary_of(size_t call) const {
  const CallSpan& span = calls[call];
  const auto begin = static_cast<int64_t>(span.begin);
  const auto end = static_cast<int64_t>(span.end);
  Boundary boundary;
  std::set<Symbol> seen;
  const Node* last = nullptr;
  for (int64_t i = begin; i < end; ++i) {
    const Node& node = graph.nodes[i];
    for_symbols(node.inputs, [&](Symbol symbol) {
      if (producers_[symbol] >= begin || !seen.insert(symbol).second) return;
      const Value& value = definitions_[symbol];
      if (!value.is<Tensor>())
        boundary.numbers.push_back(value);
      else if (is_argument(value.get<Tensor>(), node, span))
        boundary.arguments.push_back(value);
    });
    // A recurrent layer returns its states, whether or not they are read.
    const bool returns_all = is_recurrent(node) && i + 1 == end;
    for_definitions(node.outputs, [&](const Value& output) {
      if (output.is<Tensor>()) last = &node;
      if (last_uses_[symbol_of(output)] < end && !returns_all) return;
      (output.is<Tensor>() ? boundary.results : boundary.escaping_numbers).push_back(output);
    });
  }
  if (boundary.results.empty() && last)
    for_definitions(last->outputs, [&](const Value& output) { boundary.results.push_back(output); });
  return boundary;
}

}  // namespace taper::detail
