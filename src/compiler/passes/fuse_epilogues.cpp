// Moves a fused program into the matmul whose result it reads, so that it runs while that result is in cache.
//
// The matmul moves down to the program's position, where the program's other inputs exist. If the program
// reads two matmuls, as in a gated MLP, the later one takes it and reads the other's result as an operand.
#include <numeric>

#include "compiler/passes/fused_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

using ValueIds = std::vector<FusedProgram::ValueId>;

// An epilogue reads a 16-bit matmul's result before it is rounded. That barely changes what activations and
// factors give. A sum is allowed only as the very first instruction, where it adds two tensors: a model may
// add a constant, or add twice, precisely in order to round.
bool may_skip_rounding(const FusedProgram& epilogue, const FusedProgram& appended) {
  using enum PointwiseOp;
  constexpr std::array kInsensitive{identity,    constant,  neg,   abs,        mul,
                                    tanh,        sigmoid,   silu,  gelu,       gelu_tanh,
                                    hardsigmoid, hardswish, clamp, leaky_relu, square};
  bool is_first = epilogue.empty();
  for (const FusedProgram::Instruction& instruction : appended.instructions()) {
    const bool is_allowed =
        std::ranges::count(kInsensitive, instruction.op) > 0 || (instruction.op == add && is_first);
    if (!is_allowed) return false;
    is_first = false;
  }
  return true;
}

// Appends the instructions of `part` to `program`, and returns their result. `values` says which values of
// `program` are the inputs of `part`.
FusedProgram::ValueId inline_program(FusedProgram& program, const FusedProgram& part, ValueIds values) {
  for (FusedProgram::Instruction instruction : part.instructions()) {
    for (FusedProgram::ValueId& operand : std::span(instruction.operands).first(arity(instruction.op)))
      operand = values[operand];
    values.push_back(program.append(instruction));
  }
  return values[part.result()];
}

bool can_be_epilogue_operand(const Tensor& t, const Node& matmul) {
  const Tensor& result = matmul.result();
  return (t.shape() == result.shape() || is_per_channel(t, matmul)) &&
         (t.dtype() == DType::float32 || t.dtype() == result.dtype());
}

// Returns the arguments of `node` with the program of `fused` appended to its epilogue, if an epilogue can do
// that work. The program's input number `position` is the node's result.
std::optional<FusedMatmul> with_program_appended(const Node& node, const nodes::fused& fused,
                                                 size_t position) {
  std::optional<FusedMatmul> matmul = match_fused_matmul(&node);
  if (!matmul || fused.program.has_reduction()) return std::nullopt;
  const FusedProgram& epilogue = matmul->epilogue;
  if (is_half(node.result().dtype()) && !may_skip_rounding(epilogue, fused.program)) return std::nullopt;
  const int64_t input_count = epilogue.input_count() + fused.program.input_count() - 1;
  if (input_count > FusedProgram::kMaxInputs ||
      epilogue.size() + fused.program.size() > FusedProgram::kMaxInstructions)
    return std::nullopt;

  FusedProgram combined(input_count);
  ValueIds epilogue_inputs(epilogue.input_count());
  std::iota(epilogue_inputs.begin(), epilogue_inputs.end(), 0);
  const FusedProgram::ValueId epilogue_result = inline_program(combined, epilogue, epilogue_inputs);
  ValueIds program_inputs;
  for (size_t i = 0; i < fused.inputs.size(); ++i) {
    if (i == position) {
      program_inputs.push_back(epilogue_result);
      continue;
    }
    if (!can_be_epilogue_operand(fused.inputs[i], node)) return std::nullopt;
    matmul->operands.push_back(fused.inputs[i]);
    program_inputs.push_back(static_cast<FusedProgram::ValueId>(matmul->operands.size()));
  }
  inline_program(combined, fused.program, program_inputs);
  matmul->epilogue = std::move(combined);
  return matmul;
}

bool fuse_into_matmul(Rewriter& rewriter, const Node& node, const nodes::fused& fused) {
  const Node* latest = nullptr;
  size_t position = 0;
  for (size_t i = 0; i < fused.inputs.size(); ++i) {
    const Tensor& input = fused.inputs[i];
    const Node* producer = rewriter.sole_producer(input);
    if (!is_fused_matmul(producer) || (latest && producer <= latest)) continue;
    if (input.dtype() != node.result().dtype() || !rewriter.sizes().spans(input, node.result())) continue;
    latest = producer;
    position = i;
  }
  if (!latest) return false;
  const std::optional<FusedMatmul> matmul = with_program_appended(*latest, fused, position);
  if (!matmul) return false;
  Node moved = *latest;
  set_fused_matmul(moved, *matmul);
  moved.outputs = node.outputs;
  rewriter.add(std::move(moved));
  return true;
}

}  // namespace

void fuse_epilogues(Graph& graph) {
  Rewriter rewriter(graph);
  rewriter.run([&](Node& node) {
    const auto fused = match<nodes::fused>(node);
    return fused && fuse_into_matmul(rewriter, node, *fused);
  });
}

}  // namespace taper::detail
