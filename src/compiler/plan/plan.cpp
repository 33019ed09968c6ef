#include "compiler/plan/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/optional_parts.h"

namespace taper::detail {
namespace {

// Compares the kinds and the bits, so that 0.0 differs from -0.0, and a NaN equals itself.
bool is_identical_number(const Scalar& a, const Scalar& b) {
  using Bits = std::array<int64_t, 2>;
  const auto bits = [](const Scalar& s) {
    return s.is_integer() ? Bits{s.to<int64_t>()} : std::bit_cast<Bits>(s.to<Complex>());
  };
  return a.is_bool() == b.is_bool() && a.is_integer() == b.is_integer() && a.is_complex() == b.is_complex() &&
         bits(a) == bits(b);
}

// A plan is specialized to the values of numbers, and to everything about a tensor but its elements and
// address.
bool matches_planned_input(const Value& planned, const Value& given) {
  if (planned.is<Scalar>() && given.is<Scalar>())
    return is_identical_number(planned.get<Scalar>(), given.get<Scalar>());
  if (!planned.is<Tensor>() || !given.is<Tensor>()) return planned.is_none() && given.is_none();
  const TensorImpl& a = planned.get<Tensor>().impl_();
  const TensorImpl& b = given.get<Tensor>().impl_();
  return a.shape == b.shape && a.strides == b.strides && a.dtype == b.dtype &&
         a.wrapped_number == b.wrapped_number && !a.storage == !b.storage &&
         (!a.storage || a.storage->device == b.storage->device);
}

Region* region_in(const Value& value) {
  return value.is<Tensor>() ? region_of(value.get<Tensor>()) : nullptr;
}

}  // namespace

Plan::Plan(const Interpreter& interpreter, size_t first, const Values& slots, bool from_examples)
    : first_(first), end_(first) {
  const Span span(profiler::Kind::compilation, "taper::plan");
  record(interpreter, slots, from_examples);
  for (const Port& output : outputs_) {
    Region* region = region_in(output.value);
    if (!region || region->kind != Region::Kind::inner) continue;
    region->kind = Region::Kind::output;
    output_buffers_.push_back({region});
  }
  trace_.find_uses();
  for (const Port& input : inputs_) {
    const Region* region = region_in(input.value);
    is_input_written_.push_back(region && std::ranges::any_of(region->uses, &Region::Use::writes));
  }
  fold_shape_constants(trace_);
  backend_of(device_).synchronize(device_);  // A run on any stream may read the folded constants.
  restore_in_place(trace_);
  join_in_place(trace_);
  if (has_host_memory(device_)) chains_ = find_band_chains(trace_);
  arena_bytes_ = lay_out_arena(trace_);
  if constexpr (kHasTraining) find_turnovers();
  std::erase_if(trace_.regions, [](const auto& region) { return region->uses.empty(); });
  trace_.forget_uses();
  std::erase_if(trace_.calls, [](const Call& call) { return !call.op; });
  if (has_host_memory(device_) && !from_examples) read_ahead_ = ReadAhead(trace_.calls);
  bytes_ = estimate_bytes();
}

// A device that replays its plans needs all addresses before the first call.
void Plan::find_turnovers() {
  constexpr int64_t kMinBytes = int64_t{64} << 10;  // Smaller tensors are not worth a look between calls.
  const auto is_large = [](const Region* region) {
    return region && region->size >= kMinBytes && !region->uses.empty();
  };
  if (!has_host_memory(device_)) return;
  std::unordered_set<const Region*> returned;
  for (const Port& output : outputs_) returned.insert(region_in(output.value));
  const std::unordered_set<Symbol> released(released_inputs_.begin(), released_inputs_.end());
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Region* region = region_in(inputs_[i].value);
    if (is_large(region) && released.contains(inputs_[i].symbol) && !is_input_written_[i] &&
        !returned.contains(region))
      early_inputs_.push_back({region->uses.back().call, i});
  }
  for (size_t i = 0; i < output_buffers_.size() && !early_inputs_.empty(); ++i) {
    OutputBuffer& buffer = output_buffers_[i];
    buffer.is_late = is_large(buffer.region);
    if (buffer.is_late) late_outputs_.push_back({buffer.region->uses.front().call, i});
  }
  // The uses count the dropped calls too, which are about to be erased.
  std::vector<size_t> kept_before{0};
  for (const Call& call : trace_.calls) kept_before.push_back(kept_before.back() + (call.op ? 1 : 0));
  for (std::vector<Turnover>* turnovers : {&early_inputs_, &late_outputs_}) {
    for (Turnover& turnover : *turnovers) turnover.call = kept_before[turnover.call];
    std::ranges::stable_sort(*turnovers, {}, &Turnover::call);
  }
}

