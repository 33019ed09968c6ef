// The rules of vmap for pointwise operators, reductions, views, copies and matrix factorizations.
#include "transforms/batch_rules.h"

#include "core/promotion.h"
#include "op_args.h"

namespace taper::detail {
namespace {

int64_t largest_rank(std::span<const Value> arguments) {
  int64_t rank = 0;
  for (const Value& argument : arguments)
    for_tensors(argument, [&](const Tensor& t) { rank = std::max(rank, t.dim()); });
  return rank;
}

// An example with no dimensions counts for less in type promotion than its batch would. If that could matter,
// this returns the type to which the operands must be converted first.
std::optional<DType> type_for_scalar_examples(const BatchCall& b, size_t first_operand) {
  SmallVector<const Tensor*> operands;
  bool has_scalar_example = false;
  bool has_two_types = false;
  for (const Value& argument : b.arguments.subspan(first_operand)) {
    for_tensors(argument, [&](const Tensor& t) {
      has_scalar_example = has_scalar_example || (t.dim() == 0 && b.is_batched(t));
      has_two_types = has_two_types || (!operands.empty() && t.dtype() != operands[0]->dtype());
      operands.push_back(&t);
    });
  }
  if (!has_scalar_example || !has_two_types) return std::nullopt;
  return result_type({operands.begin(), operands.end()});
}

Batches pointwise(const BatchCall& b) {
  const int64_t rank = largest_rank(b.arguments);
  const bool is_in_place = b.op.parameters[0].written;
  if (is_in_place && b.first().dim() != rank) return std::nullopt;
  Values given = b.converted([&](const Tensor& t) { return b.aligned(t, rank); });
  const size_t first_operand = &b.op == &op_where_self::op ? 1 : 0;
  if (const std::optional<DType> dtype = type_for_scalar_examples(b, first_operand)) {
    for (Value& argument : std::span(given).subspan(is_in_place ? 1 : first_operand))
      for_tensors(argument, [&](Tensor& t) { t = is_wrapped(t) ? t : t.to(*dtype); });
  }
  return b.run(given);
}

// Each example draws for itself, so even a tensor that they share is expanded.
Batches random_pointwise(const BatchCall& b) {
  const int64_t rank = largest_rank(b.arguments);
  return b.run(b.converted([&](const Tensor& t) {
    if (is_wrapped(t)) return t;
    Tensor batch = b.batch(t);
    while (batch.dim() <= rank) batch = batch.unsqueeze(1);
    return batch;
  }));
}

// For an operator that works on the last `rank` dimensions of its first argument, and takes any before them
// as a batch.
BatchRule on_last_dims(int64_t rank) {
  return [rank](const BatchCall& b) -> Batches {
    bool fits = b.first().dim() >= rank;
    for (const Value& argument : b.arguments.subspan(1))
      for_tensors(argument, [&](const Tensor& t) { fits = fits && t.dim() == 0 && !b.is_batched(t); });
    if (!fits) return std::nullopt;
    TensorList results = b.run(b.converted([&](const Tensor& t) { return b.inner(t); }));
    // A result that was not asked for is an empty vector.
    for (Tensor& t : results) {
      if (t.defined() && t.shape() == Shape{0} && b.size().example_() != 0) t = b.batch(t);
    }
    return results;
  };
}

// For two matrices whose leading dimensions broadcast.
Batches on_matrix_pair(const BatchCall& b) {
  if (b.first().dim() < 2 || b.arguments[1].get<Tensor>().dim() < 2) return std::nullopt;
  const int64_t rank = largest_rank(b.arguments);
  return b.run(b.converted([&](const Tensor& t) { return b.aligned(t, rank); }));
}

// For an operator that copies the shape of its first argument, and has a `memory_format`.
Batches like_first(const BatchCall& b) {
  Values given = b.batches();
  Value& format = given[b.op.find("memory_format")];
  const Tensor batch = given[0].get<Tensor>();
  const bool preserves = format.is_none() || format.get<MemoryFormat>() == MemoryFormat::preserve_format;
  if (preserves && b.is_batched(b.first())) return b.run(given);
  const Shape order = preserves ? order_of(b.first()) : order_of(format.get<MemoryFormat>(), b.first().dim());
  format = MemoryFormat::contiguous_format;
  return TensorList{in_memory_order(batch, order, [&](const Tensor& t) {
    given[0] = t;
    return b.run(given)[0];
  })};
}

// For new_empty() and new_full(), whose results are examples too.
Batches with_new_size(const BatchCall& b) {
  Values given = b.batches();
  given[1] = SizeList{b.size()} + given[1].get<SizeList>();
  return b.run(given);
}

// A reduction over no dimension in particular is over all of the example's.
Batches reduction(const BatchCall& b) {
  const int dim = b.op.find("dim");
  const Value& dims = b.arguments[dim];
  if (!dims.is_none() && !dims.get<SizeList>().empty()) return along_dims(b);
  Values arguments(b.arguments.begin(), b.arguments.end());
  arguments[dim] = row_major_order(std::max<int64_t>(b.first().dim(), 1));
  return along_dims({b.vmap, b.op, arguments});
}

Batches arg_extremum(const BatchCall& b) {
  if (!b.arguments[1].is_none()) return along_dims(b);
  Tensor result = b.run({b.inner(b.first()).unsqueeze(-1).flatten(1), 1, false})[0];
  while (b.arguments[2].as<bool>() && result.dim() <= b.first().dim()) result = result.unsqueeze(-1);
  return TensorList{result};
}

// For view() and reshape().
Batches with_new_shape(const BatchCall& b) {
  SizeList shape = b.arguments[1].get<SizeList>();
  const auto is_unknown = [](Size size) { return size.id_() == kNoSymbol && size.value() == -1; };
  // An empty batch has no elements to infer a size from.
  if (auto* unknown = std::ranges::find_if(shape, is_unknown);
      unknown != shape.end() && b.size().example_() == 0) {
    *unknown = 1;
    *unknown = b.first().numel() / std::max<int64_t>(product(examples(shape)), 1);
  }
  return b.run({b.inner(b.first()), SizeList{b.size()} + shape});
}

// transpose() and squeeze() leave an example with no dimensions as it is.
Batches view_along_dims(const BatchCall& b) {
  if (b.first().dim() > 0) return along_dims(b);
  for (const Value& dim : b.arguments.subspan(1)) {
    if (dim.is<Scalar>()) wrap_dim(dim.as<int64_t>(), 0);
  }
  return TensorList{b.inner(b.first()).alias()};
}

// The sizes and the strides of a batch of as_strided() views.
std::array<SizeList, 2> strided_batch(const Tensor& batch, const SizeList& size, const SizeList& stride) {
  return {SizeList{size_of(batch, 0)} + size, SizeList{sym_stride(batch, 0)} + stride};
}

void add_view_rules(BatchRules& rules) {
  rules.add("aten::alias aten::detach aten::view_as_real", on_last_dims(0));
  rules.add("aten::view_as_complex", on_last_dims(1));
  rules.add("aten::view aten::reshape", with_new_shape);
  rules.add("aten::transpose.int aten::squeeze.dim aten::squeeze.dims", view_along_dims);
  rules.add("aten::select.int aten::slice.Tensor aten::diagonal aten::split_with_sizes aten::unbind.int",
            [](const BatchCall& b) -> Batches {
              check_index(b.first().dim() > 0, "the tensor has no dimensions");
              // A capture cannot know the length of a list if sizes vary. The ref makes each view alone.
              if (b.op.returns == Returns::tensors && b.inner(b.first()).impl_().dynamic_dims != 0)
                return std::nullopt;
              return along_dims(b);
            });
  rules.add<op_view_dtype>([](const BatchCall& b, const auto& a) {
    check(a.self.dim() > 0 || itemsize(a.dtype) == itemsize(a.self.dtype()),
          "a tensor with no dimensions cannot be viewed as a dtype of another size");
    return b.inner(a.self).view(a.dtype);
  });
  rules.add<op_unfold>([](const BatchCall& b, const auto& a) {
    if (a.self.dim() > 0) return b.inner(a.self).unfold(batch_dim(a.self, a.dimension), a.size, a.step);
    return b.inner(a.self).unsqueeze(1).unfold(batch_dim(a.self, a.dimension), a.size, a.step).select(1, 0);
  });
  rules.add<op_squeeze>([](const BatchCall& b, const auto& a) {
    return b.inner(a.self).squeeze(row_major_order(a.self.dim() + 1).slice(1, a.self.dim() + 1));
  });
  rules.add<op_unsqueeze>([](const BatchCall& b, const auto& a) {
    return b.inner(a.self).unsqueeze(wrap_dim(a.dim, a.self.dim() + 1) + 1);
  });
  rules.add<op_permute>([](const BatchCall& b, const auto& a) {
    Shape dims{0};
    for (const int64_t d : a.dims) dims.push_back(batch_dim(a.self, d));
    return b.inner(a.self).permute(dims);
  });
  rules.add<op_expand>([](const BatchCall& b, const auto& a) {
    return b.aligned(a.self, a.size.size()).expand(SizeList{-1} + a.size);
  });
  rules.add<op_as_strided>([](const BatchCall& b, const auto& a) {
    const auto [size, stride] = strided_batch(b.inner(a.self), a.size, a.stride);
    return b.inner(a.self).as_strided(size, stride, a.storage_offset);
  });
  rules.add<op_as_strided_scatter>([](const BatchCall& b, const auto& a) {
    // The examples must not share memory.
    if (!b.is_batched(a.self) || !b.inner(a.self).is_contiguous()) return Tensor();
    const auto [size, stride] = strided_batch(b.inner(a.self), a.size, a.stride);
    return as_strided_scatter(b.inner(a.self), b.aligned(a.src, a.size.size()), size, stride,
                              a.storage_offset);
  });
}

void add_copy_rules(BatchRules& rules) {
  rules.add("aten::clone aten::_to_copy aten::contiguous aten::empty_like aten::full_like", like_first);
  rules.add("aten::new_empty aten::new_full", with_new_size);
  rules.add("aten::fill.Scalar", on_last_dims(0));
  rules.add("aten::copy aten::copy_", [](const BatchCall& b) -> Batches {
    const auto& source = b.arguments[1].get<Tensor>();
    broadcast_strides(source, b.first().shape());  // Checks that the source broadcasts.
    return b.run({b.batch(b.first()), b.aligned(source, b.first().dim()), false});
  });
  rules.add("aten::flip aten::slice_scatter aten::diagonal_scatter aten::select_scatter", along_dims);
  rules.add("aten::tril aten::triu", on_last_dims(2));
  rules.add("aten::constant_pad_nd",
            [](const BatchCall& b) { return on_last_dims(b.arguments[1].get<SizeList>().size() / 2)(b); });
  rules.add<op_diag_embed>([](const BatchCall& b, const auto& a) {
    const auto shifted = [&](int64_t dim) { return wrap_dim(dim, a.self.dim() + 1) + 1; };
    return a.self.dim() == 0 ? Tensor()
                             : diag_embed(b.inner(a.self), a.offset, shifted(a.dim1), shifted(a.dim2));
  });
  rules.add<op_cat>([](const BatchCall& b, const auto& a) {
    const int64_t rank = largest_rank(b.arguments);
    TensorList batches;
    for (const Tensor& t : a.tensors) {
      if (t.dim() != rank || rank == 0) return Tensor();
      batches.push_back(b.batch(t));
    }
    return cat(batches, wrap_dim(a.dim, rank) + 1);
  });
}

void add_arithmetic_rules(BatchRules& rules) {
  rules.add(kPointwiseWithGradients, pointwise);
  rules.add("aten::frexp.Tensor aten::_standard_gamma_grad aten::_dirichlet_grad", pointwise);
  rules.add(
      "aten::normal.Tensor_Tensor aten::poisson aten::binomial aten::_standard_gamma taper::sample_von_mises",
      random_pointwise);
  rules.add("aten::sum.dim_IntList aten::amax aten::amin aten::hash_tensor aten::linalg_vector_norm",
            reduction);
  rules.add("aten::argmax aten::argmin", arg_extremum);
  rules.add(
      "aten::prod.dim_int aten::cumsum aten::cumprod aten::logcumsumexp taper::running_extreme taper::rank "
      "aten::_softmax aten::_log_softmax aten::_safe_softmax aten::_fft_c2c",
      along_dims);
  rules.add(
      "taper::singular_values aten::_linalg_eigh taper::eigenvalues aten::linalg_lu_factor_ex "
      "aten::linalg_inv_ex aten::_linalg_det aten::linalg_ldl_factor_ex aten::linalg_matrix_exp aten::geqrf "
      "aten::linalg_qr aten::linalg_cholesky_ex aten::linalg_pinv.atol_rtol_tensor",
      on_last_dims(2));
  rules.add("taper::row_order", on_last_dims(1));
  rules.add("taper::batched_matmul aten::linalg_solve_triangular aten::cholesky_solve", on_matrix_pair);
  rules.add("aten::_linalg_check_errors",
            [](const BatchCall& b) { return b.run({b.inner(b.first()), b.arguments[1], false}); });
  rules.add("aten::_assert_async.msg", [](const BatchCall& b) -> Batches {
    if (b.first().numel() != 1) return std::nullopt;
    return b.run({all(b.inner(b.first())), b.arguments[1]});
  });
}

}  // namespace

Values BatchCall::converted(FunctionRef<Tensor(const Tensor&)> convert) const {
  Values given(arguments.begin(), arguments.end());
  for (Value& argument : given) for_tensors(argument, [&](Tensor& t) { t = convert(t); });
  return given;
}

Values BatchCall::batches() const {
  return converted([&](const Tensor& t) { return batch(t); });
}

TensorList BatchCall::run(const Values& given) const {
  Values results;
  call(op, given, results);
  return flatten_results(results);
}

Batches along_dims(const BatchCall& b) {
  // Alone, an example with no dimensions acts as one of size 1. Among other tensors it has too many meanings.
  const bool is_scalar = b.first().dim() == 0;
  for (const Value& argument : b.arguments.subspan(1)) {
    const bool is_slice = &b.op == &op_select_scatter::op;
    if (argument.is<Tensor>() && (is_scalar || (argument.get<Tensor>().dim() == 0 && !is_slice)))
      return std::nullopt;
  }
  Values given = b.batches();
  if (is_scalar) given[0] = given[0].get<Tensor>().unsqueeze(1);
  for (size_t i = 1; i < given.size(); ++i) {
    if (!b.op.parameters[i].name.starts_with("dim")) continue;
    if (given[i].is<SizeList>()) {
      for (Size& dim : given[i].get<SizeList>()) dim = batch_dim(b.first(), dim.value());
    } else {
      given[i] = batch_dim(b.first(), given[i].as<int64_t>());
    }
  }
  TensorList results = b.run(given);
  if (is_scalar && results[0].dim() > 1) results[0] = results[0].select(1, 0);
  return results;
}

Tensor in_memory_order(const Tensor& batch, const Shape& order, FunctionRef<Tensor(const Tensor&)> make) {
  if (std::ranges::is_sorted(order)) return make(batch);
  Shape dims{0};
  for (const int64_t d : order) dims.push_back(d + 1);
  return make(batch.permute(dims)).movedim(row_major_order(dims.size()), dims);
}

const BatchRule* find_batch_rule(const Op& op) {
  static const BatchRule for_maps = pointwise;
  const bool is_in_place_map = op.is_derived() && op.parameters[0].written && op.functional->rules->map;
  if (op.rules->map || is_in_place_map) return &for_maps;
  static const BatchRules rules = [] {
    BatchRules all;
    for (const auto add :
         {add_view_rules, add_copy_rules, add_arithmetic_rules, add_indexing_rules, add_layer_rules})
      add(all);
    return all;
  }();
  return rules.find(op);
}

bool has_equivalent_ref(const Op& op) {
  static const auto ops = [] {
    std::vector<const Op*> found;
    for_ops(
        "aten::mse_loss taper::softmax_loss taper::attention aten::native_layer_norm aten::rms_norm "
        "taper::channel_moments taper::scale_channels aten::sum_to_size aten::split_with_sizes "
        "aten::unbind.int",
        [&](const Op& each) { found.push_back(&each); });
    return found;
  }();
  return std::ranges::count(ops, &op) > 0;
}

}  // namespace taper::detail
