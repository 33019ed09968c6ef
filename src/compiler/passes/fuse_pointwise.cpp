// Replaces each run of pointwise operators and row reductions with one `fused` node, so that the values
// between them never reach memory.
//
// The nodes are visited last to first. Each one that is not yet fused starts a region, which grows backwards
// over the nodes that nothing outside the region reads.
#include <map>
#include <set>

#include "compiler/node_kinds.h"
#include "compiler/passes/passes.h"
#include "compiler/rewriter.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// A node that a fused program can hold, with the dtype in which it computes.
struct Fusable {
  PointwiseCall call;
  DType compute;
};

std::optional<Fusable> match_fusable(const Node& node) {
  if (!node.op) return std::nullopt;
  for (const DType compute : {DType::float32, DType::float64}) {
    if (const std::optional<PointwiseCall> call = match_pointwise(node, compute))
      return Fusable{*call, compute};
    const std::optional<DimReduction> reduction = match_dim_reduction(node, compute);
    if (reduction && reduction->keepdim && reduction->dim == reduction->input.dim() - 1)
      return Fusable{PointwiseCall{.op = reduction->op, .operands = {reduction->input}}, compute};
  }
  return std::nullopt;
}

// A constant number becomes an instruction, and so does not use up one of the program's inputs.
std::optional<double> as_immediate(const Tensor& t) { return t.dim() == 0 ? as_number(t) : std::nullopt; }

// Whether a value may join a region that loops over `shape`. A smaller value would be computed many times
// over, unless it has one element for each row. If the region so far has only such values, this widens
// `shape`.
bool fits_loop(const Tensor& t, Shape& shape) {
  if (t.shape() == shape) return true;
  const int64_t last = shape.size() - 1;
  if (t.dim() != shape.size() || t.shape().slice(0, last) != shape.slice(0, last)) return false;
  if (shape[last] == 1) shape[last] = t.shape()[last];
  return t.shape()[last] == shape[last] || t.shape()[last] == 1;
}

class PointwiseFuser {
 public:
  explicit PointwiseFuser(Graph& graph) : graph_(graph), values_(graph.symbol_count()) {
    mark_as_data(graph.inputs);
    int64_t last_write = -1;
    for (int64_t index = 0; index < std::ssize(graph.nodes); ++index) {
      const Node& node = graph.nodes[index];
      bool reads_data = !node.op || node.op->has(Tag::random);
      for_symbols(node.inputs, [&](Symbol symbol) {
        ++values_[symbol].readers;
        reads_data = reads_data || values_[symbol].depends_on_data;
      });
      if (reads_data) mark_as_data(node.outputs);
      for_symbols(node.outputs, [&](Symbol symbol) { values_[symbol].producer = index; });
      nodes_.push_back({.fusable = match_fusable(node), .last_write = last_write});
      if (writes(node)) last_write = index;
    }
    for_symbols(graph.outputs, [&](Symbol symbol) { ++values_[symbol].readers; });
  }

  void run() {
    std::vector<Node> kept;
    for (auto index = std::ssize(graph_.nodes) - 1; index >= 0; --index) {
      if (nodes_[index].is_fused) continue;
      if (can_end_region(index)) fuse(index, grow_region(index));
      kept.push_back(std::move(graph_.nodes[index]));
    }
    std::ranges::reverse(kept);
    graph_.nodes = std::move(kept);
  }

 private:
  struct ValueInfo {
    int64_t producer = -1;
    int64_t readers = 0;
    bool depends_on_data = false;  // Otherwise it depends only on constants and on the inputs' shapes.
  };
  struct NodeInfo {
    std::optional<Fusable> fusable;
    int64_t last_write;  // The latest earlier node that writes a tensor, or -1.
    bool is_fused = false;
  };
  using Region = std::set<int64_t>;  // The indices of its nodes.

  void mark_as_data(const Values& values) {
    for (const Value& value : values)
      for_tensors(value, [&](const Tensor& t) { values_[symbol_of(t)].depends_on_data = true; });
  }

  const Tensor& result_of(int64_t node) const { return graph_.nodes[node].result(); }
  const ValueInfo& result_info(int64_t node) const { return values_[symbol_of(result_of(node))]; }
  // Call this only for a node that is known to be fusable.
  const Fusable& fusable(int64_t node) const {
    return *nodes_[node].fusable;  // NOLINT(bugprone-unchecked-optional-access)
  }
  int64_t producer_of(const Tensor& t) const {
    return symbol_of(t) == kNoSymbol ? -1 : values_[symbol_of(t)].producer;
  }

