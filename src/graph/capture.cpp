#include "graph/capture.h"

#include <algorithm>
#include <utility>

#include "graph/aliases.h"

namespace taper::detail {
namespace {

// Which sizes of a pointwise result may vary: those that may vary in any argument, after broadcasting.
uint64_t broadcast_dynamic_dims(std::span<const Value> arguments, int64_t rank) {
  uint64_t dims = 0;
  for (const Value& argument : arguments) {
    for_tensors(argument, [&](const Tensor& t) {
      for (int64_t d = 0; d < t.dim(); ++d) {
        if (is_dynamic_dim(t, d)) dims |= uint64_t{1} << (rank - t.dim() + d);
      }
    });
  }
  return dims;
}

}  // namespace

bool Capture::opens(Depth depth, const Op& op, std::span<const Value> arguments) {
  if (depth == Depth::whole) return false;
  if (depth == Depth::gradients && (op.has_gradient() || op.has(Tag::no_gradient))) return false;
  if (!op.rules->has_kernel) return true;
  if (!op.rules->accepts) return false;  // The kernel takes any arguments.
  try {
    return !has_kernel_for(op, examples_of(arguments));
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;
  }
}

void Capture::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  // Arithmetic on constant numbers, and the sizes of constant tensors, are computed at once.
  if (op.returns == Returns::scalar && std::ranges::all_of(arguments, is_constant))
    return call(op, arguments, results);
  const size_t node_count = nodes_.size();
  const size_t result_count = results.size();
  if (opens(depth_, op, arguments) && try_inline(op, arguments, results)) {
    // A ref that builds its result by in-place writes stays whole, which keeps the graph functional.
    if (std::ranges::none_of(std::span(nodes_).subspan(node_count), writes)) return;
    nodes_.resize(node_count);
    results.resize(result_count);
  }
  record(op, arguments, results);
}

bool Capture::try_inline(const Op& op, std::span<const Value> arguments, Values& results) {
  const size_t node_count = nodes_.size();
  const size_t result_count = results.size();
  try {
    decompose(op, arguments, results);
    return true;
  } catch (const Undecided&) {    // NOLINT(bugprone-empty-catch)
  } catch (const Error& error) {  // If the error is real, a run raises it again.
    rethrow_if_interrupted(error);
  }
  nodes_.resize(node_count);
  results.resize(result_count);
  return false;
}

void Capture::record(const Op& op, std::span<const Value> arguments, Values& results) {
  Node node{&op, {arguments.begin(), arguments.end()}};
  if (dispatch_state().sources) node.sources = *dispatch_state().sources;
  call_meta(op, examples_of(arguments), node.outputs);
  const bool is_dynamic = std::ranges::any_of(arguments, varies);
  if (is_dynamic && op.returns == Returns::tensors) throw_undecided();  // The list's length may vary too.
  // Shape functions work on examples, so they cannot say which sizes vary. Unless the operator is pointwise,
  // every size is assumed to.
  const auto dynamic_dims_of = [&](const Tensor& result) -> uint64_t {
    if (!is_dynamic) return 0;
    return op.rules->map ? broadcast_dynamic_dims(arguments, result.dim()) : ~uint64_t{0};
  };
  for (Value& output : node.outputs) {
    if (output.is<Scalar>()) output = graph_.add_number(output.get<Scalar>());
    for_tensors(output, [&](Tensor& t) { t = graph_.add_tensor(t, dynamic_dims_of(t)); });
    results.push_back(output);
  }
  nodes_.push_back(std::move(node));
}

}  // namespace taper::detail
