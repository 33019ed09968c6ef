// The product moves down to the formula's place. Of a gated layer's two products the later one takes the
// formula, and reads the other's result as an operand.
#include "backends/cpu/kernels/pointwise/fused_program.h"
#include "compiler/passes/packed_matmuls.h"
#include "compiler/passes/passes.h"

namespace taper::detail {
namespace {

// An epilogue reads a 16-bit product before that is rounded. Activations and factors barely tell. A sum is
// taken once and only of tensors, as a second sum or a constant shift could be there to round.
bool may_skip_rounding(const Node& product, const cpu::Code& code) {
  constexpr std::array kGentle{PointwiseOp::identity,  PointwiseOp::constant,    PointwiseOp::neg,
                               PointwiseOp::abs,       PointwiseOp::mul,         PointwiseOp::tanh,
                               PointwiseOp::sigmoid,   PointwiseOp::silu,        PointwiseOp::gelu,
                               PointwiseOp::gelu_tanh, PointwiseOp::hardsigmoid, PointwiseOp::hardswish,
                               PointwiseOp::clamp,     PointwiseOp::leaky_relu,  PointwiseOp::square};
  bool may_add = !has_epilogue(product);
  for (int64_t i = 0; i < cpu::length_of(code); ++i) {
    const PointwiseOp step = cpu::instruction_at(code, i).step;
    if (std::ranges::count(kGentle, step) == 0 && !(step == PointwiseOp::add && may_add)) return false;
    may_add = false;
  }
  return true;
}

// Appends the formula of `fused`, whose input `which` is the product's result.
bool absorb(Node& product, const Node& fused, size_t which) {
  const auto& inputs = fused.input("inputs").get<TensorList>();
  const auto& code = fused.input("code").get<Floats>();
  if (is_half(product.result().dtype()) && !may_skip_rounding(product, code)) return false;
  auto& operands = product.input("operands").get<TensorList>();
  const Floats before = product.input("code").get<Floats>();
  const auto old_inputs = std::ssize(operands) + 1;
  const auto added = std::ssize(inputs) - 1;
  if (old_inputs + added > cpu::FusedProgram::kMaxInputs ||
      cpu::length_of(before) + cpu::length_of(code) > cpu::FusedProgram::kMaxInstructions)
    return false;
  const int64_t first = old_inputs + added + cpu::length_of(before);
  std::vector<int64_t> renamed;
  for (size_t i = 0; i < inputs.size(); ++i) {
    renamed.push_back(i != which ? std::ssize(operands) + 1 : before.empty() ? 0 : first - 1);
    if (i == which) continue;
    const Tensor& t = inputs[i];
    const bool is_whole = t.shape() == product.result().shape();
    if ((!is_whole && !is_per_channel(t, product)) ||
        (t.dtype() != DType::float32 && t.dtype() != product.result().dtype()))
      return false;
    operands.push_back(t);
  }
  cpu::Code joined;
  const auto append = [&](const cpu::Code& part, auto rename) {
    for (int64_t i = 0; i < cpu::length_of(part); ++i) {
      cpu::Instruction instruction = cpu::instruction_at(part, i);
      if (is_reduction(instruction.step)) return false;
      for (int16_t& value : instruction.operands)
        value = static_cast<int16_t>(value < 0 ? value : rename(value));
      cpu::append(joined, instruction);
    }
    return true;
  };
  const auto count = std::ssize(inputs);
  if (!append(before, [&](int64_t value) { return value < old_inputs ? value : value + added; }) ||
      !append(code, [&](int64_t value) { return value < count ? renamed[value] : first + value - count; }))
    return false;
  product.input("code") = joined;
  product.outputs = fused.outputs;
  return true;
}

}  // namespace

void fuse_epilogues(Graph& graph) {
  Rewriter r(graph);
  r.run([&](Node& node) {
    if (node.op != &op_fused::op) return false;
    const auto& inputs = node.input("inputs").get<TensorList>();
    const Node* latest = nullptr;
    size_t which = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Node* product = r.sole_producer(inputs[i]);
      if (is_packed_product(product) && (!latest || product > latest) &&
          inputs[i].dtype() == node.result().dtype() && r.sizes().spans(inputs[i], node.result())) {
        latest = product;
        which = i;
      }
    }
    if (!latest) return false;
    Node moved = *latest;
    if (!absorb(moved, node, which)) return false;
    r.add(std::move(moved));
    return true;
  });
}

}  // namespace taper::detail
