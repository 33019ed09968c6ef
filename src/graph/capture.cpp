#include "graph/capture.h"

#include "graph/aliases.h"

namespace taper::detail {
namespace {

// Which sizes of a pointwise result vary.
uint64_t broadcast_dims(std::span<const Value> arguments, int64_t rank) {
  uint64_t dims = 0;
  for (const Value& argument : arguments) {
    for_tensors(argument, [&](const Tensor& t) {
      for (int64_t d = 0; d < t.dim(); ++d) dims |= (t.impl_().dynamic_dims >> d & 1) << (rank - t.dim() + d);
    });
  }
  return dims;
}

}  // namespace

bool Capture::opens(Depth depth, const Op& op, std::span<const Value> arguments) {
  if (depth == Depth::whole || (depth == Depth::gradients && (op.has_gradient() || op.has(Tag::no_gradient))))
    return false;
  if (!op.rules->has_kernel || !op.rules->accepts) return !op.rules->has_kernel;
  try {
    return !has_kernel_for(op, examples_of(arguments));
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;
  }
}

bool Capture::try_inline(const Op& op, std::span<const Value> arguments, Values& results) {
  const size_t node_count = nodes_.size();
  const size_t result_count = results.size();
  try {
    decompose(op, arguments, results);
    return true;
  } catch (const Undecided&) {    // NOLINT(bugprone-empty-catch)
  } catch (const Error& error) {  // A run raises it again, if it is real.
    rethrow_if_interrupted(error);
  }
  nodes_.resize(node_count);
  results.resize(result_count);
  return false;
}

void Capture::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  if (op.returns == Returns::scalar && std::ranges::all_of(arguments, is_constant))
    return call(op, arguments, results);
  const size_t node_count = nodes_.size();
  const size_t result_count = results.size();
  if (opens(depth_, op, arguments) && try_inline(op, arguments, results)) {
    // A ref that builds its result by writes stays whole, which keeps the graph free of them.
    if (std::ranges::none_of(std::span(nodes_).subspan(node_count), writes)) return;
    nodes_.resize(node_count);
    results.resize(result_count);
  }
  Node node{&op, {arguments.begin(), arguments.end()}};
  if (current_sources) node.places = *current_sources;
  call_meta(op, examples_of(arguments), node.outputs);
  const bool dynamic = std::ranges::any_of(arguments, varies);
  if (dynamic && op.returns == Returns::tensors) throw_undecided();  // The list's length may vary too.
  for (Value& output : node.outputs) {
    if (output.is<Scalar>()) output = graph_.add_number(output.get<Scalar>());
    for_tensors(output, [&](Tensor& t) {
      t = graph_.add_tensor(t, !dynamic        ? 0
                               : op.rules->map ? broadcast_dims(arguments, t.dim())
                                               : ~uint64_t{0});
    });
    results.push_back(output);
  }
  nodes_.push_back(std::move(node));
}

}  // namespace taper::detail
