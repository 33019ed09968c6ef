// Gives a program a loss in place of its logits. The head and the loss then become one operator, which goes
// through the classes in chunks.
#include <taper/lora.h>

#include "compiler/passes/passes.h"
#include "graph/aliases.h"
#include "graph/node_builder.h"
#include "graph/pass.h"
#include "lora/layers.h"
#include "runtime/editing.h"
#include "runtime/modules/parts.h"
#include "runtime/weight_editing.h"

namespace taper::lora {
namespace {

constexpr const char* kTargetInput = "target";

// A linear layer: input @ weight.T + bias, or without the transpose if `is_transposed`.
struct Head {
  Tensor input;
  Tensor weight;
  Tensor bias;
  bool is_transposed;
  std::string module;
};

// Whether the node's result has the rows of its first argument, in their order.
bool keeps_rows(const Node& node) {
  if (!node.op || !has_one_tensor_result(node) || node.inputs.empty() || !self_of(node).is<Tensor>())
    return false;
  const Tensor& source = self_tensor(node);
  const bool is_reshape = calls<nodes::view, nodes::reshape, nodes::_unsafe_view>(node);
  const bool is_copy =
      calls<nodes::to_dtype, nodes::_to_copy, nodes::alias, nodes::clone, nodes::contiguous>(node);
  return (is_reshape || is_copy) && source.dtype() == node.result().dtype() && source.dim() > 0 &&
         source.size(-1) == node.result().size(-1);
}

// Returns the linear layer whose result the logits are, if nothing changes that result afterwards.
std::optional<Head> find_head(const Exported& model, Tensor logits) {
  const Graph& graph = model.graph;
  const ConstantValues constants(model);
  const Node* node = constants.producer(logits);
  for (; node && keeps_rows(*node); node = constants.producer(logits)) logits = self_tensor(*node);
  if (!node || node->autocast) return std::nullopt;
  const auto index = static_cast<size_t>(node - graph.nodes.data());
  const std::optional<WeightUse> use = match_weight_use(graph, index, constants);
  if (!use || use->kind != LayerKind::linear || use->matrix.dim() != 2 ||
      std::ranges::any_of(std::span(graph.nodes).subspan(index), writes))
    return std::nullopt;
  Head head{node->input(use->input).get<Tensor>(), use->matrix, Tensor(), use->is_transposed, node->module};
  if (const auto linear = match<nodes::linear>(node)) head.bias = linear->bias;
  if (const auto addmm = match<nodes::addmm>(node)) {
    const auto is_one = [](const Scalar& factor) { return is_constant(factor) && factor.to<double>() == 1; };
    if (!is_one(addmm->alpha) || !is_one(addmm->beta)) return std::nullopt;
    head.bias = addmm->self;
  }
  if (head.bias.defined() && head.bias.shape() != Shape{logits.size(-1)}) return std::nullopt;
  return head;
}

// Adds the keyword argument `target`, which has the sizes of the logits but for the last.
Tensor add_target_input(Graph& graph, Signature& signature, const Tensor& logits) {
  check(std::ranges::count(signature.argument_names, kTargetInput) == 0,
        "the model has an argument '{}' of its own", kTargetInput);
  const int64_t rank = logits.dim() - 1;
  uint64_t dynamic_dims = 0;
  std::vector<std::optional<Expression>> sizes(rank);
  for (int64_t d = 0; d < rank; ++d) {
    if (!is_dynamic_dim(logits, d)) continue;
    dynamic_dims |= uint64_t{1} << d;
    const bool is_known = !signature.output_sizes.empty() && d < std::ssize(signature.output_sizes[0]) &&
                          signature.output_sizes[0][d].starts_with("Symbol('s");
    sizes[d] = signature.parse_size(is_known ? signature.output_sizes[0][d]
                                             : format("Symbol('s100{}', positive=True, integer=True)", d));
  }
  Tensor target =
      graph.add_tensor(allocate({logits.shape().slice(0, rank), DType::int64}, true), dynamic_dims);
  graph.inputs.emplace_back(target);
  Tree& keywords = signature.arguments.children[1];
  keywords.children.emplace_back();
  keywords.keys.emplace_back(std::string_view(kTargetInput));
  signature.argument_names.emplace_back(kTargetInput);
  signature.inputs.push_back({kTargetInput, target, false, std::move(sizes)});
  return target;
}

void replace_logits_by_loss(Exported& model, Signature& signature, int64_t ignore_index) {
  Graph& graph = model.graph;
  const bool has_logits = graph.outputs.size() == 1 && graph.outputs[0].is<Tensor>();
  const Tensor logits = has_logits ? graph.outputs[0].get<Tensor>() : Tensor();
  check(has_logits && logits.dim() >= 2 && is_floating_point(logits.dtype()) &&
            !is_dynamic_dim(logits, logits.dim() - 1),
        "the model must return one tensor of logits, whose last dimension has a fixed number of classes");
  const std::optional<Head> head = find_head(model, logits);
  const Tensor target = add_target_input(graph, signature, logits);

  const auto append = [&](const auto& arguments, uint64_t dynamic_dims, const std::string& module = "") {
    return append_node(graph, make_node(arguments), dynamic_dims, module);
  };
  const auto rows_of = [&](const Tensor& t) {
    const uint64_t dynamic_dims = varies(t) ? 1 : 0;
    return append(nodes::reshape{.self = t, .shape = Shape{-1, t.size(-1)}}, dynamic_dims);
  };
  const Tensor targets = append(nodes::reshape{.self = target, .shape = Shape{-1}}, varies(target) ? 1 : 0);
  if (head) {
    const Tensor weight = head->is_transposed ? append(nodes::t{.self = head->weight}, 0) : head->weight;
    graph.outputs = {append(nodes::linear_cross_entropy{.input = rows_of(head->input),
                                                        .linear_weight = weight,
                                                        .target = targets,
                                                        .linear_bias = head->bias,
                                                        .ignore_index = ignore_index},
                            0, head->module)};
  } else {
    graph.outputs = {append(
        nodes::cross_entropy_loss{.self = rows_of(logits), .target = targets, .ignore_index = ignore_index},
        0)};
  }
  // An assertion of the logits' dtype would keep them alive.
  std::erase_if(graph.nodes, [](const Node& node) { return calls<nodes::_assert_tensor_metadata>(node); });
  remove_dead_code(graph);
  signature.results = {};
  signature.output_names = {"loss"};
  signature.output_sizes = {{}};
}

}  // namespace

Program with_cross_entropy(const Program& program, int64_t ignore_index) {
  const EagerScope eagerly;
  const DispatchGuard guard(dispatch_state().for_internal_work());
  // A clone shares the gradients only of the weights that are in the program's graph.
  if (program.session_().parts()) Parts::of(program.session_()).absorb_changes();
  Program result = program.clone();
  with_error_context(program.session_().path(), [&] {
    Exported model = editable_model(result.session_());
    for_each_mode(model, [&](bool training) {
      run_pass(model.graph, "replace_logits_by_loss", [&](Graph&) {
        replace_logits_by_loss(model, training ? model.training->signature : model.signature, ignore_index);
      });
    });
    // The program is no longer a text model, and the archive's example has no target.
    model.extra_files.erase("taper/text.json");
    model.sample_inputs = {};
    replace_model(result.session_(), std::move(model));
  });
  return result;
}

}  // namespace taper::lora
