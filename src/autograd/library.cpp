// The operators that users define through <taper/library.h>. Each call runs as a custom autograd function.
#include <taper/autograd.h>
#include <taper/library.h>
#include <taper/ops.h>

#include "autograd/plugins.h"
#include "base/mutex.h"
#include "core/dispatch/bind.h"
#include "core/dispatch/schema.h"

namespace taper::detail {
namespace {

using library::Arguments;
using library::Definition;

// Guards which operators exist, and the definition of each.
constinit Mutex definitions_mutex;

struct CustomOp : Op {
  std::unique_ptr<Schema> parsed;
  mutable std::shared_ptr<const Definition> definition;
};

TensorList tensors_in(std::span<const Value> values) {
  TensorList tensors;
  for (const Value& value : values) for_tensors(value, [&](const Tensor& t) { tensors.push_back(t); });
  return tensors;
}

// Replaces the tensors among `values`, in order, with the first entries of `tensors`.
Values with_tensors(Values values, const TensorList& tensors) {
  auto next = tensors.begin();
  for (Value& value : values) for_tensors(value, [&](Tensor& t) { t = *next++; });
  return values;
}

Arguments as_arguments(const Values& values) { return {values.begin(), values.end()}; }

// Runs the user's kernel, or the user's shape function if an argument is a meta tensor.
TensorList run_users_kernel(const Op& op, const Definition& definition, const Values& arguments) {
  const TensorList inputs = tensors_in(arguments);
  const bool meta = is_meta(inputs) && !definition.is_composite;
  check(meta || definition.kernel, "it has no kernel");
  check(!meta || definition.shape, "it has no shape function, and a meta tensor has no data");
  const std::vector<Write> writes = begin_writes(op, arguments);
  const DispatchGuard guard(dispatch_state().for_callback());
  const auto run = [&](const Values& given) {
    return (meta ? definition.shape : definition.kernel)(as_arguments(given));
  };
  // A composite only calls other operators. Any other kernel may read elements, and so needs host memory.
  const Device device = device_of(arguments);
  TensorList results = meta || definition.is_composite
                           ? run(arguments)
                           : backend_of(device).run_on_host(op, arguments, device, run);
  check(op.returns == Returns::tensors || results.size() == static_cast<size_t>(op.returns),
        "it returned {} tensors, but its schema has {}", results.size(), static_cast<int>(op.returns));
  for (auto result = results.begin(); result != results.end(); ++result) {
    check(result->defined(), "it returned something that is no tensor");
    // The schema promises new tensors, and the optimizer relies on that.
    const auto shares = [&](const Tensor& t) { return storage_of(t) == storage_of(*result); };
    if (meta)
      *result = allocate({result->shape(), result->dtype()}, true);
    else if (std::ranges::any_of(inputs, shares) || std::any_of(results.begin(), result, shares))
      *result = result->clone();
  }
  return results;
}

// Another thread may redefine the operator during a call, so the call keeps the definition that it began
// with.
std::shared_ptr<const Definition> definition_of(const Op& op) {
  const std::lock_guard lock(definitions_mutex);
  return static_cast<const CustomOp&>(op).definition;
}

void run_custom(const Op& op, std::span<const Value> given, Values& results) {
  const auto definition = definition_of(op);
  const Values arguments(given.begin(), given.end());
  const TensorList inputs = tensors_in(arguments);
  check(!dispatch_state().grad_enabled || !is_tracked(inputs) ||
            std::ranges::none_of(op.parameters, &Parameter::written),
        "it writes an argument, so it cannot take a tensor that requires grad");
  const auto append_results = [&](const TensorList& made) {
    if (op.returns == Returns::tensors)
      results.emplace_back(made);
    else
      results.insert(results.end(), made.begin(), made.end());
  };
  if (definition->is_composite) return append_results(run_users_kernel(op, *definition, arguments));
  const auto forward = [&](const autograd::FunctionContext& context, const TensorList& tensors) {
    // Under a function transform, these are what the wrappers among the inputs stand for.
    const TensorList made = run_users_kernel(op, *definition, with_tensors(arguments, tensors));
    TensorList saved = tensors;
    saved.insert(saved.end(), made.begin(), made.end());
    if (definition->gradient) context.save_for_backward(saved);
    return made;
  };
  // The backward function keeps the other arguments, but gets the tensors from the saved ones.
  TensorList outlines;
  for (const Tensor& t : inputs) outlines.push_back(allocate({t.shape(), t.dtype()}, true));
  const auto backward = [&op, definition, count = std::ssize(inputs),
                         rest = with_tensors(arguments, outlines)](const autograd::FunctionContext& context,
                                                                   const TensorList& grads) {
    check(definition->gradient != nullptr, "{} has no gradient", op.name);
    const TensorList saved = context.saved_tensors();
    return definition->gradient(as_arguments(with_tensors(rest, saved)), {saved.begin() + count, saved.end()},
                                grads);
  };
  append_results(autograd::Function{std::string(op.name), forward, backward}(inputs));
}

// A plan cannot see inside a user's kernel. Tag::data_dependent makes it end before the call.
constexpr AnyRules kCustomRules{.tags = Tag::data_dependent, .has_kernel = true, .is_direct = true};
constexpr AnyRules kCustomEffectRules{
  .tags = Tag::data_dependent | Tag::effect, .has_kernel = true, .is_direct = true};

}  // namespace

std::vector<std::string>*& names_defined() {
  static constinit thread_local std::vector<std::string>* names = nullptr;
  return names;
}

}  // namespace taper::detail

