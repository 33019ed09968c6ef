#include "text/execution/network.h"

#include <taper/ops.h>

#include <algorithm>
#include <ranges>

#include "core/backend.h"
#include "graph/aliases.h"
#include "graph/node_builder.h"
#include "runtime/inputs.h"
#include "runtime/session.h"

namespace taper::text {
namespace {

constexpr uint8_t kReadsTarget = 1;
constexpr uint8_t kReadsSource = 2;
constexpr uint8_t kReadsFeatures = 4;
constexpr uint8_t kSizedByData = 8;

uint8_t flag_of(Side side) { return side == Side::target ? kReadsTarget : kReadsSource; }

}  // namespace

Graph slice_graph(const Graph& graph, const Values& inputs, const Values& outputs) {
  std::vector<bool> is_given(graph.symbol_count());
  std::vector<bool> is_needed(graph.symbol_count());
  for_symbols(inputs, [&](Symbol symbol) { is_given[symbol] = true; });
  const auto need = [&](Symbol symbol) { is_needed[symbol] = !is_given[symbol]; };
  for_symbols(outputs, need);
  Graph slice;
  for (const Node& node : graph.nodes | std::views::reverse) {
    bool is_kept = false;
    for_symbols(node.outputs, [&](Symbol symbol) {
      is_kept = is_kept || is_needed[symbol];
      is_needed[symbol] = false;
    });
    if (!is_kept) continue;
    for_symbols(node.inputs, need);
    slice.nodes.push_back(node);
  }
  check(std::ranges::count(is_needed, true) == 0, "internal error: a part of the graph lacks an input");
  std::ranges::reverse(slice.nodes);

  // The values get new numbers, as each run makes a slot for every number.
  Values renamed(graph.symbol_count());
  const auto declare = [&](Values values) {
    for (const Value& value : values) {
      if (value.is<Scalar>() && !is_constant(value))
        renamed[symbol_of(value)] = slice.add_number(value.get<Scalar>());
      for_tensors(value, [&](const Tensor& t) {
        renamed[symbol_of(t)] = slice.add_tensor(t, t.impl_().dynamic_dims);
        slice.pinned.back() = graph.pinned[symbol_of(t)];
      });
    }
    substitute_all(values, renamed);
    return values;
  };
  slice.inputs = declare(inputs);
  for (Node& node : slice.nodes) {
    substitute_all(node.inputs, renamed);
    node.outputs = declare(node.outputs);
  }
  slice.outputs = outputs;
  substitute_all(slice.outputs, renamed);
  return slice;
}

void require_for_packing(bool ok, const Node* node, const char* reason) {
  if (ok) return;
  const std::string place = node && node->op ? format(" ({} in '{}')", node->op->name, node->module) : "";
  fail("the tokens of this network cannot be packed: {}{}", reason, place);
}

bool Network::is_available(const Program& program) {
  SessionParts* parts = program.session_().parts();
  return program.session_().is_optimized() && !(parts && parts->is_changed()) &&
         !program.device().is_meta() && has_host_memory(program.device());
}

Network::Network(const Program& program) : program_(program) {
  const ProgramSession& session = program.session_();
  const std::shared_ptr<Executable> executable = session.executable_for_eval();
  executable_ = executable;
  graph_ = executable->compiled().inference().interpreter().graph();
  has_low_precision_ =
      session.model().precision || std::ranges::any_of(session.model().weights, [](const Weight& weight) {
        const DType dtype = weight.tensor.dtype();
        return weight.tensor.dim() == 2 && (dtype == DType::int8 || dtype == DType::uint8);
      });

  Values constants(graph_.symbol_count());
  for (const size_t index : executable->variable_weights()) {
    const Tensor weight = bare(session.own_weights().without_values()[index]);
    constants[symbol_of(graph_.inputs[variables_.size()])] = weight;
    variables_.emplace_back(weight, storage_of(weight)->stamp());
  }
  graph_.inputs.erase(graph_.inputs.begin(), graph_.inputs.begin() + std::ssize(variables_));
  require_for_packing(graph_.outputs.size() == 1 && graph_.outputs[0].is<Tensor>(), nullptr,
                      "it has several results");

  flags_.resize(graph_.symbol_count());
  producers_.resize(graph_.symbol_count(), -1);
  find_inputs(program.input_names());
  std::vector<int64_t> readers(graph_.symbol_count());
  for (const Node& node : graph_.nodes) {
    if (!calls<nodes::sym_size_int>(node))
      for_symbols(node.inputs, [&](Symbol symbol) { ++readers[symbol]; });
  }
  // Parts of the graph are cut out by the flow of values, so a write must be seen only through the node's
  // result.
  const auto has_no_other_reader = [&](const Value* value) {
    for (const Node* maker = producer(*value); maker && maker->op && readers[symbol_of(*value)] == 1;
         maker = producer(*value)) {
      if (!may_alias(*maker->op)) return true;
      if (!has_one_tensor_result(*maker)) break;
      value = &self_of(*maker);
    }
    return false;
  };
  const auto writes_own_value = [&](const Node& node) {
    bool is_own = has_one_tensor_result(node);
    for_written(node, [&](const Value& target) {
      is_own = is_own && &target == &self_of(node) && has_no_other_reader(&target);
    });
    return is_own;
  };
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    Node& node = graph_.nodes[i];
    require_for_packing(!writes(node) || (node.op && writes_own_value(node)), &node,
                        "it writes a value that has other readers");
    if (!variables_.empty()) substitute_all(node.inputs, constants);
    if (std::optional<nodes::attention> attention = match<nodes::attention>(node);
        attention && has_low_precision_) {
      attention->may_round = true;
      set_call(node, *attention);
    }
    read_size_from_input(node);
    follow(i);
  }
}