int64_t Plan::estimate_bytes() const {
  constexpr int64_t kFixedBytes = 1024;
  constexpr int64_t kValuesPerCall =
      4;  // Besides its arguments, a call takes about as much room as this many.
  int64_t bytes = kFixedBytes + read_ahead_.bytes();
  for (const auto& region : trace_.regions) {
    const int64_t folded_bytes = region->owner ? region->size : region->buffer.capacity();
    bytes += folded_bytes + int64_t{sizeof(Region)};
  }
  for (const Call& call : trace_.calls)
    bytes += (std::ssize(call.arguments) + kValuesPerCall) * int64_t{sizeof(Value)};
  for (const BandChain& chain : chains_) bytes += static_cast<int64_t>(chain.size()) * kFixedBytes;
  return bytes;
}

// Interprets the nodes on traced tensors, while a Recorder takes down the kernel calls. The interpreter
// releases each value after its last use, so what is left in the frame at the end is what later nodes need.
void Plan::record(const Interpreter& interpreter, const Values& slots, bool from_examples) {
  const std::vector<Node>& nodes = interpreter.graph().nodes;
  Interpreter::Frame frame(interpreter.graph());
  Recorder recorder(trace_);
  for (; end_ < nodes.size() && nodes[end_].op; ++end_) {
    recorder.node = &nodes[end_];
    for_symbols(nodes[end_].inputs, [&](Symbol symbol) {
      if (frame.slots[symbol].is_none()) add_input(symbol, slots[symbol], from_examples, frame.slots);
    });
    const size_t calls = trace_.calls.size();
    try {
      interpreter.run_node(end_, frame);
    } catch (const Error& error) {  // The interpreter runs this node, and raises the error if it is real.
      rethrow_if_interrupted(error);
      trace_.calls.resize(calls);
      break;
    }
  }
  for (size_t i = first_; i < end_; ++i) {
    for_symbols(nodes[i].outputs, [&](Symbol symbol) {
      if (!frame.slots[symbol].is_none()) outputs_.push_back({symbol, frame.slots[symbol]});
    });
  }
  for (const Port& input : inputs_) {
    if (frame.slots[input.symbol].is_none()) released_inputs_.push_back(input.symbol);
  }
}

void Plan::add_input(Symbol symbol, const Value& live, bool is_example, Values& traced) {
  traced[symbol] = live;
  if (live.is<Tensor>()) {
    const auto& given = live.get<Tensor>();
    Tensor t = allocate({given.shape(), given.dtype(), given.strides()}, true);
    t.impl_().wrapped_number = is_wrapped(given);
    // A tensor that really is on the meta device gets no region, so the plan ends at its first use.
    traced[symbol] = is_meta(given) && !is_example ? t : trace_.place(t, Region::Kind::input);
    if (!is_meta(given)) storage_of(t)->device = given.device();
  }
  inputs_.push_back({symbol, traced[symbol]});
}

bool Plan::suits(size_t first, const Values& slots) const {
  return first == first_ && std::ranges::all_of(inputs_, [&](const Port& input) {
           return matches_planned_input(input.value, slots[input.symbol]);
         });
}

void Plan::find_early_outputs(const Graph& graph) {
  if (early_outputs_) return;
  std::vector<EarlyOutput> found;
  std::unordered_map<const Region*, size_t> last_calls;
  std::unordered_map<const Region*, int> port_counts;
  std::unordered_map<Symbol, std::vector<size_t>> output_positions;
  for (size_t i = 0; i < trace_.calls.size(); ++i) {
    const auto note = [&](const Tensor& t) { last_calls[region_of(t)] = i; };
    for (const Value& argument : trace_.calls[i].arguments) for_tensors(argument, note);
    for (const Tensor& result : trace_.calls[i].results) {
      if (result.defined()) note(result);
    }
  }
  for (const Port& output : outputs_) ++port_counts[region_in(output.value)];
  for (size_t i = 0; i < graph.outputs.size(); ++i)
    output_positions[symbol_of(graph.outputs[i])].push_back(i);
  // An output is handed over only if it is the sole owner of its memory. Only a graph's last plan can tell
  // that.
  for (size_t port = 0; port < outputs_.size() && end_ == graph.nodes.size(); ++port) {
    const Region* region = region_in(outputs_[port].value);
    const std::vector<size_t>& positions = output_positions[outputs_[port].symbol];
    if (region && region->kind == Region::Kind::output && port_counts[region] == 1 && positions.size() == 1 &&
        last_calls.contains(region))
      found.push_back({last_calls[region], positions[0], port});
  }
  std::ranges::sort(found, {}, [](const EarlyOutput& each) { return std::pair(each.call, each.output); });
  early_outputs_ = std::move(found);
}

// The plan drops its own reference to the storage, so that the receiver can use the tensor without a copy.
void Plan::hand_over(const EarlyOutput& ready, const Values& slots, const OutputReadyCallback& on_ready) {
  if (!on_ready.is_wanted[ready.output]) return;
  const Value& traced = outputs_[ready.port].value;
  Tensor result = result_of(traced, slots).get<Tensor>();
  std::ranges::find(output_buffers_, region_in(traced), &OutputBuffer::region)->storage.reset();
  on_ready.take(ready.output, std::move(result));
}

