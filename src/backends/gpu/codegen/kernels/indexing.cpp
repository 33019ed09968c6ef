// Kernels that gather and scatter. An index that is out of range is reported as a fault, and accesses no
// memory.
#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// In a scatter, groups of this many adjacent threads merge their updates to the same element.
constexpr int64_t kMergeGroup = 32;

// The elements of a base tensor that index tensors select. There is one for each position of `shape`.
struct Selection {
  struct Index {
    Tensor tensor;
    Shape strides;  // The index tensor's strides over `shape`.
    int64_t dim;    // The dimension of the base that it indexes.
  };

  // Adds the base and the indices to `space`, and returns statements for the start of the kernel's body. They
  // set `place` to the selected element's offset in the base, or to -1 if an index is out of range.
  std::string print_offset(Kernel& kernel, Space& space, const Tensor& base) const {
    space.with("base", base_strides);
    kernel.may_fail("OUT_OF_RANGE", Error::Kind::index,
                    "index {} is out of range for dimension {} of size {}");
    std::string statements = "  I place = base_at;\n";
    for (size_t i = 0; i < indices.size(); ++i) {
      const std::string name = text("index", i);
      const int64_t dim = indices[i].dim;
      space.with(name, indices[i].strides);
      kernel.reads(name, indices[i].tensor, DType::int64).size(name + "_dim", dim);
      kernel.size(name + "_size", base.size(dim)).size(name + "_stride", base.stride(dim));
      statements +=
          text("  {\n    const long given = ", name, "(", name, "_at), i = given",
               allows_negative ? text(" + (given < 0 ? ", name, "_size : 0)") : "",
               ";\n    if (i < 0 || i >= ", name, "_size) OUT_OF_RANGE(given, ", name, "_dim, ", name,
               "_size), place = -1;\n", "    if (place >= 0) place += (I)i * ", name, "_stride;\n  }\n");
    }
    return statements;
  }

  Shape shape;
  Shape base_strides;  // Over `shape`. They are 0 in the dimensions that come from indices.
  std::vector<Index> indices;
  bool allows_negative;  // Whether a negative index counts from the end.
};

// The selection of gather, scatter and index_select, in which one index tensor replaces the coordinate in
// `dim`.
Selection along_dimension(const Tensor& base, int64_t dim, const Shape& shape, const Tensor& index,
                          const Shape& strides) {
  Selection selection{shape, base.strides(), {{index, strides, dim}}, false};
  selection.base_strides[dim] = 0;
  return selection;
}

// The selection of advanced indexing. As in NumPy, the indices' broadcast shape replaces the indexed
// dimensions if those are adjacent, and otherwise comes first.
Selection by_indices(const Tensor& base, const TensorList& indices) {
  Selection selection{{}, {}, {}, true};
  Shape common;
  int64_t position = -1;  // Where the broadcast shape goes among the other dimensions.
  for (int64_t d = 0; d < base.dim(); ++d) {
    if (d < std::ssize(indices) && indices[d].defined()) {
      common = broadcast_shapes(common, indices[d].shape());
      const bool is_adjacent = position < 0 || position == selection.shape.size();
      position = is_adjacent ? selection.shape.size() : 0;
      selection.indices.push_back({indices[d], {}, d});
    } else {
      selection.shape.push_back(base.size(d));
      selection.base_strides.push_back(base.stride(d));
    }
  }
  const auto insert_at_position = [&](const Shape& others, const Shape& middle) {
    return others.slice(0, position) + middle + others.slice(position, others.size());
  };
  for (Selection::Index& index : selection.indices)
    index.strides =
        insert_at_position(Shape::filled(selection.shape.size(), 0), broadcast_strides(index.tensor, common));
  selection.base_strides = insert_at_position(selection.base_strides, Shape::filled(common.size(), 0));
  selection.shape = insert_at_position(selection.shape, common);
  return selection;
}

void gather_into(const Tensor& out, const Tensor& base, const Selection& selection) {
  Kernel kernel("gather", out.device(), as_bits(out).dtype(), out.numel());
  Space space = Space{selection.shape}.with("out", out);
  const std::string find_offset = selection.print_offset(kernel, space, base);
  kernel.writes("out", as_bits(out)).reads("base", as_bits(base));
  kernel.for_each(space,
                  find_offset + "  const T none = {0};\n  set_out(out_at, place < 0 ? none : base(place));");
}