bool Network::is_current() const {
  const auto is_unchanged = [](const std::pair<Tensor, uint64_t>& variable) {
    const Storage& storage = *storage_of(variable.first);
    return storage.stamp() == variable.second && !storage.is_lent();
  };
  return is_available(program_) && std::ranges::all_of(variables_, is_unchanged) &&
         program_.session_().executable_for_eval() == executable_.lock();
}

void Network::find_inputs(const std::vector<std::string>& names) {
  require_for_packing(names.size() == graph_.inputs.size(), nullptr,
                      "its inputs are not those of a text model");
  const bool has_two_sides = std::ranges::count(names, "decoder_input_ids") > 0;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::string& name = names[i];
    const auto& example = graph_.inputs[i].get<Tensor>();
    const Side side = has_two_sides && !name.starts_with("decoder_") ? Side::source : Side::target;
    Input::Role role = Input::Role::features;
    if (name.ends_with("input_ids")) role = Input::Role::ids;
    if (name.ends_with("attention_mask")) role = Input::Role::mask;
    if (name == "token_type_ids") role = Input::Role::type_ids;
    inputs_.push_back({role, side});
    if (role == Input::Role::features) {
      require_for_packing(side == Side::source && example.dim() > 0, nullptr,
                          "it has an input of an unknown kind");
      flags_[symbol_of(example)] = kReadsSource | kReadsFeatures;
      continue;
    }
    require_for_packing(example.dim() == 2 && example.dtype() == DType::int64 && is_dynamic_dim(example, 1),
                        nullptr, "its length cannot vary");
    example_batch_ = example.size(0);
    example_lengths_[static_cast<size_t>(side)] = example.size(1);
    if (role != Input::Role::mask) flags_[symbol_of(example)] = flag_of(side);
  }
  // Axes are told apart by their sizes in the example.
  const auto [target, source] = example_lengths_;
  require_for_packing(example_batch_ > 0 && target > 1 && target != source && target != example_batch_ &&
                          source != example_batch_,
                      nullptr, "the example's batch size and lengths must differ");
}

// A mask or a table of positions must not need the layers to run, just to learn the length.
void Network::read_size_from_input(Node& node) const {
  const std::optional<nodes::sym_size_int> size = match<nodes::sym_size_int>(node);
  if (!size || !is_constant(size->dim) || !reads_content(size->self) ||
      (flags_of(size->self) & kSizedByData) != 0)
    return;
  const int64_t dim = wrap_dim(size->dim.value(), size->self.dim());
  if (!is_dynamic_dim(size->self, dim)) return;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto& input = graph_.inputs[i].get<Tensor>();
    for (const int64_t axis : {0, 1}) {
      if (inputs_[i].role == Input::Role::ids && input.size(axis) == size->self.size(dim) &&
          (axis == 1 || dim == 0))
        return set_call(node, nodes::sym_size_int{.self = input, .dim = axis});
    }
  }
}