  // A `fused` node computes in float64 exactly if its result has that dtype.
  bool can_end_region(int64_t node) const {
    if (!nodes_[node].fusable) return false;
    return (fusable(node).compute == DType::float64) == (result_of(node).dtype() == DType::float64);
  }

  // Whether `node`, which the region reads `reads` times, may be computed at the position of `root` instead.
  bool can_join(int64_t node, int64_t reads, int64_t root) const {
    if (node <= nodes_[root].last_write || !nodes_[node].fusable || reads != result_info(node).readers)
      return false;
    // A fused program would not round an intermediate value to 16 bits.
    if (is_half(result_of(node).dtype()) || fusable(node).compute != fusable(root).compute) return false;
    // A plan computes only once what depends on shapes alone, so that must not be fused with what does not.
    return result_info(node).depends_on_data == result_info(root).depends_on_data;
  }

  Region grow_region(int64_t root) const {
    Region region{root};
    Shape loop_shape = result_of(root).shape();
    // The producers of the region's operands, latest first, with how often the region reads each.
    std::map<int64_t, int64_t, std::greater<>> candidates;
    const auto add_candidates = [&](int64_t node) {
      for (const Tensor& t : fusable(node).call.operands) ++candidates[producer_of(t)];
    };
    add_candidates(root);
    while (!candidates.empty()) {
      const auto [node, reads] = *candidates.begin();
      candidates.erase(candidates.begin());
      if (!can_join(node, reads, root)) continue;
      const PointwiseCall& call = fusable(node).call;
      Shape widened = loop_shape;
      if (!fits_loop(result_of(node), widened)) continue;
      if (is_reduction(call.op) && !fits_loop(call.operands[0], widened)) continue;
      region.insert(node);
      if (!inputs_of(region)) {
        region.erase(node);
        continue;
      }
      loop_shape = widened;
      add_candidates(node);
    }
    return region;
  }

  static int64_t index_in(const TensorList& inputs, const Tensor& t) {
    const auto is_t = [&](const Tensor& input) { return is_same(input, t) || is_same_value(input, t); };
    return std::ranges::find_if(inputs, is_t) - inputs.begin();
  }

  // Returns the tensors that the region reads from outside, or nothing if no program can hold the region.
  std::optional<TensorList> inputs_of(const Region& region) const {
    TensorList inputs;
    auto instruction_count = std::ssize(region);
    for (const int64_t node : region) {
      for (const Tensor& t : fusable(node).call.operands) {
        if (region.contains(producer_of(t))) continue;
        if (as_immediate(t))
          ++instruction_count;
        else if (index_in(inputs, t) == std::ssize(inputs))
          inputs.push_back(t);
      }
    }
    if (inputs.empty() || inputs.size() > FusedProgram::kMaxInputs ||
        instruction_count > FusedProgram::kMaxInstructions)
      return std::nullopt;
    return inputs;
  }

  FusedProgram program_of(const Region& region, const TensorList& inputs) const {
    FusedProgram program(std::ssize(inputs));
    std::map<int64_t, FusedProgram::ValueId> results;  // By node.
    const auto value_id = [&](const Tensor& t) {
      if (const std::optional<double> number = as_immediate(t))
        return program.append(PointwiseOp::constant, {}, *number);
      if (region.contains(producer_of(t))) return results.at(producer_of(t));
      return static_cast<FusedProgram::ValueId>(index_in(inputs, t));
    };
    for (const int64_t node : region) {
      const PointwiseCall& call = fusable(node).call;
      FusedProgram::Instruction instruction{.op = call.op, .p = call.p, .q = call.q};
      for (size_t i = 0; i < call.operands.size(); ++i) instruction.operands[i] = value_id(call.operands[i]);
      results[node] = program.append(instruction);
    }
    return program;
  }

  // Turns the region's last node, `root`, into the `fused` node that does the work of them all.
  void fuse(int64_t root, const Region& region) {
    const std::optional<TensorList> inputs = inputs_of(region);
    // A reduction alone is left to its own kernel.
    if (!inputs || (region.size() == 1 && is_reduction(fusable(root).call.op))) return;
    SourceInfos sources;
    for (const int64_t member : region) {
      nodes_[member].is_fused = true;
      sources = merge_sources(sources, graph_.nodes[member].sources);
    }
    Node& node = graph_.nodes[root];
    node.sources = sources;
    remember_origin(node);
    set_call(node,
             nodes::fused{
               .inputs = *inputs, .program = program_of(region, *inputs), .dtype = node.result().dtype()});
  }

  Graph& graph_;
  std::vector<ValueInfo> values_;  // By symbol.
  std::vector<NodeInfo> nodes_;
};

}  // namespace

void fuse_pointwise(Graph& graph) { PointwiseFuser(graph).run(); }

}  // namespace taper::detail
