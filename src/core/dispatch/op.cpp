// Dispatch: the way from a call to an operator's rules.
//
// A typed call that nothing needs to intercept goes to evaluate(), which runs the CPU's rules at once. Any
// other call is boxed, and call() takes it through the profiler, autocast, the function transforms, autograd,
// the modes and the device's back end, in that order.
#include "core/dispatch/op.h"

#include <taper/ops.h>

#include <algorithm>

#include "base/cancel.h"
#include "core/dispatch/autocast.h"
#include "core/dispatch/transform_hooks.h"
#include "core/promotion.h"

namespace taper::detail {
namespace {

// An Error whose message starts with an operator's name. Each enclosing operator replaces that name with its
// own, so the user reads the name of the operator that they called.
struct OpError : Error {
  OpError(const Op& op, const Error& cause, const std::string& text)
      : Error(format("{}: {}", op.name.substr(op.name.find("::") + 2), text), cause.kind()),
        without_name(text) {}
  std::string without_name;
};

// Every operator runs inside this, so it is also where a cancelled thread stops.
template <class Body>
auto on_behalf_of(const Op& op, Body body) {
  stop_if_cancelled();
  try {
    return body();
  } catch (const OpError& error) {
    throw OpError(op, error, error.without_name);
  } catch (const std::exception&) {
    const Error error = caught_error();
    throw OpError(op, error, error.what());
  }
}

Tensor take_view(const Geometry& geometry, const Op& op) {
  Tensor view = make_view(geometry);
  if (dispatch_state().grad_enabled && !op.has(Tag::no_gradient)) link_view(view, *geometry.base);
  return view;
}

template <class Result>
constexpr bool kIsTuple = !std::is_same_v<typename Rules<Result>::Specs, Spec>;

template <class Result>
Result run_ref(const Op& op, const AnyArgs& args) {
  const auto ref = static_cast<const Rules<Result>&>(*op.rules).ref;
  if (!args.meta || !Mode::only_observers()) return ref(args);
  const DispatchGuard without_data(dispatch_state().with_shapes_only(true));
  return ref(args);
}

// Allocates the results that the shape function describes, and has the CPU kernel fill them.
template <class Result>
Result allocate_and_fill(const Op& op, const Rules<Result>& rules, const AnyArgs& args) {
  auto specs = rules.meta(args);
  const bool is_factory = op.parameters[0].type > Type::tensors;
  const bool meta = args.meta || (is_factory && dispatch_state().shapes_only);
  Result out;
  bool has_elements = false;
  if constexpr (kIsTuple<Result>) {
    for (size_t i = 0; i < out.size(); ++i) {
      out[i] = allocate(std::move(specs[i]), meta);
      has_elements = has_elements || out[i].numel() > 0;
    }
  } else {
    out = allocate(std::move(specs), meta);
    has_elements = out.numel() > 0;
  }
  if (has_elements && !meta && rules.cpu) rules.cpu(Context(), args, out);
  return out;
}

// Runs the operator's kernel, of whichever kind it is, or else its ref.
template <class Result>
Result run_rules(const Op& op, const AnyArgs& args) {
  const auto& rules = static_cast<const Rules<Result>&>(*op.rules);
  check(!args.meta || !op.has(Tag::data_dependent), "the result depends on data, and a meta tensor has none");
  if (!rules.has_kernel || (rules.accepts && !rules.accepts(args))) return run_ref<Result>(op, args);
  if constexpr (std::is_same_v<Result, Tensor>) {
    if (rules.map) return rules.run_map(rules.map(args), args.meta);
    if (rules.view) return take_view(rules.view(args), op);
  }
  if constexpr (std::is_same_v<Result, Tensor> || kIsTuple<Result>) {
    if (rules.meta) return allocate_and_fill(op, rules, args);
  }
  return rules.direct(args);
}

// Runs the rules, and boxes their results.
template <class Result>
void run_into(const Op& op, const AnyArgs& args, bool use_ref, Values& results) {
  const auto run = [&] { return use_ref ? run_ref<Result>(op, args) : run_rules<Result>(op, args); };
  if constexpr (std::is_void_v<Result>) {
    run();
  } else if constexpr (kIsTuple<Result>) {
    for (Tensor& tensor : run()) results.emplace_back(std::move(tensor));
  } else {
    results.emplace_back(run());
  }
}

// For a schema that returns (Tensor, Tensor[]). Its rules return one list, which starts with the single
// tensor.
void run_into_pair(const Op& op, const AnyArgs& args, bool use_ref, Values& results) {
  run_into<TensorList>(op, args, use_ref, results);
  const TensorList all = results.back().get<TensorList>();
  results.back() = all[0];
  results.emplace_back(TensorList(all.begin() + 1, all.end()));
}

struct Route {
  bool use_ref = false;  // Run the ref even if there is a kernel.
  bool meta = false;     // Ignore the arguments' data, and give results without any.
};

void run_unboxed(const Op& op, std::span<const Value> arguments, Route route, Values& results) {
  // In the order of Returns.
  constexpr std::array kRun = {run_into<void>,
                               run_into<Tensor>,
                               run_into<std::array<Tensor, 2>>,
                               run_into<std::array<Tensor, 3>>,
                               run_into<std::array<Tensor, 4>>,
                               run_into<std::array<Tensor, 5>>,
                               run_into<TensorList>,
                               run_into_pair,
                               run_into<Scalar>};
  op.unbox(arguments.data(), [&](const AnyArgs& args) {
    const_cast<AnyArgs&>(args).meta |= route.meta;  // `args` is a non-const local of the unboxer.
    kRun[static_cast<int>(op.returns)](op, args, route.use_ref, results);
  });
}

// For Tag::widen_half: computes in float32 if the result would be a 16-bit float.
void run_widened(const Op& op, std::span<const Value> arguments, Route route, Values& results) {
  SmallVector<const Tensor*> tensors;
  for (const Value& argument : arguments)
    for_tensors(argument, [&](const Tensor& t) { tensors.push_back(&t); });
  const DType dtype = result_type({tensors.begin(), tensors.end()});
  if (!is_half(dtype)) return run_unboxed(op, arguments, route, results);
  Values wide(arguments.begin(), arguments.end());
  for (Value& argument : wide)
    for_tensors(argument, [](Tensor& t) { t = is_half(t.dtype()) ? t.to(DType::float32) : t; });
  const size_t first = results.size();
  run_unboxed(op, wide, route, results);
  for (Value& result : std::span(results).subspan(first)) {
    for_tensors(result, [&](Tensor& t) { t = t.dtype() == DType::float32 ? t.to(dtype) : t; });
  }
}

// The last stage of a boxed call, below all modes.
void run(const Op& op, std::span<const Value> arguments, Route route, Values& results) {
  const DefaultFloats floats;
  const auto run_own_rules = [&](bool use_ref) {
    route.use_ref = use_ref;
    if (op.is_derived()) return call_as_functional(op, arguments, results);
    check(!op.custom || !route.meta, "the result depends on data, and a meta tensor has none");
    if (op.custom) return op.custom(op, arguments, results);
    if (op.has(Tag::widen_half)) return run_widened(op, arguments, route, results);
    run_unboxed(op, arguments, route, results);
  };
  on_behalf_of(op, [&] {
    if (route.meta) return run_own_rules(route.use_ref);
    backend_for_call(arguments).dispatch(op, arguments, results, run_own_rules, route.use_ref);
  });
}

}  // namespace

DispatchState& dispatch_state() noexcept {
  static constinit thread_local DispatchState state;
  return state;
}

constinit std::atomic<ProfilerHooks*> active_profiler_hooks{nullptr};
constinit std::atomic<bool> profiler_reads_arguments{false};
constinit std::atomic<const TransformHooks*> active_transform_hooks{nullptr};

void Mode::decompose(const Op& op, std::span<const Value> arguments, Values& results) {
  const DispatchGuard guard(dispatch_state().with_mode(this));
  call_ref(op, arguments, results);
}

void Mode::look_inside(const Op& op, std::span<const Value> arguments, Values& results) {
  const DispatchGuard guard(dispatch_state().with_mode(this));
  run(op, arguments, {}, results);
}

void EagerScope::suspend() {
  Mode* mode = dispatch_state().mode;
  {
    // The postponed calls have already been through autocast and the transforms.
    const DispatchGuard guard(
        dispatch_state().with_mode(mode->outer_).without_autocast().with_transform(nullptr));
    mode->flush();
  }
  suspended_ = std::exchange(dispatch_state().mode, mode->outer_);
}

int Op::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

bool is_meta(const TensorList& tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& t) { return is_meta(t); });
}

