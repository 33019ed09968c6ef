#include "runtime/modules/segment.h"

#include <taper/ops.h>

#include "base/scoped.h"
#include "runtime/modules/cutting.h"
#include "runtime/modules/retrace.h"
#include "runtime/modules/tracing.h"

namespace taper::detail {
namespace {

constexpr size_t kMaxVariants = 8;

bool keeps_ranks(const Values& arguments, const Values& declared) {
  return std::ranges::equal(arguments, declared, [](const Value& a, const Value& b) {
    return !a.is<Tensor>() || a.get<Tensor>().dim() == b.get<Tensor>().dim();
  });
}

// Returns what tells a variant from the others. It is empty for arguments that the graph takes as it is.
std::string variant_key(const Values& arguments, const Values& declared, bool keeps_dynamic_dims) {
  const auto conforms = [](const Value& a, const Value& b) {
    return !a.is<Tensor>() || conforms_to(a.get<Tensor>(), b.get<Tensor>());
  };
  if (std::ranges::equal(arguments, declared, conforms)) return "";
  std::string key;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].is<Tensor>()) {
      key += keeps_dynamic_dims ? "," : to_string(arguments[i]) + ",";
      continue;
    }
    const auto& t = arguments[i].get<Tensor>();
    Shape shape = t.shape();
    for (int64_t d = 0; keeps_dynamic_dims && d < t.dim(); ++d) {
      if (is_dynamic_dim(declared[i].get<Tensor>(), d)) shape[d] = -1;
    }
    key += format("{}{}", t.dtype(), shape);
  }
  return key;
}

}  // namespace

// A dynamic size keeps its example, so that it still agrees with those of the other inputs. If a rank has
// changed, nothing tells which sizes are dynamic, and the graph is made for the present ones alone.
Graph Segment::retraced(const Values& arguments, bool keeps_dynamic_dims) const {
  Graph graph = graph_;
  Retracer retracer;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Value& declared = graph.inputs[i];
    if (!declared.is<Tensor>()) {
      if (!keeps_dynamic_dims)
        retracer.replace(declared, arguments[i].get<Scalar>().with_id_(symbol_of(declared)));
      continue;
    }
    const auto& old = declared.get<Tensor>();
    const auto& given = arguments[i].get<Tensor>();
    if (keeps_dynamic_dims && conforms_to(given, old)) continue;
    Shape shape = given.shape();
    for (int64_t d = 0; keeps_dynamic_dims && d < old.dim(); ++d) {
      if (is_dynamic_dim(old, d)) shape[d] = old.size(d);
    }
    const Shape strides = dense_strides(shape, given.dim() == old.dim() ? order_of(old) : order_of(given));
    const uint64_t dynamic_dims = keeps_dynamic_dims ? old.impl_().dynamic_dims : 0;
    retracer.replace(old, with_example(old, allocate({shape, given.dtype(), strides}, true), dynamic_dims));
    graph.pinned[symbol_of(old)] = i >= weights_.size();
  }
  const DispatchGuard guard(dispatch_state().for_internal_work());
  with_advice_on_sizes([&] { retracer.update(graph); });
  return graph;
}

std::shared_ptr<Segment::Variant> Segment::variant_for(const RunContext& context,
                                                       const Values& arguments) const {
  const bool keeps_dynamic_dims = keeps_ranks(arguments, graph_.inputs);
  const std::string key = variant_key(arguments, graph_.inputs, keeps_dynamic_dims);
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(variants_, key, &Variant::key);
  if (found != variants_.end()) {
    variants_.splice(variants_.begin(), variants_, found);
    return variants_.front();
  }
  auto variant = std::make_shared<Variant>();
  variant->key = key;
  variant->model.graph = key.empty() ? graph_ : retraced(arguments, keeps_dynamic_dims);
  variant->model.is_training = context.key.training;
  for (const size_t i : weights_) variant->model.weights.push_back(context.session.model().weights[i]);
  if (variants_.size() == kMaxVariants) variants_.pop_back();
  return variants_.emplace_front(std::move(variant));
}

Values Segment::run(const RunContext& context, Values inputs) const {
  const ProgramSession& session = context.session;
  Values arguments;
  for (const size_t i : weights_) arguments.emplace_back(context.weight(i));
  for (Value& input : inputs) {
    // Under autocast a live module returns 16-bit floats, and the compiler places the graph's casts itself.
    const Value& declared = graph_.inputs[arguments.size()];
    if (context.key.precision && input.is<Tensor>() &&
        input.get<Tensor>().dtype() == *context.key.precision &&
        is_floating_point(declared.get<Tensor>().dtype()))
      input = input.get<Tensor>().to(declared.get<Tensor>().dtype());
    arguments.push_back(input);
  }
  const auto lacks_data = [](const Value& value) {
    return value.is<Tensor>() && is_meta(value.get<Tensor>());
  };
  if (is_tracing() || std::ranges::any_of(arguments, lacks_data))
    return run_on_shapes(context, std::move(arguments));

  const std::shared_ptr<Variant> variant = variant_for(context, arguments);
  TensorList weights;
  TensorList substitutes;
  for (const size_t i : weights_) {
    weights.push_back(session.own_weights().without_values()[i]);
    if (!context.substitutes.empty()) substitutes.push_back(context.substitutes[i]);
  }
  if (std::ranges::none_of(substitutes, &Tensor::defined)) substitutes.clear();
  const std::shared_ptr<Executable> executable = variant->executables.find_or_make(
      variant->in_use, variant->recent, context.key, weights, substitutes, [&] {
        const Scoped unseen(dispatch_state().transform, nullptr);
        return std::make_shared<Executable>(variant->model, context.key, session.shared().state, weights,
                                            substitutes, Executable::Options{session.is_optimized()});
      });
  const auto lock = executable->writes_weights() ? session.lock_state() : std::unique_lock<Mutex>();
  const ThreadScope thread_scope(session.threads);
  return executable->run(weights, substitutes, std::move(inputs));
}

// A trace records the calls of the nodes. Otherwise only the shapes of the arguments take part.
Values Segment::run_on_shapes(const RunContext& context, Values arguments) const {
  Graph graph = variant_for(context, arguments)->model.graph;
  if (is_tracing()) {
    graph.pinned.assign(graph.pinned.size(), false);
    return Interpreter(std::move(graph)).run(arguments);
  }
  return interpret_on_shapes(std::move(graph), std::move(arguments), context.key.precision);
}

}  // namespace taper::detail
