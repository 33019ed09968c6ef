#include "profiler/hooks.h"

#include "compiler/plan/trace.h"

namespace taper::detail::profiling {
namespace {

constinit thread_local ProfilerHooks::Nest nesting;
constinit thread_local OpCost* innermost_cost = nullptr;  // The cost of the operator `nesting.op`.

// Whether no kernel will run, because only shapes are being inferred or a mode defers the call.
bool computes_nothing(std::span<const Value> arguments) {
  return dispatch_state().shapes_only || !Mode::only_observers() ||
         std::ranges::any_of(arguments, [](const Value& value) {
           return value.is<Tensor>() ? is_meta(value.get<Tensor>())
                                     : value.is<TensorList>() && is_meta(value.get<TensorList>());
         });
}

// Names a backward node as PyTorch does: "add.Tensor" becomes "AddBackward", after the engine's prefix.
std::string backward_name(std::string_view step) {
  std::string name = "autograd::engine::evaluate_function: ";
  if (step.starts_with("a ")) step.remove_prefix(2);
  bool starts_word = true;
  for (const char c : step.substr(0, step.find('.'))) {
    if (c != '_' && c != ' ')
      name += starts_word && c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
    starts_word = c == '_' || c == ' ';
  }
  return name.ends_with("Backward") || name.ends_with("AccumulateGrad") ? name : name + "Backward";
}

// Makes an operator's event the innermost one for a scope, and ends the event with that scope.
class OpenEvent {
 public:
  OpenEvent(const Mark& mark, const Op& op, bool is_counted)
      : mark_(mark), inside_(nesting, {mark, &op, false, nesting.is_counted || is_counted}) {}
  OpenEvent(const OpenEvent&) = delete;
  OpenEvent& operator=(const OpenEvent&) = delete;
  ~OpenEvent() { end_event(mark_); }

 private:
  Mark mark_;
  Scoped<ProfilerHooks::Nest> inside_;
};

// A plan allocates one arena, which would hide its memory use. So this records each value as allocated by the
// first call that uses it, and as released by the last.
class ValueLifetimes {
 public:
  void note(const Call& call) {
    for_regions(call, [&](const Region& region) {
      const auto [entry, is_new] = uses_.try_emplace(&region, Uses{&call, &call});
      entry->second.last = &call;
    });
  }
  void before(const Call& call) {
    for_regions(call, [&](const Region& region) {
      if (std::exchange(uses_[&region].first, nullptr) != &call) return;
      // An output is allocated at the start of the run, but its pages are first touched here, so this call
      // claims it.
      const bool is_output = region.kind == Region::Kind::output;
      add_allocation(is_output ? static_cast<const void*>(region.data) : &region, region.size, is_output);
    });
  }
  void after(const Call& call) {
    for_regions(call, [&](const Region& region) {
      if (uses_[&region].last != &call || region.kind == Region::Kind::output) return;
      uses_[&region].last = nullptr;
      add_allocation(&region, -region.size);
    });
  }

 private:
  struct Uses {
    const Call* first;
    const Call* last;
  };

  static void for_regions(const Call& call, FunctionRef<void(const Region&)> body) {
    const auto visit = [&](const Tensor& t) {
      const Region* region = region_of(t);
      if (region && region->size > 0 &&
          (region->kind == Region::Kind::inner || region->kind == Region::Kind::output))
        body(*region);
    };
    for (const Value& argument : call.arguments) for_tensors(argument, visit);
    std::ranges::for_each(call.results, visit);
  }

  std::unordered_map<const Region*, Uses> uses_;
};

const SourceInfos& current_sources() {
  static const SourceInfos kNoSources;
  return dispatch_state().sources ? *dispatch_state().sources : kNoSources;
}

class EventHooks final : public ProfilerHooks {
 public:
  // A typed call. It is used when neither shapes nor costs are recorded.
  void call(const Op& op, FunctionRef<void()> run) override {
    if (nesting.is_muted || dispatch_state().shapes_only || nesting.op == &op) return run();
    const OpenEvent event(begin({Kind::op, op, {}, {}, current_sources()}, false,
                                options_.load(std::memory_order_relaxed).stacks),
                          op, false);
    run();
  }

