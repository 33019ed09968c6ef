// The rules cover the operators that patterns look through. Each dynamic size of any other result is an
// unknown of its own.
//
// Broadcasting needs care. If an operand's size is not 1 in the example, the export's guards keep it equal to
// the size that it is broadcast to. If it is 1 in the example and dynamic, they promise nothing.
#include "compiler/sizes.h"

#include "compiler/node_kinds.h"
#include "core/size.h"
#include "graph/node_builder.h"

namespace taper::detail {
namespace {

// No real size is a product of more unknowns. The limit stops a malformed file that squares a size
// repeatedly.
constexpr int64_t kMaxUnknowns = 16;

bool may_vary(const Tensor& t, int64_t dim) { return (t.impl_().dynamic_dims >> dim & 1) != 0; }

// Whether the result's shape is that to which the arguments broadcast.
bool broadcasts_arguments(const Node& node) {
  if (const auto fused = match<nodes::fused>(node)) return !fused->program.has_reduction();
  return node.op->rules->map != nullptr;
}

// Whether the first result has the shape of the first argument.
bool keeps_input_shape(const Node& node) {
  return node.op->has(Tag::identity) ||
         calls<nodes::_to_copy, nodes::_softmax, nodes::native_layer_norm, nodes::rms_norm, nodes::full_like,
               nodes::quantize_rows, nodes::dequantize_bytes, nodes::fake_quantize_groups>(node);
}

}  // namespace

Sizes::Monomial Sizes::unknown(Symbol symbol, int64_t dim) {
  constexpr int64_t kIdsPerSymbol = 64;  // A tensor has no more dimensions.
  return {1, Shape{symbol * kIdsPerSymbol + dim}};
}

Sizes::Monomial Sizes::multiply(const Monomial& a, const Monomial& b) {
  Monomial result{checked_mul(a.factor, b.factor), a.unknowns + b.unknowns};
  if (result.unknowns.size() > kMaxUnknowns) throw_undecided();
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
  if (const auto size = match<nodes::sym_size_int>(node)) return size_of(size->self, size->dim.value());
  const auto arithmetic = match<nodes::arithmetic>(node);
  if (!arithmetic || !arithmetic->a.is_integer() || !arithmetic->b.is_integer()) return std::nullopt;
  const int64_t function = arithmetic->function.value();
  const Monomial a = value_of(as_size(arithmetic->a));
  const Monomial b = value_of(as_size(arithmetic->b));
  if (function == static_cast<int64_t>(Arithmetic::mul)) return multiply(a, b);
  if (function == static_cast<int64_t>(Arithmetic::floordiv)) return divide(a, b);
  return std::nullopt;
}

// The last `ignored` sizes stay unknown.
Sizes::Dims Sizes::infer_broadcast(const Node& node, int64_t ignored) const {
  TensorList operands;
  for (const Value& input : node.inputs) for_tensors(input, [&](const Tensor& t) { operands.push_back(t); });
  Dims sizes = sizes_of(node.result());
  const int64_t rank = node.result().dim();
  for (int64_t dim = -rank; dim < -ignored; ++dim) {
    // An operand whose example is not 1 decides. Otherwise the size is known if at most one may differ
    // from 1.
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

// The number of elements decides one size: that which is written as -1, or else the only dynamic one.
Sizes::Dims Sizes::infer_reshape(const Tensor& input, const SizeList& shape, const Tensor& result) const {
  Dims sizes;
  for (const Size size : shape) sizes.push_back(value_of(size));
  const auto is_dynamic = [](const Monomial& size) { return !size.unknowns.empty(); };
  auto inferred = std::ranges::find(sizes, Monomial{-1});
  if (inferred != sizes.end())
    *inferred = unknown(symbol_of(result), inferred - sizes.begin());
  else if (std::ranges::count_if(sizes, is_dynamic) == 1)
    inferred = std::ranges::find_if(sizes, is_dynamic);
  else
    return sizes;
  Monomial elements;
  for (const Monomial& size : sizes_of(input)) elements = multiply(elements, size);
  Monomial others;
  for (const Monomial& size : sizes) {
    if (&size != &*inferred) others = multiply(others, size);
  }
  *inferred = divide(elements, others).value_or(*inferred);
  return sizes;
}

Sizes::Dims Sizes::infer_view(const Node& node) const {
  const Tensor& input = self_tensor(node);
  const auto index_of = [&](Size dim) { return wrap_dim(dim.value(), input.dim()); };
  Dims sizes = sizes_of(input);
  if (const auto expand = match<nodes::expand>(node)) {
    sizes.clear();
    for (int64_t d = 0; d < expand->size.size(); ++d) {
      const Monomial size = value_of(expand->size[d]);
      sizes.push_back(size == Monomial{-1} ? size_of(input, d - expand->size.size()) : size);
    }
  } else if (const auto permute = match<nodes::permute>(node)) {
    sizes.clear();
    for (const Size dim : permute->dims) sizes.push_back(size_of(input, dim.value()));
  } else if (const auto transpose = match<nodes::transpose_int>(node)) {
    std::swap(sizes[index_of(transpose->dim0)], sizes[index_of(transpose->dim1)]);
  } else if (const auto unsqueeze = match<nodes::unsqueeze>(node)) {
    sizes.insert(sizes.begin() + wrap_dim(unsqueeze->dim.value(), input.dim() + 1), Monomial{});
  } else if (const auto select = match<nodes::select_int>(node)) {
    sizes.erase(sizes.begin() + index_of(select->dim));
  } else if (const auto squeeze = match<nodes::squeeze_dim>(node)) {
    sizes.erase(sizes.begin() + index_of(squeeze->dim));
  } else if (const auto slice = match<nodes::slice_Tensor>(node)) {
    const int64_t dim = index_of(slice->dim);
    sizes[dim] = unknown(symbol_of(node.result()), dim);
  } else {
    return {};
  }
  return sizes;
}

// The rules for operators whose first argument is a tensor with at least one dimension.
Sizes::Dims Sizes::infer_from_input(const Node& node) const {
  const Tensor& input = self_tensor(node);
  const Tensor& result = node.result();
  Dims sizes = sizes_of(input);
  if (calls<nodes::linear, nodes::fused_linear, nodes::packed_linear, nodes::attention>(node)) {
    sizes.back() = unknown(symbol_of(result), input.dim() - 1);
    return sizes;
  }
  if (const auto matmul = match<nodes::batched_matmul>(node); matmul && result.dim() >= 2) {
    sizes = infer_broadcast(node, 2);
    sizes[result.dim() - 2] = size_of(matmul->self, -2);
    sizes.back() = size_of(matmul->other, -1);
    return sizes;
  }
  if (const std::optional<Reduction> reduction = match_reduction(node)) {
    if (reduction->dims.empty()) return {};
    // Without keepdim the result has fewer dimensions than this, and learn() ignores it.
    for (const Size dim : reduction->dims) sizes[wrap_dim(dim.value(), input.dim())] = Monomial{};
    return sizes;
  }
  return keeps_input_shape(node) ? sizes : infer_view(node);
}

Sizes::Dims Sizes::infer_sizes(const Node& node) const {
  const Tensor& result = node.result();
  if (broadcasts_arguments(node)) return infer_broadcast(node, 0);
  if (const auto cat = match<nodes::cat>(node)) {
    const int64_t dim = wrap_dim(cat->dim.value(), result.dim());
    if (cat->tensors.empty() || result.dim() == 0 || cat->tensors[0].dim() != result.dim()) return {};
    Dims sizes = sizes_of(cat->tensors[0]);
    sizes[dim] = unknown(symbol_of(result), dim);
    return sizes;
  }
  if (const std::optional<Reshape> reshape = match_reshape(&node))
    return infer_reshape(reshape->input, reshape->sizes, result);
  if (node.inputs.empty() || !self_of(node).is<Tensor>() || self_tensor(node).dim() == 0) return {};
  return infer_from_input(node);
}

// The node's other results have one element for each row of the first, whose sizes are `sizes`.
void Sizes::learn_row_statistics(const Node& node, Dims sizes) {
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
      if (calls<nodes::quantize_rows>(node)) learn_row_statistics(node, std::move(sizes));
    } else if (const std::optional<Monomial> number = infer_number(node)) {
      known_[symbol] = {*number};
    }
  } catch (const Error& error) {  // The graph is malformed, which a run will report.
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

// As the products are equal, it is enough to prove that all sizes but one are equal.
bool Sizes::have_equal_leading_sizes(const Tensor& a, const Tensor& b, int64_t count) const {
  int64_t unproven = 0;
  for (int64_t d = 0; d < count; ++d) {
    if (a.size(d) != b.size(d)) return false;
    if (!are_equal(a, d, b, d)) ++unproven;
  }
  return unproven <= 1;
}

}  // namespace taper::detail