// Records what the results of a node depend on.
void Network::follow(size_t index) {
  const Node& node = graph_.nodes[index];
  uint8_t flags = 0;
  for (const Value& input : node.inputs) flags |= flags_of(input);
  if (calls<nodes::sym_size_int, nodes::full_like, nodes::empty_like>(node) && !producer(self_of(node)))
    flags = 0;
  if (flags != 0 && (!node.op || node.op->has(Tag::data_dependent))) flags |= kSizedByData;
  for (const Value& output : node.outputs) {
    for_tensors(output, [&](const Tensor& t) {
      if (flags != 0 && is_floating_point(t.dtype())) flags |= kReadsFeatures;
    });
  }
  for_symbols(node.outputs, [&](Symbol symbol) {
    flags_[symbol] = flags;
    producers_[symbol] = static_cast<int64_t>(index);
  });
}

uint8_t Network::flags_of(const Value& value) const {
  uint8_t flags = 0;
  for_symbols(value, [&](Symbol symbol) { flags |= symbol < std::ssize(flags_) ? flags_[symbol] : 0; });
  return flags;
}

bool Network::has_input(Side side, Input::Role role) const {
  return std::ranges::any_of(inputs_,
                             [&](const Input& input) { return input.side == side && input.role == role; });
}

const Node* Network::producer(const Value& value) const {
  const Symbol symbol = symbol_of(value);
  const bool is_made = symbol != kNoSymbol && symbol < std::ssize(producers_) && producers_[symbol] >= 0;
  return is_made ? &graph_.nodes[producers_[symbol]] : nullptr;
}

bool Network::reads(const Value& value, Side side) const { return (flags_of(value) & flag_of(side)) != 0; }
bool Network::reads_features(const Value& value) const { return (flags_of(value) & kReadsFeatures) != 0; }

Shape Network::token_axes(const Tensor& t, Side side) const {
  Shape axes;
  for (int64_t dim = 0; dim < t.dim(); ++dim) {
    if (is_dynamic_dim(t, dim) && t.size(dim) == example_length(side)) axes.push_back(dim);
  }
  return axes;
}

std::optional<int64_t> Network::row_axis(const Tensor& t, Side side) const {
  Shape axes = token_axes(t, side);
  for (int64_t dim = 0; dim < t.dim() && axes.empty(); ++dim) {
    if (is_dynamic_dim(t, dim) && t.size(dim) == example_batch_ * example_length(side)) axes.push_back(dim);
  }
  return axes.size() == 1 ? std::optional(axes[0]) : std::nullopt;
}

bool Network::grows_with_tokens(const Tensor& t, Side side) const {
  for (int64_t dim = 0; dim < t.dim(); ++dim) {
    if (is_dynamic_dim(t, dim) && t.size(dim) % example_length(side) == 0) return true;
  }
  return false;
}

int64_t Network::size_in_one(const Tensor& t, int64_t dim) const {
  return dim == 0 ? t.size(0) / example_batch_ : t.size(dim);
}

Values Network::placeholders(Side side, int64_t length) const {
  Values values;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const auto& example = graph_.inputs[i].get<Tensor>();
    Shape shape = example.shape();
    shape[0] = 1;
    if (inputs_[i].role == Input::Role::features) {
      values.emplace_back(zeros({}, example.dtype()).expand(shape));
      continue;
    }
    if (inputs_[i].side == side) shape[1] = length;
    const Tensor t = allocate({shape, DType::int64});
    std::fill_n(pointer<int64_t>(t), t.numel(), inputs_[i].role == Input::Role::mask ? 1 : 0);
    values.emplace_back(t);
  }
  return values;
}

TensorList run_in_eval_mode(const Program& program, const TensorDict& inputs) {
  const InferenceScope scope(program);
  ProgramSession& session = program.session_();
  return as_tensors(session.run(leaves_for(session, inputs), {}, /*training=*/false));
}

InferenceScope::InferenceScope(const Program& program)
    : dispatch_(dispatch_state().for_program().with_grad(false).with_shapes_only(false).on_device(Device())),
      threads_(program.session_().threads) {}

}  // namespace taper::text
