// Gives a program a loss in place of its logits. The head and the loss then become one operator, which goes
// through the classes in chunks.
#include <taper/lora.h>

#include "compiler/passes/passes.h"
#include "graph/node_builder.h"
#include "graph/pass.h"
#include "lora/layers.h"
#include "runtime/editing.h"
#include "runtime/weight_editing.h"

namespace taper::lora {
namespace {

constexpr const char* kTargetInput = "target";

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
  const Tensor target = add_target_input(graph, signature, logits);

  const auto append = [&](const auto& arguments, uint64_t dynamic_dims, const std::string& module = "") {
    return append_node(graph, make_node(arguments), dynamic_dims, module);
  };
  const auto rows_of = [&](const Tensor& t) {
    const uint64_t dynamic_dims = varies(t) ? 1 : 0;
    return append(nodes::reshape{.self = t, .shape = Shape{-1, t.size(-1)}}, dynamic_dims);
  };
  const Tensor targets = append(nodes::reshape{.self = target, .shape = Shape{-1}}, varies(target) ? 1 : 0);
  graph.outputs = {append(
      nodes::cross_entropy_loss{.self = rows_of(logits), .target = targets, .ignore_index = ignore_index},
      0)};
  signature.results = {};
  signature.output_names = {"loss"};
  signature.output_sizes = {{}};
}

}  // namespace

Program with_cross_entropy(const Program& program, int64_t ignore_index) {
  const EagerScope eagerly;
  const DispatchGuard guard(dispatch_state().for_internal_work());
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
