// Dispatch: from a typed or boxed call, through the modes, to an operator's rules.
#include "core/dispatch/op.h"

#include "core/dispatch/autocast.h"

#include <taper/ops.h>

#include <algorithm>
#include <map>

#include "base/cancel.h"
#include "base/mutex.h"
#include "core/promotion.h"

namespace taper::detail {
namespace {

// Carries the name of the outermost operator only: that is the one the user called.
struct OpError : Error {
  OpError(const Op& op, const Error& cause, const std::string& text)
      : Error(format("{}: {}", op.name.substr(op.name.find("::") + 2), text), cause.kind()), bare(text) {}
  std::string bare;
};

template <class Body>
auto on_behalf_of(const Op& op, Body body) {
  stop_if_cancelled();
  try {
    return body();
  } catch (const OpError& error) {
    throw OpError(op, error, error.bare);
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

// The operators that users have registered, which every thread and every load must see.
constinit Mutex added_mutex;
std::map<std::string_view, const Op*>& added_by_name() {
  static auto& ops = *new std::map<std::string_view, const Op*>;  // Other threads may run during exit.
  return ops;
}

template <class Result>
Result run_ref(const Op& op, const AnyArgs& args) {
  const auto ref = static_cast<const Rules<Result>&>(*op.rules).ref;
  if (!args.meta || !Mode::only_observers()) return ref(args);
  const DispatchGuard without_data(dispatch_state().with_shapes_only(true));
  return ref(args);
}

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
    if (rules.meta) {
      auto specs = rules.meta(args);
      const bool meta = args.meta || (op.parameters[0].type > Type::tensors && dispatch_state().shapes_only);
      Result out;
      bool has_elements = false;
      if constexpr (kIsTuple<Result>) {
        for (size_t i = 0; i < out.size(); ++i)
          has_elements |= (out[i] = allocate(std::move(specs[i]), meta)).numel() > 0;
      } else {
        has_elements = (out = allocate(std::move(specs), meta)).numel() > 0;
      }
      if (has_elements && !meta && rules.cpu) rules.cpu(Context(), args, out);
      return out;
    }
  }
  return rules.direct(args);
}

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

// In C++ the tensor is the first of the list.
void run_into_pair(const Op& op, const AnyArgs& args, bool use_ref, Values& results) {
  run_into<TensorList>(op, args, use_ref, results);
  const TensorList all = results.back().get<TensorList>();
  results.back() = all[0];
  results.emplace_back(TensorList(all.begin() + 1, all.end()));
}

struct Route {
  bool use_ref = false, meta = false;
};

void run_unboxed(const Op& op, std::span<const Value> arguments, Route route, Values& results) {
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
    const_cast<AnyArgs&>(args).meta |= route.meta;  // The unboxer's own local.
    kRun[static_cast<int>(op.returns)](op, args, route.use_ref, results);
  });
}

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

void run(const Op& op, std::span<const Value> arguments, Route route, Values& results) {
  const DefaultFloats floats;
  const auto plain = [&](bool use_ref) {
    route.use_ref = use_ref;
    if (op.is_derived()) return call_functional_form(op, arguments, results);
    check(!op.custom || !route.meta, "the result depends on data, and a meta tensor has none");
    if (op.custom) return op.custom(op, arguments, results);
    op.has(Tag::widen_half) ? run_widened(op, arguments, route, results)
                            : run_unboxed(op, arguments, route, results);
  };
  on_behalf_of(op, [&] {
    if (route.meta) return plain(route.use_ref);
    backend_for_call(arguments).dispatch(op, arguments, results, plain, route.use_ref);
  });
}

}  // namespace

DispatchState& dispatch_state() noexcept {
  static constinit thread_local DispatchState state;
  return state;
}

thread_local Mode*& Mode::current = dispatch_state().mode;
thread_local bool& grad_enabled = dispatch_state().grad_enabled;
thread_local bool& shapes_only = dispatch_state().shapes_only;
thread_local std::optional<DType>& autocast_type = dispatch_state().autocast_type;
thread_local Device& inner_device = dispatch_state().device;
thread_local const SourceInfos*& current_sources = dispatch_state().sources;
thread_local const SavedTensorPacker*& packer = dispatch_state().packer;

constinit std::atomic<ProfilerHooks*> active_profiler_hooks{nullptr};
constinit std::atomic<bool> profiler_reads_arguments{false};

void Mode::decompose(const Op& op, std::span<const Value> arguments, Values& results) {
  const DispatchGuard guard(dispatch_state().with_mode(this));
  call_ref(op, arguments, results);
}

void Mode::look_inside(const Op& op, std::span<const Value> arguments, Values& results) {
  const DispatchGuard guard(dispatch_state().with_mode(this));
  run(op, arguments, {}, results);
}

void Eagerly::suspend() {
  Mode* mode = dispatch_state().mode;
  {
    // Autocast's casts are already among the postponed calls.
    const DispatchGuard guard(dispatch_state().with_mode(mode->outer_).without_autocast());
    mode->flush();
  }
  suspended_ = std::exchange(dispatch_state().mode, mode->outer_);
}

int Op::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found == parameters.end() ? -1 : static_cast<int>(found - parameters.begin());
}

const Op* find_op(std::string_view name) {
  const auto ops = all_ops();
  const auto found = std::ranges::lower_bound(ops, name, {}, &Op::name);
  if (found != ops.end() && (*found)->name == name) return *found;
  const std::lock_guard lock(added_mutex);
  return added_by_name().contains(name) ? added_by_name()[name] : nullptr;
}

void add_op(const Op& op) {
  const std::lock_guard lock(added_mutex);
  added_by_name().emplace(op.name, &op);
}

std::vector<const Op*> added_ops() {
  const std::lock_guard lock(added_mutex);
  std::vector<const Op*> ops;
  for (const auto& [name, op] : added_by_name()) ops.push_back(op);
  return ops;
}

bool is_meta(const TensorList& tensors) {
  return std::ranges::any_of(tensors, [](const Tensor& t) { return is_meta(t); });
}

void call(const Op& op, std::span<const Value> arguments, Values& results) {
  const auto dispatch = [&] {
    if (dispatch_state().autocast_type) return call_under_autocast(op, arguments, results);
    Mode* mode = dispatch_state().mode;
    if (dispatch_state().grad_enabled && (!mode || mode->order_ <= Mode::ModeOrder::below_autograd) &&
        is_tracked(arguments))
      return call_tracked(op, arguments, results);
    if (!mode) return run(op, arguments, {}, results);
    const DispatchGuard guard(dispatch_state().with_mode(mode->outer_));
    mode->handle(op, arguments, results);
  };
  if (ProfilerHooks* watching = profiler_hooks()) [[unlikely]]
    return watching->call(op, arguments, results, dispatch);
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
[[gnu::cold, gnu::noinline]] static Result evaluate_watched(ProfilerHooks& watching, const Op& op,
                                                            const AnyArgs& args) {
  const auto run = [&] { return on_behalf_of(op, [&] { return run_rules<Result>(op, args); }); };
  if constexpr (std::is_void_v<Result>) {
    watching.call(op, run);
  } else {
    std::optional<Result> result;
    watching.call(op, [&] { result = run(); });
    return std::move(*result);
  }
}

template <class Result>
Result evaluate(const Op& op, const AnyArgs& args) {
  const DefaultFloats floats;
  if (ProfilerHooks* watching = profiler_hooks(); watching && !args.meta) [[unlikely]]
    return evaluate_watched<Result>(*watching, op, args);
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
