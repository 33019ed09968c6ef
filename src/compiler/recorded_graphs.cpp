#include "compiler/recorded_graphs.h"

#include <taper/ops.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "graph/key.h"

namespace taper::detail {
namespace {

constexpr int64_t kMaxCachedGraphs = 64;
// Once the cache could have been filled, each further compilation must be earned by this many calls.
constexpr int64_t kCallsPerCompilation = 64;
constexpr int64_t kMaxCredit = kMaxCachedGraphs * kCallsPerCompilation;

// The key leaves out the values of the inputs that are numbers.
std::string key_of(const RecordedGraph& recorded) {
  Key key;
  key.bytes = to_string(recorded.device) + (recorded.device.is_fake() ? " fake" : "");
  for (const Value& input : recorded.graph.inputs) {
    const auto& t = input.get<Tensor>();
    key.add(Values{t, t.shape(), t.strides(), t.dtype()});
  }
  for (const size_t position : recorded.numbers) key.bytes += std::to_string(position) + ',';
  for (const Node& node : recorded.graph.nodes) key.add(node);
  key.add(recorded.graph.outputs);
  return std::move(key.bytes);
}

// Drops the items at the positions of the numbers that do not vary.
void drop_constant_numbers(Values& inputs, const std::vector<size_t>& positions,
                           const std::vector<bool>& is_varying) {
  for (size_t i = 0; i < positions.size(); ++i) {
    if (!is_varying[i]) inputs[positions[i]] = Value();
  }
  std::erase_if(inputs, [](const Value& input) { return input.is_none(); });
}

// Takes the graph, and makes constants of the numbers that do not vary.
Graph with_constant_numbers(RecordedGraph& recorded, const std::vector<bool>& is_varying) {
  Graph graph = std::move(recorded.graph);
  std::unordered_map<Symbol, Tensor> constants;
  for (size_t i = 0; i < recorded.numbers.size(); ++i) {
    const size_t position = recorded.numbers[i];
    if (!is_varying[i])
      constants[symbol_of(graph.inputs[position])] = recorded.inputs[position].get<Tensor>();
  }
  for (Node& node : graph.nodes) {
    for (Value& input : node.inputs) {
      for_tensors(input, [&](Tensor& t) {
        if (const auto found = constants.find(symbol_of(t)); found != constants.end()) t = found->second;
      });
    }
  }
  drop_constant_numbers(graph.inputs, recorded.numbers, is_varying);
  return graph;
}

}  // namespace

RecordedGraphs::RecordedGraphs(bool compiles_all) : compiles_all_(compiles_all), credit_(kMaxCredit) {}

Values RecordedGraphs::run(RecordedGraph recorded) {
  std::vector<DType> dtypes;
  for (const size_t position : recorded.numbers)
    dtypes.push_back(recorded.graph.inputs[position].get<Tensor>().dtype());
  const std::shared_ptr<const Version> version = find(recorded);
  for (size_t i = 0; i < recorded.numbers.size(); ++i) {
    if (!version->is_varying[i]) continue;
    Value& number = recorded.inputs[recorded.numbers[i]];
    number = full({}, number.get<Tensor>().item(), dtypes[i], std::nullopt, recorded.device);
  }
  drop_constant_numbers(recorded.inputs, recorded.numbers, version->is_varying);
  return version->compiled->run(recorded.inputs);
}

std::shared_ptr<const RecordedGraphs::Version> RecordedGraphs::find(RecordedGraph& recorded) {
  std::string key = key_of(recorded);
  Version wanted{{}, std::vector<bool>(recorded.numbers.size()), nullptr};
  for (const size_t position : recorded.numbers)
    wanted.numbers.push_back(recorded.inputs[position].get<Tensor>().item<double>());

  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
    const Version& cached = *found->version;
    if (cached.compiled->has_higher_derivatives()) has_higher_derivatives_ = true;
    for (size_t i = 0; i < wanted.numbers.size(); ++i) {
      // Bits are compared, so that 0.0 differs from -0.0, and a NaN equals itself.
      const bool has_changed =
          std::bit_cast<uint64_t>(wanted.numbers[i]) != std::bit_cast<uint64_t>(cached.numbers[i]);
      wanted.is_varying[i] = cached.is_varying[i] || has_changed;
    }
    if (wanted.is_varying == cached.is_varying) {
      credit_ = std::min(credit_ + 1, kMaxCredit);
      return found->version;
    }
  }
  const bool compiles = compiles_all_ || credit_ >= kCallsPerCompilation;
  wanted.compiled = std::make_shared<Compiled>(with_constant_numbers(recorded, wanted.is_varying), compiles,
                                               recorded.device);
  auto version = std::make_shared<const Version>(std::move(wanted));
  if (!compiles) {
    ++credit_;  // So that a graph which starts to repeat is compiled in the end.
    return version;
  }
  entries_.push_front(Entry{std::move(key), version});
  if (found != entries_.end()) entries_.erase(found);
  if (std::ssize(entries_) > kMaxCachedGraphs) entries_.pop_back();
  credit_ -= compiles_all_ ? 0 : kCallsPerCompilation;
  ++compilations_;
  return version;
}

}  // namespace taper::detail
