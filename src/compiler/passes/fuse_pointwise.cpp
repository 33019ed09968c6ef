// A region grows backwards from its last node, over the nodes that nothing outside it reads.
#include <map>
#include <set>

#include "backends/cpu/kernels/pointwise/fused_program.h"
#include "compiler/passes/passes.h"
#include "compiler/passes/pointwise.h"
#include "compiler/rewriter.h"
#include "op_args.h"

namespace taper::detail {
namespace {

struct Fusable {
  Pointwise pointwise;
  DType compute;
};

std::optional<Fusable> as_fusable(const Node& node) {
  if (!node.op) return std::nullopt;
  for (const DType compute : {DType::float32, DType::float64}) {
    if (const std::optional<Pointwise> step = as_pointwise(node, compute)) return Fusable{*step, compute};
    const std::optional<Reduction> reduction = as_reduction(node, compute);
    if (reduction && reduction->keepdim && reduction->dim == reduction->input.dim() - 1)
      return Fusable{Pointwise{reduction->step, {reduction->input}}, compute};
  }
  return std::nullopt;
}

// Numbers become instructions, and so take up no input.
std::optional<double> immediate(const Tensor& t) { return t.dim() == 0 ? as_number(t) : std::nullopt; }

class Fuser {
 public:
  explicit Fuser(Graph& graph)
      : graph_(graph),
        producers_(graph.symbol_count(), -1),
        readers_(graph.symbol_count()),
        from_data_(graph.symbol_count()),
        taken_(graph.nodes.size()) {
    const auto count = [&](Symbol symbol) { ++readers_[symbol]; };
    int64_t last_write = -1;
    const auto mark = [&](const Values& values) {
      for (const Value& value : values)
        for_tensors(value, [&](const Tensor& t) { from_data_[symbol_of(t)] = true; });
    };
    mark(graph.inputs);
    for (int64_t i = 0; const Node& node : graph.nodes) {
      bool reads_data = !node.op || node.op->has(Tag::random);
      for_symbols(node.inputs, [&](Symbol symbol) {
        count(symbol);
        reads_data = reads_data || from_data_[symbol];
      });
      if (reads_data) mark(node.outputs);
      for_symbols(node.outputs, [&](Symbol symbol) { producers_[symbol] = i; });
      const std::optional<Fusable> fusable = as_fusable(node);
      steps_.push_back(fusable ? std::optional(fusable->pointwise) : std::nullopt);
      in_float64_.push_back(fusable && fusable->compute == DType::float64);
      last_write_.push_back(last_write);
      if (writes(node)) last_write = i;
      ++i;
    }
    for_symbols(graph.outputs, count);
  }

  void run() {
    std::vector<Node> kept;
    for (auto i = std::ssize(graph_.nodes) - 1; i >= 0; --i) {
      if (taken_[i]) continue;
      // A formula's result tells which type it computes in.
      const bool may_end = steps_[i] && in_float64_[i] == (result(i).dtype() == DType::float64);
      kept.push_back(may_end ? fuse(i) : std::move(graph_.nodes[i]));
    }
    std::ranges::reverse(kept);
    graph_.nodes = std::move(kept);
  }

 private:
  using Region = std::set<int64_t>;  // Of nodes, in their order.

  const Tensor& result(int64_t node) const { return graph_.nodes[node].result(); }
  int64_t producer(const Tensor& t) const {
    return symbol_of(t) == kNoSymbol ? -1 : producers_[symbol_of(t)];
  }