// Among a group of adjacent threads with the same destination, the first combines all their values in order
// and makes one update, which reduces contention. For a plain store, the last value wins. The update is an
// atomic add where the dialect has one, and for other reductions a compare-and-swap loop.
constexpr std::string_view kScatter = R"(
  T value = in(in_at);
  bool is_writer = place >= 0 && is_inside;
#if NEIGHBOURS > 1
  SHARED I places[THREADS];
  SHARED T values[THREADS];
  places[THREAD] = is_writer ? place : -1, values[THREAD] = value;
  BARRIER;
  const int first = THREAD / NEIGHBOURS * NEIGHBOURS;
  for (int other = first; other < first + NEIGHBOURS && is_writer; ++other) {
    if (places[other] != place || other == THREAD) continue;
    if (other < THREAD) is_writer = false; else value = COMBINE(value, values[other]);
  }
#endif
  if (!is_writer) return;
#if defined(ADDS_REALS) && defined(ATOMIC_ADD)
  ATOMIC_ADD(base_data + place, value);
#elif defined(SWAP)
  GLOBAL Bits* const target = (GLOBAL Bits*)(base_data + place);
  for (Bits seen = 0, expected = 1; seen != expected;)
    expected = seen, seen = SWAP(target, expected, TO_BITS(COMBINE(FROM_BITS(expected), value)));
#else
  set_base(place, value);
#endif)";

// Defines the macros with which kScatter does a compare-and-swap on the bits of the compute type.
void define_compare_and_swap(Kernel& kernel) {
  const auto define_all = [&](const char* swap, const char* bits, const char* to_bits,
                              const char* from_bits) {
    kernel.define("SWAP", swap)
        .define("Bits", bits)
        .define("TO_BITS", to_bits)
        .define("FROM_BITS", from_bits);
  };
  if (kernel.compute() == DType::float32) {
    define_all("SWAP32", "u32", "as_uint", "as_float");
  } else if (kernel.compute() == DType::float64) {
    define_all("SWAP64", "u64", "as_ulong", "as_double");
  } else {
    define_all("SWAP64", "u64", "(u64)", "(T)");
  }
}

// Stores or combines `values` into the elements of `target` that select(base) names. Atomics need 32 or 64
// bits, so a reduction works on a base of the compute type, which may be a temporary copy of the target.
template <class Select>
void scatter_into(const Tensor& target, const Tensor& values, PointwiseOp combine, Select select) {
  const bool is_plain = combine == PointwiseOp::identity;
  const DType dtype = is_plain ? target.dtype() : compute_type(target.dtype());
  const Tensor base = target.to(dtype);
  const Tensor source = values.to(dtype, false, may_overlap(values, base));
  Selection selection = select(base);
  if (product(selection.shape) == 0) return;
  for (Selection::Index& index : selection.indices) {
    // The kernel must not overwrite its own indices, so they are copied, by way of the CPU.
    if (may_overlap(index.tensor, base)) index.tensor = moved(moved(index.tensor, {}), base.device());
  }
  Kernel kernel(is_plain ? "scatter" : text("scatter_", name_of(combine)), base.device(),
                is_plain ? as_bits(base).dtype() : dtype, product(selection.shape));
  Space space = Space{selection.shape}.with("in", source);
  const std::string find_offset = selection.print_offset(kernel, space, base);
  kernel.writes("base", is_plain ? as_bits(base) : base)
      .reads("in", is_plain ? as_bits(source) : source)
      .space("at", space);
  // If the innermost dimension is long and not indexed, adjacent threads have different destinations.
  const bool may_collide =
      selection.shape.empty() || selection.shape.back() < kMergeGroup || selection.base_strides.back() == 0;
  kernel.define("NEIGHBOURS", may_collide ? kMergeGroup : 1);
  kernel.define("COMBINE(a, b)", is_plain ? "(b)" : print_op(kernel, combine, {"a", "b"}));
  if (combine == PointwiseOp::add && !is_integral(dtype)) kernel.define("ADDS_REALS", 1);
  if (!is_plain) {
    define_compare_and_swap(kernel);
  }
  kernel.launch(text("  const bool is_inside = block * THREADS + THREAD < at_count;\n"
                     "  AT(is_inside ? block * THREADS + THREAD : at_count - 1)\n",
                     find_offset, kScatter),
                ceil_div(space.count(), kThreads));
  if (!is_same(base, target)) copy_elements(target, base);
}