void call(const Op& op, std::span<const Value> arguments, Values& results) {
  const auto dispatch = [&] {
    const DispatchState& state = dispatch_state();
    if (state.autocast_type) return call_under_autocast(op, arguments, results);
    const TransformHooks* transforms = transform_hooks();
    if (transforms && (state.transform || has_wrapper(arguments))) [[unlikely]]
      return transforms->call(op, arguments, results);
    Mode* mode = state.mode;
    const bool is_deferred = mode && mode->order_ == Mode::ModeOrder::deferring;
    if (state.grad_enabled && !is_deferred && is_tracked(arguments))
      return call_tracked(op, arguments, results);
    if (!mode) return run(op, arguments, {}, results);
    // A DispatchGuard would copy the whole state, which adds a tenth to a small operator's time.
    const Scoped outer(dispatch_state().mode, mode->outer_);
    mode->handle(op, arguments, results);
  };
  if (ProfilerHooks* hooks = profiler_hooks()) [[unlikely]]
    return hooks->call(op, arguments, results, dispatch);
  dispatch();
}

void call_meta(const Op& op, std::span<const Value> arguments, Values& results) {
  const DispatchGuard guard(dispatch_state().for_kernel());
  run(op, arguments, {.meta = true}, results);
}

void call_ref(const Op& op, std::span<const Value> arguments, Values& results) {
  check(op.rules->has_ref || op.is_derived(), "{} has no ref", op.name);
  run(op, arguments, {.use_ref = true}, results);
}