std::vector<Write> Plan::bind(const Values& slots, std::byte* arena) {
  std::vector<Write> writes;
  if (arena != bound_arena_) {
    bound_arena_ = arena;
    for (const auto& region : trace_.regions) {
      if (region->kind == Region::Kind::inner) region->data = arena + region->arena_offset;
    }
  }
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Region* region = region_in(inputs_[i].value);
    if (!region) continue;
    const auto& given = slots[inputs_[i].symbol].get<Tensor>();
    region->data = address(given);
    region->read_only = storage_of(given)->read_only;
    if (is_input_written_[i]) writes.emplace_back(given.impl_().storage);
  }
  for (OutputBuffer& buffer : output_buffers_) {
    if (!buffer.is_late) allocate_output(buffer);
  }
  return writes;
}

void Plan::allocate_output(OutputBuffer& buffer) const {
  buffer.storage = std::make_shared<Storage>(buffer.region->size, device_);
  buffer.region->data = buffer.storage->data;
}

void Plan::run_calls(Values& slots, const OutputReadyCallback* on_ready) {
  const Context context;
  std::span<const Turnover> to_drop = early_inputs_;
  std::span<const Turnover> to_allocate = late_outputs_;
  const auto prepare_memory = [&](size_t first_call, size_t end_call) {
    if constexpr (!kHasTraining) return;
    for (; !to_drop.empty() && to_drop[0].call < first_call; to_drop = to_drop.subspan(1))
      slots[inputs_[to_drop[0].position].symbol] = Value();
    for (; !to_allocate.empty() && to_allocate[0].call < end_call; to_allocate = to_allocate.subspan(1))
      allocate_output(output_buffers_[to_allocate[0].position]);
  };
  ProfilerHooks* hooks = profiler_hooks();
  if (!hooks && !on_ready) [[likely]] {
    size_t next = 0;
    const auto run_until = [&](size_t end) {
      for (; next < end; ++next) {
        prepare_memory(next, next + 1);
        read_ahead_.before(next);
        trace_.calls[next].run(context, ignored_);
      }
    };
    for (const BandChain& chain : chains_) {
      if (!chain.suits(context)) continue;
      run_until(chain.first());
      prepare_memory(next, next + chain.size());
      chain.run(context);
      next += chain.size();
    }
    return run_until(trace_.calls.size());
  }
  std::span<const EarlyOutput> waiting;
  if (on_ready && early_outputs_) waiting = *early_outputs_;
  const auto run_call = [&](const Call& call) {
    const auto index = static_cast<size_t>(&call - trace_.calls.data());
    prepare_memory(index, index + 1);
    call.run(context, ignored_);
    while (!waiting.empty() && &trace_.calls[waiting.front().call] == &call) {
      hand_over(waiting.front(), slots, *on_ready);
      waiting = waiting.subspan(1);
    }
  };
  if (hooks)
    hooks->plan(trace_.calls, run_call);
  else
    std::ranges::for_each(trace_.calls, run_call);
}

std::vector<std::byte*> Plan::replay_addresses(std::byte* arena) const {
  std::vector<std::byte*> addresses{arena};
  for (const auto& region : trace_.regions) {
    if (region->device != device_) return {};
    if (region->kind == Region::Kind::input || region->kind == Region::Kind::output)
      addresses.push_back(region->data);
  }
  return addresses;
}

void Plan::run(Values& slots, Buffer& arena, const OutputReadyCallback* on_ready) {
  std::vector<Write> writes;
  std::byte* bound_arena = nullptr;
  const auto bind_to = [&](std::byte* memory) {
    bound_arena = memory;
    writes = bind(slots, memory);
  };
  // Handing outputs over early is work on the host, which a replay would leave out.
  const auto addresses = [&] { return on_ready ? std::vector<std::byte*>() : replay_addresses(bound_arena); };
  const auto calls = [&] { run_calls(slots, on_ready); };
  backend_of(device_).run_plan({device_, arena_bytes_, arena, backend_data_, bind_to, addresses, calls});
  writes.clear();
  for (const Port& output : outputs_) slots[output.symbol] = result_of(output.value, slots);
  for (OutputBuffer& buffer : output_buffers_) buffer.storage.reset();
  for (const Symbol symbol : released_inputs_) slots[symbol] = Value();
}

Value Plan::result_of(const Value& traced, const Values& slots) const {
  if (!traced.is<Tensor>()) return traced;
  const auto& t = traced.get<Tensor>();
  const Region* region = region_of(t);
  Tensor result = make_view(Geometry(t));
  for (const OutputBuffer& buffer : output_buffers_) {
    if (buffer.region == region) result.impl_().storage = buffer.storage;
  }
  if (!region || region->kind != Region::Kind::input) return result;
  // The result is an input or a view of one, so it must share the caller's storage.
  const Port& input =
      *std::ranges::find(inputs_, region, [](const Port& port) { return region_in(port.value); });
  const auto& given = slots[input.symbol].get<Tensor>();
  if (is_same(t, input.value.get<Tensor>())) return given;
  result.impl_().storage = given.impl_().storage;
  result.impl_().offset += given.storage_offset() * itemsize(given.dtype()) / itemsize(t.dtype());
  return result;
}

}  // namespace taper::detail
