// Inside a ref, no archive says which sizes vary. Marking too many is safe, but stops the refs that need one.
#include "formats/onnx/lowering.h"

namespace taper::detail::onnx {
namespace {

// With each size and number that varies replaced. Equal ones stay equal.
Values probe(std::span<const Value> arguments, int64_t (*change)(int64_t)) {
  Values probed(arguments.begin(), arguments.end());
  for (Value& value : probed) {
    if (value.is<Scalar>() && !is_constant(value) && !value.get<Scalar>().is_bool()) {
      const Scalar example = value.get<Scalar>().example_();
      value = example.is_integer() ? Scalar(change(example.to<int64_t>()))
                                   : Scalar(example.to<double>() * static_cast<double>(change(1)) / 2);
    }
    for (int64_t i = 0; value.is<SizeList>() && i < value.get<SizeList>().size(); ++i) {
      Size& size = value.get<SizeList>()[i];
      if (size.id_() != kNoSymbol) size = change(size.example_());
    }
    for_tensors(value, [&](Tensor& t) {
      Shape shape = t.shape();
      for (int64_t d = 0; d < t.dim(); ++d) shape[d] = is_fixed(t, d) ? shape[d] : change(shape[d]);
      if (shape != t.shape()) t = allocate({shape, t.dtype()}, true);
    });
  }
  return examples_of(probed);
}

// An operand's fixed size decides, unless it is 1.
uint64_t of_broadcast(std::span<const Value> arguments, int64_t rank) {
  uint64_t varying = 0;
  uint64_t fixed = 0;
  for (const Value& argument : arguments) {
    for_tensors(argument, [&](const Tensor& t) {
      for (int64_t d = 0; d < t.dim(); ++d) {
        const uint64_t bit = uint64_t{1} << (rank - t.dim() + d);
        if (!is_fixed(t, d)) varying |= bit;
        if (is_fixed(t, d) && t.size(d) != 1) fixed |= bit;
      }
    });
  }
  return varying & ~fixed;
}

uint64_t of_list(const SizeList& sizes) {
  uint64_t varying = 0;
  for (int64_t d = 0; d < sizes.size(); ++d)
    varying |= uint64_t{sizes[d].id_() != kNoSymbol || sizes[d].example_() < 0} << d;
  return varying;
}

}  // namespace

void mark_varying_sizes(const Op& op, std::span<const Value> arguments, Values& results) {
  if (results.empty() || !results[0].is<Tensor>()) return;
  // A shape function may return its argument.
  for (Value& result : results)
    for_tensors(result, [](Tensor& t) { (t = example_of(t).get<Tensor>()).impl_().dynamic_dims = 0; });
  if (std::ranges::none_of(arguments, varies)) return;
  const auto& first = results[0].get<Tensor>();
  if (op.rules->map) return void(first.impl_().dynamic_dims = of_broadcast(arguments, first.dim()));
  if (&op == &op_view::op || &op == &op_reshape::op || &op == &op_as_strided::op)
    return void(first.impl_().dynamic_dims = of_list(arguments[1].get<SizeList>()));

  // Each size of a result moves one way with each of the arguments', so a very large and a very small call
  // show whether it can move. The small one may well be refused.
  const auto large = +[](int64_t size) { return checked_add(checked_mul(size, 1024), 1); };
  for (const auto change : {large, +[](int64_t) { return int64_t{1}; }}) {
    Values probed;
    try {
      call_meta(op, probe(arguments, change), probed);
    } catch (const Error& error) {
      rethrow_if_interrupted(error);
    }
    for (size_t i = 0; i < results.size(); ++i) {
      for_tensors(results[i], [&](const Tensor& t) {
        const Tensor other = i < probed.size() ? probed[i].as<Tensor>() : Tensor();
        const bool is_comparable = other.defined() && other.dim() == t.dim();
        for (int64_t d = 0; d < t.dim(); ++d) {
          const bool moves = is_comparable ? other.size(d) != t.size(d) || t.size(d) == 0 : change == large;
          t.impl_().dynamic_dims |= uint64_t{moves} << d;
        }
      });
    }
  }
}

}  // namespace taper::detail::onnx