  void call(const Op& op, std::span<const Value> arguments, const Values& results,
            FunctionRef<void()> run) override {
    if (nesting.is_muted || computes_nothing(arguments)) return run();
    const RecordingOptions options = options_.load(std::memory_order_relaxed);
    const size_t first = results.size();
    const bool counts =
        options.cost && !nesting.is_counted && !dispatch_state().autocast_type && is_counted(op, arguments);
    const auto count = [&](OpCost& cost) {
      if (counts)
        cost = cost_of(op, arguments, std::span(results).subspan(first), [](const Tensor&) { return false; });
    };
    // Autocast, autograd and some refs forward a call by dispatching the same operator again. That counts as
    // one event.
    if (nesting.op == &op) {
      const Scoped counted(nesting.is_counted, nesting.is_counted || counts);
      run();
      if (innermost_cost) count(*innermost_cost);
      return;
    }
    OpInvocation invocation{Kind::op, op, arguments, {}, current_sources()};
    // The results' shapes and the cost are known only after the call, so the description is completed then.
    // An operator that changes its argument's shape is described beforehand instead.
    const bool describe_later = (options.shapes || options.cost) && !op.has(Tag::changes_shape);
    const Mark mark = begin(invocation, options.shapes && !describe_later, options.stacks);
    {
      const Scoped own(innermost_cost, &invocation.cost);
      const OpenEvent event(mark, op, counts);
      run();
    }
    if (!describe_later || !mark.log) return;
    invocation.results = std::span(results).subspan(first);
    count(invocation.cost);
    set_event_info(mark, {[&](std::string& key) { invocation.add_key(key, options.shapes); },
                          [&] { return invocation.info(options.shapes, options.stacks); }});
  }

  void plan(std::span<const Call> calls, FunctionRef<void(const Call&)> run) override {
    if (nesting.is_muted) {
      std::ranges::for_each(calls, run);
      return;
    }
    const RecordingOptions options = options_.load(std::memory_order_relaxed);
    std::vector<Values> results;
    std::vector<OpCost> costs(calls.size());
    ValueLifetimes lifetimes;
    int64_t plan_cold_bytes = 0;
    // The first pass finds the costs and lifetimes, which depend on the whole plan.
    for (size_t i = 0; const Call& call : calls) {
      // A call with no results either writes its first argument or is only a check.
      Values& call_results = results.emplace_back(call.results.begin(), call.results.end());
      if (call_results.empty() && call.op->parameters[0].written) call_results.push_back(call.arguments[0]);
      if (options.cost && !nesting.is_counted)
        costs[i] = cost_of(*call.op, call.arguments, call_results, &is_cold);
      plan_cold_bytes += costs[i].cold_bytes;
      ++i;
      if (options.memory) lifetimes.note(call);
    }
    for (size_t i = 0; const Call& call : calls) {
      costs[i].plan_cold_bytes = plan_cold_bytes;
      const OpInvocation invocation{Kind::kernel, *call.op,           call.arguments,
                                    results[i],   call.node->sources, costs[i]};
      const DispatchGuard here(dispatch_state().with_sources(&call.node->sources));
      const OpenEvent event(begin(invocation, options.shapes, options.stacks), *call.op, true);
      if (options.memory) lifetimes.before(call);
      run(call);
      if (options.memory) lifetimes.after(call);
      ++i;
    }
  }

  Nest enter(Kind kind, std::string_view name, int64_t step) noexcept override {
    const auto key = [&](std::string& bytes) {
      bytes += static_cast<char>(kind);
      bytes += '\0';
      bytes += name;
    };
    const auto make = [&] {
      return EventInfo{{kind, kind == Kind::backward ? backward_name(name) : std::string(name)}};
    };
    const Mark mark =
        nesting.is_muted && kind != Kind::compilation ? Mark() : begin_event(kind, {key, make}, step);
    return std::exchange(nesting,
                         {mark, nullptr, nesting.is_muted || kind == Kind::compilation, nesting.is_counted});
  }

  void leave(const Nest& outer) noexcept override { end_event(std::exchange(nesting, outer).innermost); }

  void created_backward_node(int64_t sequence) noexcept override {
    if (!nesting.is_muted) add_backward_node(nesting.innermost, sequence);
  }

  void allocated(const void* data, int64_t bytes) noexcept override {
    if (bytes != 0 && options_.load(std::memory_order_relaxed).memory) add_allocation(data, bytes);
  }

  void set(const RecordingOptions& options) {
    options_ = options;
    profiler_reads_arguments = options.shapes || options.cost;
  }

 private:
  static bool is_cold(const Tensor& t) {
    const Region* region = region_of(t);
    return !region || region->kind != Region::Kind::inner;
  }

  static Mark begin(const OpInvocation& invocation, bool with_shapes, bool with_stack) {
    return begin_event(invocation.kind, {[&](std::string& key) { invocation.add_key(key, with_shapes); },
                                         [&] { return invocation.info(with_shapes, with_stack); }});
  }

  std::atomic<RecordingOptions> options_;
};

}  // namespace

uint32_t start_recording(const RecordingOptions& options, const RecordingBudget& budget) {
  // It is never destroyed, because other threads may be inside it during exit.
  static auto& profiler_hooks = *new EventHooks;
  return open_recording(budget, profiler_hooks, [&] { profiler_hooks.set(options); });
}

Mark innermost_event() { return nesting.innermost; }

}  // namespace taper::detail::profiling