  // Nothing if a formula cannot hold the region.
  std::optional<std::pair<TensorList, cpu::Code>> encode(const Region& region) const {
    TensorList inputs;
    const auto input_of = [&](const Tensor& t) {
      return std::ranges::find_if(inputs,
                                  [&](const Tensor& in) { return is_same(in, t) || is_same_value(in, t); });
    };
    for (const int64_t node : region) {
      for (const Tensor& t : steps_[node]->operands) {
        if (!region.contains(producer(t)) && !immediate(t) && input_of(t) == inputs.end())
          inputs.push_back(t);
      }
    }
    cpu::Code code;
    std::map<int64_t, int64_t> values;
    const auto append = [&](const cpu::Instruction& instruction) {
      cpu::append(code, instruction);
      return std::ssize(inputs) + cpu::length_of(code) - 1;
    };
    for (const int64_t node : region) {
      const auto& [step, operands, p, q] = *steps_[node];
      cpu::Instruction instruction{step, {-1, -1, -1}, {{p, q}}};
      for (size_t i = 0; i < operands.size(); ++i) {
        const std::optional<double> number = immediate(operands[i]);
        instruction.operands[i] = static_cast<int16_t>(
            number ? append({PointwiseOp::constant, {-1, -1, -1}, {{*number}}})
            : region.contains(producer(operands[i])) ? values[producer(operands[i])]
                                                     : input_of(operands[i]) - inputs.begin());
      }
      values[node] = append(instruction);
    }
    if (inputs.empty() || inputs.size() > cpu::FusedProgram::kMaxInputs ||
        cpu::length_of(code) > cpu::FusedProgram::kMaxInstructions)
      return std::nullopt;
    return std::pair(inputs, code);
  }

  // A node with fewer elements than the region would be computed many times over, unless it has one for each
  // row.
  static bool fits(const Tensor& t, Shape& whole) {
    if (t.shape() == whole) return true;
    const int64_t last = whole.size() - 1;
    if (t.dim() != whole.size() || t.shape().slice(0, last) != whole.slice(0, last)) return false;
    if (whole[last] == 1) whole[last] = t.shape()[last];
    return t.shape()[last] == whole[last] || t.shape()[last] == 1;
  }

  Node fuse(int64_t root) {
    Region region{root};
    Shape whole = result(root).shape();
    std::map<int64_t, int64_t, std::greater<>> candidates;  // With how often the region reads each.
    const auto note_operands = [&](int64_t node) {
      for (const Tensor& t : steps_[node]->operands) ++candidates[producer(t)];
    };
    note_operands(root);
    while (!candidates.empty()) {
      const auto [node, reads] = *candidates.begin();
      candidates.erase(candidates.begin());
      if (node <= last_write_[root] || !steps_[node] || reads != readers_[symbol_of(result(node))]) continue;
      // A formula would not round a 16-bit result, and a plan computes once what depends on shapes alone.
      if (is_half(result(node).dtype()) || in_float64_[node] != in_float64_[root] ||
          from_data_[symbol_of(result(node))] != from_data_[symbol_of(result(root))])
        continue;
      Shape grown = whole;
      const bool suits = fits(result(node), grown) &&
                         (!is_reduction(steps_[node]->step) || fits(steps_[node]->operands[0], grown));
      region.insert(node);
      if (!suits || !encode(region)) {
        region.erase(node);
        continue;
      }
      whole = grown;
      note_operands(node);
    }
    Node node = std::move(graph_.nodes[root]);
    graph_.nodes[root].outputs = node.outputs;
    const auto formula = encode(region);
    if (!formula || (region.size() == 1 && is_reduction(steps_[root]->step))) return node;
    SourceInfos places;
    for (const int64_t member : region) {
      taken_[member] = true;
      places = joined(places, member == root ? node.places : graph_.nodes[member].places);
    }
    node.places = places;
    node.origin = node.origin ? node.origin : node.op;
    node.op = &op_fused::op;
    node.inputs = {formula->first, formula->second, node.result().dtype()};
    return node;
  }

  Graph& graph_;
  std::vector<int64_t> producers_, readers_;  // By symbol.
  std::vector<std::optional<Pointwise>> steps_;
  std::vector<int64_t> last_write_;
  std::vector<bool> from_data_;           // By symbol.
  std::vector<bool> taken_, in_float64_;  // By node.
};

}  // namespace

void fuse_pointwise(Graph& graph) { Fuser(graph).run(); }

}  // namespace taper::detail
