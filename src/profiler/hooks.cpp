#include "profiler/hooks.h"

#include "compiler/plan/trace.h"

namespace taper::detail::profiling {
namespace {

constinit thread_local ProfilerHooks::Nest nest;
constinit thread_local Work* innermost_work = nullptr;  // Of the operator that `nest` names.

// Shapes are being worked out, or the call is put off: no kernel runs.
bool computes_nothing(std::span<const Value> arguments) {
  return dispatch_state().shapes_only || !Mode::only_observers() ||
         std::ranges::any_of(arguments, [](const Value& value) {
           return value.is<Tensor>() ? is_meta(value.get<Tensor>())
                                     : value.is<TensorList>() && is_meta(value.get<TensorList>());
         });
}

// "add.Tensor" becomes "AddBackward", after PyTorch's prefix.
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

class OpenEvent {
 public:
  OpenEvent(const Mark& mark, const Op& op, bool is_counted)
      : mark_(mark), inside_(nest, {mark, &op, false, nest.is_counted || is_counted}) {}
  OpenEvent(const OpenEvent&) = delete;
  OpenEvent& operator=(const OpenEvent&) = delete;
  ~OpenEvent() { end_event(mark_); }

 private:
  Mark mark_;
  Scoped<ProfilerHooks::Nest> inside_;
};

// When each of a plan's values has memory: from the first call that uses it to the last.
class Lifetimes {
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
      // An output has its memory from the start of the run, but none of its pages.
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
    const Call *first, *last;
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

const SourceInfos& sources_now() {
  static const SourceInfos kNowhere;
  return dispatch_state().sources ? *dispatch_state().sources : kNowhere;
}

class EventHooks final : public ProfilerHooks {
 public:
  void call(const Op& op, FunctionRef<void()> run) override {
    if (nest.is_muted || dispatch_state().shapes_only || nest.op == &op) return run();
    const OpenEvent event(
        begin({Kind::op, op, {}, {}, sources_now()}, false, detail_.load(std::memory_order_relaxed).stacks),
        op, false);
    run();
  }

  void call(const Op& op, std::span<const Value> arguments, const Values& results,
            FunctionRef<void()> run) override {
    if (nest.is_muted || computes_nothing(arguments)) return run();
    const Detail detail = detail_.load(std::memory_order_relaxed);
    const size_t first = results.size();
    const bool counts =
        detail.work && !nest.is_counted && !dispatch_state().autocast_type && is_counted(op, arguments);
    const auto count = [&](Work& work) {
      if (counts)
        work = work_of(op, arguments, std::span(results).subspan(first), [](const Tensor&) { return false; });
    };
    // Autocast, autograd and some refs pass a call on by making it again. That is one event.
    if (nest.op == &op) {
      const Scoped counted(nest.is_counted, nest.is_counted || counts);
      run();
      if (innermost_work) count(*innermost_work);
      return;
    }
    Invocation invocation{Kind::op, op, arguments, {}, sources_now()};
    // The results' shapes and the work are known only afterwards. The arguments' shapes may change.
    const bool waits = (detail.shapes || detail.work) && !op.has(Tag::changes_shape);
    const Mark mark = begin(invocation, detail.shapes && !waits, detail.stacks);
    {
      const Scoped own(innermost_work, &invocation.work);
      const OpenEvent event(mark, op, counts);
      run();
    }
    if (!waits || !mark.log) return;
    invocation.results = std::span(results).subspan(first);
    count(invocation.work);
    set_site(mark, {[&](std::string& key) { invocation.add_key(key, detail.shapes); },
                    [&] { return invocation.site(detail.shapes, detail.stacks); }});
  }

  void plan(std::span<const Call> calls, FunctionRef<void(const Call&)> run) override {
    if (nest.is_muted) return void(std::ranges::for_each(calls, run));
    const Detail detail = detail_.load(std::memory_order_relaxed);
    std::vector<Values> results;
    std::vector<Work> works(calls.size());
    Lifetimes lifetimes;
    int64_t cold_in_all = 0;
    for (size_t i = 0; const Call& call : calls) {
      // A call with no results writes its first argument, or only checks.
      Values& made = results.emplace_back(call.results.begin(), call.results.end());
      if (made.empty() && call.op->parameters[0].written) made.push_back(call.arguments[0]);
      if (detail.work && !nest.is_counted) works[i] = work_of(*call.op, call.arguments, made, &is_cold);
      cold_in_all += works[i++].cold_bytes;
      if (detail.memory) lifetimes.note(call);
    }
    for (size_t i = 0; const Call& call : calls) {
      works[i].cold_in_all = cold_in_all;
      const Invocation invocation{Kind::kernel, *call.op,          call.arguments,
                                  results[i],   call.node->places, works[i]};
      const DispatchGuard here(dispatch_state().with_sources(&call.node->places));
      const OpenEvent event(begin(invocation, detail.shapes, detail.stacks), *call.op, true);
      if (detail.memory) lifetimes.before(call);
      run(call);
      if (detail.memory) lifetimes.after(call);
      ++i;
    }
  }

  Nest enter(Kind kind, std::string_view name, int64_t step) noexcept override {
    const auto key = [&](std::string& bytes) { ((bytes += static_cast<char>(kind)) += '\0') += name; };
    const auto make = [&] {
      return Site{{kind, kind == Kind::backward ? backward_name(name) : std::string(name)}};
    };
    const Mark mark =
        nest.is_muted && kind != Kind::compilation ? Mark() : begin_event(kind, {key, make}, step);
    return std::exchange(nest, {mark, nullptr, nest.is_muted || kind == Kind::compilation, nest.is_counted});
  }

  void leave(const Nest& outer) noexcept override { end_event(std::exchange(nest, outer).innermost); }

  void made_step(int64_t sequence) noexcept override {
    if (!nest.is_muted) add_step(nest.innermost, sequence);
  }

  void allocated(const void* data, int64_t bytes) noexcept override {
    if (bytes != 0 && detail_.load(std::memory_order_relaxed).memory) add_allocation(data, bytes);
  }

  void set(const Detail& detail) {
    detail_ = detail;
    profiler_reads_arguments = detail.shapes || detail.work;
  }

 private:
  static bool is_cold(const Tensor& t) {
    const Region* region = region_of(t);
    return !region || region->kind != Region::Kind::inner;
  }

  static Mark begin(const Invocation& invocation, bool with_shapes, bool with_stack) {
    return begin_event(invocation.kind, {[&](std::string& key) { invocation.add_key(key, with_shapes); },
                                         [&] { return invocation.site(with_shapes, with_stack); }});
  }

  std::atomic<Detail> detail_;
};

}  // namespace

uint32_t start_watching(const Detail& detail, const Room& room) {
  static auto& profiler_hooks = *new EventHooks;  // Other threads may be inside it during exit.
  return open_recording(room, profiler_hooks, [&] { profiler_hooks.set(detail); });
}

Mark innermost_event() { return nest.innermost; }

}  // namespace taper::detail::profiling
