// Finds the dynamic sizes of a call's results. The archive records them for the model's own nodes, but not
// for the calls inside a ref. Marking too many sizes is safe, but stops any ref that needs one of them as a
// constant.
#include "formats/onnx/export/lowering.h"

namespace taper::detail::onnx {
namespace {

// Returns example arguments in which each dynamic size and number has been put through `change`. Equal ones
// stay equal.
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

// Returns the dynamic dimensions of a broadcast. A dimension is fixed if any operand has a fixed size other
// than 1 there.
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

// Returns the dynamic dimensions of a list of sizes. A size of -1 is inferred, and so counts as dynamic.
uint64_t of_list(const SizeList& sizes) {
  uint64_t varying = 0;
  for (int64_t d = 0; d < sizes.size(); ++d)
    varying |= uint64_t{sizes[d].id_() != kNoSymbol || sizes[d].example_() < 0} << d;
  return varying;
}

}  // namespace

void mark_varying_sizes(const Op& op, std::span<const Value> arguments, Values& results) {
  if (results.empty() || !results[0].is<Tensor>()) return;
  // A shape function may return its own argument, so the results are copied before they are marked.
  for (Value& result : results) {
    for_tensors(result, [](Tensor& t) {
      t = example_of(t).get<Tensor>();
      t.impl_().dynamic_dims = 0;
    });
  }
  if (std::ranges::none_of(arguments, varies)) return;
  const auto& first = results[0].get<Tensor>();
  if (op.rules->map) {
    first.impl_().dynamic_dims = of_broadcast(arguments, first.dim());
    return;
  }
  if (&op == &op_view::op || &op == &op_reshape::op || &op == &op_as_strided::op) {
    first.impl_().dynamic_dims = of_list(arguments[1].get<SizeList>());
    return;
  }

  // Each size of a result is monotonic in each size of the arguments, so one very large and one very small
  // call show whether it can change. The shape function may well refuse the small call.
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
