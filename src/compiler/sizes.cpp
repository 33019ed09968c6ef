// The rules cover the operators that patterns look through. Any other result has unknown sizes of its own.
//
// Where an operand's example size is not 1, the export's conditions keep it equal to the size that it is
// broadcast to. Where it is 1 and varies, they promise nothing.
#include "compiler/sizes.h"

#include "backends/cpu/kernels/pointwise/fused_program.h"
#include "core/size.h"
#include "op_args.h"

namespace taper::detail {
namespace {

// No real size is a product of more. The limit stops a file's repeated squaring.
constexpr int64_t kMostUnknowns = 16;

bool is_one_of(const Node& node, std::initializer_list<const Op*> ops) {
  return std::ranges::find(ops, node.op) != ops.end();
}

bool may_vary(const Tensor& t, int64_t dim) { return (t.impl_().dynamic_dims >> dim & 1) != 0; }

bool is_pointwise(const Node& node) {
  if (node.op != &op_fused::op) return node.op->rules->map != nullptr;
  const auto& code = node.input("code").get<Floats>();
  for (int64_t i = 0; i < cpu::length_of(code); ++i) {
    if (is_reduction(cpu::instruction_at(code, i).step)) return false;
  }
  return true;
}

}  // namespace

Sizes::Monomial Sizes::unknown(Symbol symbol, int64_t dim) { return {1, Shape{int64_t{symbol} * 64 + dim}}; }

Sizes::Monomial Sizes::multiply(const Monomial& a, const Monomial& b) {
  Monomial result{checked_mul(a.factor, b.factor), a.unknowns + b.unknowns};
  if (result.unknowns.size() > kMostUnknowns) throw_undecided();
  std::ranges::sort(result.unknowns);
  return result;
}

std::optional<Sizes::Monomial> Sizes::divide(Monomial a, const Monomial& b) {
  if (b.factor <= 0 || a.factor % b.factor != 0) return std::nullopt;
  a.factor /= b.factor;
  for (const int64_t divisor : b.unknowns) {
    const int64_t* found = std::ranges::find(a.unknowns, divisor);
    if (found == a.unknowns.end()) return std::nullopt;
    a.unknowns.erase(found - a.unknowns.begin());
  }
  return a;
}

Sizes::Monomial Sizes::value_of(Size size) const {
  if (size.id_() == kNoSymbol) return {size.value()};
  const auto found = known_.find(size.id_());
  return found == known_.end() ? unknown(size.id_()) : found->second[0];
}

Sizes::Monomial Sizes::size_of(const Tensor& t, int64_t dim) const {
  const int64_t example = t.size(dim);
  dim = wrap_dim(dim, t.dim());
  if (!may_vary(t, dim)) return {example};
  const auto found = known_.find(symbol_of(t));
  return found == known_.end() ? unknown(symbol_of(t), dim) : found->second[dim];
}

Sizes::Dims Sizes::sizes_of(const Tensor& t) const {
  Dims sizes;
  for (int64_t d = 0; d < t.dim(); ++d) sizes.push_back(size_of(t, d));
  return sizes;
}

std::optional<Sizes::Monomial> Sizes::infer_number(const Node& node) const {
  if (node.op == &op_sym_size_int::op)
    return size_of(node.inputs[0].get<Tensor>(), node.inputs[1].as<int64_t>());
  if (node.op != &op_arithmetic::op) return std::nullopt;
  const auto& a = node.input("a").get<Scalar>();
  const auto& b = node.input("b").get<Scalar>();
  if (!a.is_integer() || !b.is_integer()) return std::nullopt;
  const auto is = [&](Arithmetic function) {
    return node.input("function").as<int64_t>() == static_cast<int64_t>(function);
  };
  if (is(Arithmetic::mul)) return multiply(value_of(as_size(a)), value_of(as_size(b)));
  return is(Arithmetic::floordiv) ? divide(value_of(as_size(a)), value_of(as_size(b))) : std::nullopt;
}

// The last `ignored` sizes stay unknown.
Sizes::Dims Sizes::infer_broadcast(const Node& node, int64_t ignored) const {
  TensorList operands;
  for (const Value& input : node.inputs) for_tensors(input, [&](const Tensor& t) { operands.push_back(t); });
  Dims sizes = sizes_of(node.result());
  const int64_t rank = node.result().dim();
  for (int64_t dim = -rank; dim < -ignored; ++dim) {
    Dims candidates;
    for (const Tensor& operand : operands) {
      if (operand.dim() < -dim) continue;
      const Monomial size = size_of(operand, dim);
      if (operand.size(dim) != 1) {
        candidates = {size};
        break;
      }
      if (size != Monomial{} && std::ranges::count(candidates, size) == 0) candidates.push_back(size);
    }
    if (candidates.size() <= 1) sizes[rank + dim] = candidates.empty() ? Monomial{} : candidates[0];
  }
  return sizes;
}

// The number of elements gives the size that is written as -1, or else the only one that varies.
Sizes::Dims Sizes::infer_reshape(const Node& node) const {
  Dims sizes;
  for (const Size size : node.inputs[1].get<SizeList>()) sizes.push_back(value_of(size));
  const auto is_varying = [](const Monomial& size) { return !size.unknowns.empty(); };
  auto open = std::ranges::find(sizes, Monomial{-1});
  if (open != sizes.end())
    *open = unknown(symbol_of(node.result()), open - sizes.begin());
  else if (std::ranges::count_if(sizes, is_varying) == 1)
    open = std::ranges::find_if(sizes, is_varying);
  else
    return sizes;
  Monomial elements;
  Monomial others;
  for (const Monomial& size : sizes_of(node.inputs[0].get<Tensor>())) elements = multiply(elements, size);
  for (const Monomial& size : sizes) {
    if (&size != &*open) others = multiply(others, size);
  }
  *open = divide(elements, others).value_or(*open);
  return sizes;
}

// Empty where there is no rule.
Sizes::Dims Sizes::infer_sizes(const Node& node) const {
  const Tensor& result = node.result();
  if (is_pointwise(node)) return infer_broadcast(node, 0);
  if (node.op == &op_cat::op) {
    const auto& pieces = node.inputs[0].get<TensorList>();
    const int64_t dim = wrap_dim(node.input("dim").as<int64_t>(), result.dim());
    if (pieces.empty() || result.dim() == 0 || pieces[0].dim() != result.dim()) return {};
    Dims sizes = sizes_of(pieces[0]);
    sizes[dim] = unknown(symbol_of(result), dim);
    return sizes;
  }
  if (node.inputs.empty() || !node.inputs[0].is<Tensor>()) return {};
  if (is_one_of(node, {&op_view::op, &op_reshape::op})) return infer_reshape(node);

  const auto& input = node.inputs[0].get<Tensor>();
  const int64_t rank = input.dim();
  if (rank == 0) return {};
  Dims sizes = sizes_of(input);
  const auto dim_at = [&](int argument) { return wrap_dim(node.inputs[argument].as<int64_t>(), rank); };
  if (is_one_of(node, {&op_linear::op, &op_packed_linear::op, &op_attention::op})) {
    sizes.back() = unknown(symbol_of(result), rank - 1);
  } else if (node.op == &op_batched_matmul::op && result.dim() >= 2) {
    sizes = infer_broadcast(node, 2);
    sizes[result.dim() - 2] = size_of(input, -2);
    sizes.back() = size_of(node.inputs[1].get<Tensor>(), -1);
  } else if (node.op == &op_expand::op) {
    sizes.clear();
    const auto& wanted = node.inputs[1].get<SizeList>();
    for (int64_t d = 0; d < wanted.size(); ++d) {
      const Monomial size = value_of(wanted[d]);
      sizes.push_back(size == Monomial{-1} ? size_of(input, d - wanted.size()) : size);
    }
  } else if (node.op == &op_permute::op) {
    sizes.clear();
    for (const int64_t dim : node.inputs[1].as<Shape>()) sizes.push_back(size_of(input, dim));
  } else if (node.op == &op_transpose_int::op) {
    std::swap(sizes[dim_at(1)], sizes[dim_at(2)]);
  } else if (node.op == &op_unsqueeze::op) {
    sizes.insert(sizes.begin() + wrap_dim(node.inputs[1].as<int64_t>(), rank + 1), Monomial{});
  } else if (is_one_of(node, {&op_select_int::op, &op_squeeze_dim::op})) {
    sizes.erase(sizes.begin() + dim_at(1));
  } else if (node.op == &op_slice_Tensor::op) {
    sizes[dim_at(1)] = unknown(symbol_of(result), dim_at(1));
  } else if (is_one_of(node, {&op_sum_dim_IntList::op, &op_amax::op, &op_amin::op})) {
    if (node.input("dim").is_none() || node.input("dim").get<SizeList>().empty()) return {};
    for (const int64_t dim : node.input("dim").as<Shape>()) sizes[wrap_dim(dim, rank)] = Monomial{};
  } else if (!node.op->has(Tag::identity) &&
             !is_one_of(node,
                        {&op__to_copy::op, &op__softmax::op, &op_native_layer_norm::op, &op_rms_norm::op,
                         &op_full_like::op, &op_quantize_rows::op, &op_dequantize_bytes::op})) {
    return {};
  }
  return sizes;
}

// The results after the first have one value for each of its rows.
void Sizes::learn_row_values(const Node& node, Dims sizes) {
  sizes.back() = Monomial{};
  for (const Value& output : std::span(node.outputs).subspan(1)) {
    if (output.is<Tensor>() && output.get<Tensor>().dim() == std::ssize(sizes))
      known_[symbol_of(output)] = sizes;
  }
}

void Sizes::learn(const Node& node) {
  if (!node.op || node.outputs.empty()) return;
  const Value& result = node.outputs[0];
  const Symbol symbol = symbol_of(result);
  if (symbol == kNoSymbol || !varies(result) || known_.contains(symbol)) return;
  try {
    if (result.is<Tensor>()) {
      Dims sizes = infer_sizes(node);
      if (std::ssize(sizes) != node.result().dim()) return;
      known_[symbol] = sizes;
      if (node.op == &op_quantize_rows::op) learn_row_values(node, std::move(sizes));
    } else if (const std::optional<Monomial> number = infer_number(node)) {
      known_[symbol] = {*number};
    }
  } catch (const Error& error) {  // The graph is wrong, and a run reports it.
    rethrow_if_interrupted(error);
  } catch (const Undecided&) {  // NOLINT(bugprone-empty-catch)
  }
}

bool Sizes::is_fixed(const Tensor& t, int64_t dim) const { return size_of(t, dim) == Monomial{t.size(dim)}; }

bool Sizes::are_equal(const Tensor& a, int64_t a_dim, const Tensor& b, int64_t b_dim) const {
  return a.size(a_dim) == b.size(b_dim) && size_of(a, a_dim) == size_of(b, b_dim);
}

bool Sizes::spans(const Tensor& operand, const Tensor& result, int64_t ignored) const {
  if (operand.dim() != result.dim()) return false;
  for (int64_t d = 0; d < result.dim() - ignored; ++d) {
    if (operand.size(d) != result.size(d)) return false;
    if (result.size(d) == 1 && !is_fixed(result, d) && !are_equal(operand, d, result, d)) return false;
  }
  return true;
}

// If all sizes but one are equal, then so is that one.
bool Sizes::are_grouped_alike(const Tensor& a, const Tensor& b, int64_t count) const {
  int64_t unproven = 0;
  for (int64_t d = 0; d < count; ++d) {
    if (a.size(d) != b.size(d)) return false;
    if (!are_equal(a, d, b, d)) ++unproven;
  }
  return unproven <= 1;
}

}  // namespace taper::detail