// Whether the device has atomics for the tensor's compute type. has_float64 also stands for 64-bit atomics.
bool has_atomics_for(const Tensor& t) {
  if (settings()->deterministic && !is_integral(t.dtype()))
    return false;  // Their order decides the rounding.
  if (dispatch_state().device.is_fake()) return !is_complex(t.dtype());
  return !is_complex(t.dtype()) && (compute_type(t.dtype()) == DType::float32 ||
                                    gpu_of(dispatch_state().device).driver().properties().has_float64);
}

// Replaces each boolean mask by index tensors that hold the coordinates of its true elements.
TensorList without_masks(const TensorList& indices) {
  TensorList result;
  for (const Tensor& index : indices) {
    const bool is_mask = index.defined() && (index.dtype() == DType::bool_ || index.dtype() == DType::uint8);
    for (const Tensor& t : is_mask ? nonzero(index).unbind(1) : TensorList{index}) result.push_back(t);
  }
  return result;
}

void launch_index_put(const op_index_put_::Args& a) {
  const TensorList indices = without_masks(a.indices);
  Tensor source = a.values.to(a.self.dtype());
  const Shape shape = by_indices(a.self, indices).shape;
  while (source.dim() > shape.size() && source.size(0) == 1) source = source.squeeze(0);
  broadcast_strides(source, shape);  // Raises an Error if the values do not broadcast.
  scatter_into(a.self, source, a.accumulate ? PointwiseOp::add : PointwiseOp::identity,
               [&](const Tensor& base) { return by_indices(base, indices); });
}

void launch_combine_at(const op_combine_at_::Args& a) {
  if (a.index.numel() == 0) return;
  const Tensor index = unsqueeze_if_scalar(a.index);
  const Tensor source = unsqueeze_if_scalar(a.src);
  // The source may be larger than the index, and only its leading corner is used.
  Geometry used(source);
  used.shape = index.shape();
  scatter_into(unsqueeze_if_scalar(a.self), make_view(used), static_cast<PointwiseOp>(a.step),
               [&](const Tensor& base) {
                 return along_dimension(base, wrap_dim(a.dim, base.dim()), index.shape(), index,
                                        index.strides());
               });
}

}  // namespace

void add_indexing(KernelTable& table) {
  const auto gather = [](const auto& a, const Tensor& out) {
    const Tensor base = unsqueeze_if_scalar(a.self);
    const Tensor index = unsqueeze_if_scalar(a.index);
    gather_into(out, base,
                along_dimension(base, wrap_dim(a.dim, base.dim()), index.shape(), index, index.strides()));
  };
  const auto select = [](const auto& a, const Tensor& out) {
    const Tensor base = unsqueeze_if_scalar(a.self);
    const int64_t dim = wrap_dim(a.dim, base.dim());
    const Shape strides = coordinate_strides(base.dim(), dim, unsqueeze_if_scalar(a.index).stride(0));
    gather_into(out, base, along_dimension(base, dim, unsqueeze_if_scalar(out).shape(), a.index, strides));
  };
  for (KernelEntry* added :
       {&table.add<op_gather>(gather), &table.add<op_index_select>(select),
        &table.add<op_index_Tensor>([](const auto& a, const Tensor& out) {
          gather_into(out, a.self, by_indices(a.self, a.indices));
        }),
        &table.add<op_index_put_>([](const auto& a) { launch_index_put(a); },
                                  [](const auto& a) { return !a.accumulate || has_atomics_for(a.self); }),
        &table.add<op_combine_at_>([](const auto& a) { launch_combine_at(a); },
                                   [](const auto& a) {
                                     return static_cast<PointwiseOp>(a.step) == PointwiseOp::identity ||
                                            has_atomics_for(a.self);
                                   })})
    added->takes_any_dtype = true;
}

}  // namespace taper::detail::gpu