bool has_kernel_for(const Op& op, std::span<const Value> arguments) {
  bool accepted = op.rules->has_kernel;
  if (accepted && op.rules->accepts)
    op.unbox(arguments.data(), [&](const AnyArgs& args) { accepted = op.rules->accepts(args); });
  const Device device = dispatch_state().device;
  return accepted && !backend_of(device).prefers_ref(op, arguments, device);
}

void call_kernel(const Context& context, const Op& op, std::span<const Value> arguments,
                 const TensorList& results) {
  backend_of(storage_of(results[0])->device).run_kernel(context, op, arguments, results);
}

void call_as(const Op& op, FunctionRef<void()> body) { on_behalf_of(op, body); }

template <class Result>
[[gnu::cold, gnu::noinline]] static Result evaluate_profiled(ProfilerHooks& hooks, const Op& op,
                                                             const AnyArgs& args) {
  const auto run = [&] { return on_behalf_of(op, [&] { return run_rules<Result>(op, args); }); };
  if constexpr (std::is_void_v<Result>) {
    hooks.call(op, run);
  } else {
    std::optional<Result> result;
    hooks.call(op, [&] { result = run(); });
    return std::move(*result);
  }
}

template <class Result>
Result evaluate(const Op& op, const AnyArgs& args) {
  const DefaultFloats floats;
  if (ProfilerHooks* hooks = profiler_hooks(); hooks && !args.meta) [[unlikely]]
    return evaluate_profiled<Result>(*hooks, op, args);
  return on_behalf_of(op, [&] { return run_rules<Result>(op, args); });
}

template <class Result>
Result call_boxed(const Op& op, std::initializer_list<Boxer> arguments) {
  Values boxed;
  boxed.reserve(arguments.size());
  for (const Boxer& argument : arguments) boxed.push_back(argument.box(argument.value));
  Values results;
  call(op, boxed, results);
  if constexpr (kIsTuple<Result>) {
    Result out;
    for (size_t i = 0; i < out.size(); ++i) out[i] = results[i].as<Tensor>();
    return out;
  } else if constexpr (std::is_same_v<Result, TensorList>) {
    TensorList all = results.back().get<TensorList>();
    if (op.returns == Returns::tensor_and_list) all.insert(all.begin(), results[0].get<Tensor>());
    return all;
  } else if constexpr (!std::is_void_v<Result>) {
    return results[0].as<Result>();
  }
}

template void evaluate(const Op&, const AnyArgs&);
template Tensor evaluate(const Op&, const AnyArgs&);
template std::array<Tensor, 2> evaluate(const Op&, const AnyArgs&);
template std::array<Tensor, 3> evaluate(const Op&, const AnyArgs&);
template std::array<Tensor, 4> evaluate(const Op&, const AnyArgs&);
template std::array<Tensor, 5> evaluate(const Op&, const AnyArgs&);
template TensorList evaluate(const Op&, const AnyArgs&);
template Scalar evaluate(const Op&, const AnyArgs&);
template void call_boxed(const Op&, std::initializer_list<Boxer>);
template Tensor call_boxed(const Op&, std::initializer_list<Boxer>);
template std::array<Tensor, 2> call_boxed(const Op&, std::initializer_list<Boxer>);
template std::array<Tensor, 3> call_boxed(const Op&, std::initializer_list<Boxer>);
template std::array<Tensor, 4> call_boxed(const Op&, std::initializer_list<Boxer>);
template std::array<Tensor, 5> call_boxed(const Op&, std::initializer_list<Boxer>);
template TensorList call_boxed(const Op&, std::initializer_list<Boxer>);
template Scalar call_boxed(const Op&, std::initializer_list<Boxer>);

}  // namespace taper::detail