namespace taper::library {

using namespace detail;

Argument::Argument(const Value& value) : shared_(std::make_shared<Value>(value)) {}
Argument::Argument() : Argument(Value()) {}
Argument::Argument(const Tensor& tensor) : Argument(Value(tensor)) {}
Argument::Argument(const TensorList& tensors) : Argument(Value(tensors)) {}
Argument::Argument(const Scalar& number) : Argument(Value(number)) {}
Argument::Argument(const Shape& integers) : Argument(Value(integers)) {}
Argument::Argument(const std::vector<double>& floats) : Argument(Value(floats)) {}
Argument::Argument(const std::string& text) : Argument(Value(std::string_view(text))) {}
Argument::Argument(DType dtype) : Argument(Value(dtype)) {}

bool Argument::is_none() const { return shared_->is_none(); }
Tensor Argument::tensor() const { return shared_->as<Tensor>(); }
TensorList Argument::tensors() const { return shared_->get<TensorList>(); }
Scalar Argument::number() const { return shared_->get<Scalar>(); }
Shape Argument::integers() const { return shared_->as<Shape>(); }
std::vector<double> Argument::floats() const { return shared_->get<Floats>(); }
std::string Argument::text() const { return shared_->get<std::string>(); }
DType Argument::dtype() const { return shared_->get<DType>(); }

void define(Definition definition) {
  // A replaced definition is swapped into this variable, so that it is destroyed after the lock is released.
  auto shared = std::make_shared<const Definition>(std::move(definition));
  with_error_context(format("cannot define '{}'", shared->schema), [&] {
    auto parsed = std::make_unique<Schema>(shared->schema);
    check(!parsed->name.starts_with("aten::") && !parsed->name.starts_with("taper::"),
          "that namespace is reserved");
    if (names_defined()) names_defined()->emplace_back(parsed->name);
    const std::lock_guard lock(definitions_mutex);
    if (const Op* known = find_op(parsed->name)) {
      check(known->custom && known->schema == parsed->text, "there is already {}", known->schema);
      return static_cast<const CustomOp*>(known)->definition.swap(shared);
    }
    const bool has_effect =
        parsed->returns == Returns::nothing || std::ranges::any_of(parsed->parameters, &Parameter::written);
    const Op op{parsed->name,
                parsed->text,
                parsed->parameters,
                parsed->returns,
                has_effect ? &kCustomEffectRules : &kCustomRules,
                nullptr,
                nullptr,
                run_custom};
    add_op(*new CustomOp{op, std::move(parsed), shared});  // Never freed, as any graph may point to it.
  });
}

TensorList call(const std::string& name, const Arguments& arguments) {
  const Op* op = find_op(name);
  if (!op || name.starts_with("taper::") || op->returns == Returns::scalar)
    fail("there is no operator {} that returns tensors", name);
  std::vector<detail::Argument> named;
  for (size_t i = 0; i < arguments.size(); ++i)
    named.push_back({i < op->parameters.size() ? op->parameters[i].name : "", arguments[i].value_()});
  check(named.size() <= op->parameters.size(), "{} takes at most {} arguments", name, op->parameters.size());
  Values results;
  detail::call(*op, bind_arguments(*op, named), results);
  return tensors_in(results);
}

}  // namespace taper::library
