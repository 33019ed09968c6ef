// Gathers and scatters. An index out of range is reported, and touches no memory.
#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

// Lanes look for their destination among this many neighbours.
constexpr int64_t kNeighbours = 32;

// The elements of a base that indices name, over the positions of `shape`.
struct Selection {
  struct Index {
    Tensor tensor;
    Shape strides;
    int64_t dim;
  };

  // The kernel's body starts with what this returns, which sets `place` to an offset in the base, or to -1.
  std::string locate(Kernel& kernel, Space& space, const Tensor& base) const {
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
               from_end ? text(" + (given < 0 ? ", name, "_size : 0)") : "",
               ";\n    if (i < 0 || i >= ", name, "_size) OUT_OF_RANGE(given, ", name, "_dim, ", name,
               "_size), place = -1;\n", "    if (place >= 0) place += (I)i * ", name, "_stride;\n  }\n");
    }
    return statements;
  }

  Shape shape, base_strides;
  std::vector<Index> indices;
  bool from_end;
};

Selection along_dimension(const Tensor& base, int64_t dim, const Shape& shape, const Tensor& index,
                          const Shape& strides) {
  Selection selection{shape, base.strides(), {{index, strides, dim}}, false};
  selection.base_strides[dim] = 0;
  return selection;
}

// As in NumPy, the indices' common shape stands in their place if they are adjacent, and otherwise first.
Selection by_indices(const Tensor& base, const TensorList& indices) {
  Selection selection{{}, {}, {}, true};
  Shape common;
  int64_t place = -1;
  for (int64_t d = 0; d < base.dim(); ++d) {
    if (d < std::ssize(indices) && indices[d].defined()) {
      common = broadcast_shapes(common, indices[d].shape());
      place = place < 0 || place == selection.shape.size() ? selection.shape.size() : 0;
      selection.indices.push_back({indices[d], {}, d});
    } else {
      selection.shape.push_back(base.size(d));
      selection.base_strides.push_back(base.stride(d));
    }
  }
  const auto around = [&](const Shape& others, const Shape& middle) {
    return others.slice(0, place) + middle + others.slice(place, others.size());
  };
  for (Selection::Index& index : selection.indices)
    index.strides = around(Shape::filled(selection.shape.size(), 0), broadcast_strides(index.tensor, common));
  selection.base_strides = around(selection.base_strides, Shape::filled(common.size(), 0));
  selection.shape = around(selection.shape, common);
  return selection;
}

void gather_into(const Tensor& out, const Tensor& base, const Selection& selection) {
  Kernel kernel("gather", out.device(), as_bits(out).dtype(), out.numel());
  Space space = Space{selection.shape}.with("out", out);
  const std::string start = selection.locate(kernel, space, base);
  kernel.writes("out", as_bits(out)).reads("base", as_bits(base));
  kernel.for_each(space, start + "  const T none = {0};\n  set_out(out_at, place < 0 ? none : base(place));");
}

// The first of the neighbours with one destination combines their values in order, and then makes one atomic
// update for all. For plain writes the last of them wins.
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

template <class Select>
void scatter_into(const Tensor& target, const Tensor& values, PointwiseOp combine, Select select) {
  const bool is_plain = combine == PointwiseOp::identity;
  const DType dtype = is_plain ? target.dtype() : compute_type(target.dtype());
  const Tensor base = target.to(dtype);
  const Tensor source = values.to(dtype, false, may_overlap(values, base));
  Selection selection = select(base);
  if (product(selection.shape) == 0) return;
  for (Selection::Index& index : selection.indices) {
    if (may_overlap(index.tensor, base)) index.tensor = moved(moved(index.tensor, {}), base.device());
  }
  Kernel kernel(is_plain ? "scatter" : text("scatter_", name_of(combine)), base.device(),
                is_plain ? as_bits(base).dtype() : dtype, product(selection.shape));
  Space space = Space{selection.shape}.with("in", source);
  const std::string start = selection.locate(kernel, space, base);
  kernel.writes("base", is_plain ? as_bits(base) : base)
      .reads("in", is_plain ? as_bits(source) : source)
      .space("at", space);
  // Along a run that goes by position, neighbours never meet.
  const bool may_meet =
      selection.shape.empty() || selection.shape.back() < kNeighbours || selection.base_strides.back() == 0;
  kernel.define("NEIGHBOURS", may_meet ? kNeighbours : 1);
  kernel.define("COMBINE(a, b)", is_plain ? "(b)" : print_step(kernel, combine, {"a", "b"}));
  if (combine == PointwiseOp::add && !is_integral(dtype)) kernel.define("ADDS_REALS", 1);
  if (!is_plain) {
    const bool is_float = dtype == DType::float32;
    kernel.define("SWAP", is_float ? "SWAP32" : "SWAP64").define("Bits", is_float ? "u32" : "u64");
    kernel.define("TO_BITS", is_float ? "as_uint" : dtype == DType::float64 ? "as_ulong" : "(u64)");
    kernel.define("FROM_BITS", is_float ? "as_float" : dtype == DType::float64 ? "as_double" : "(T)");
  }
  kernel.launch(text("  const bool is_inside = block * THREADS + THREAD < at_count;\n"
                     "  AT(is_inside ? block * THREADS + THREAD : at_count - 1)\n",
                     start, kScatter),
                ceil_div(space.count(), kThreads));
  if (!is_same(base, target)) copy_elements(target, base);
}

bool can_combine(const Tensor& t) {
  return !is_complex(t.dtype()) && (compute_type(t.dtype()) == DType::float32 ||
                                    gpu_of(dispatch_state().device).driver().properties().has_float64);
}

// A mask stands for the coordinates of its true elements.
TensorList without_masks(const TensorList& indices) {
  TensorList result;
  for (const Tensor& index : indices) {
    const bool is_mask = index.defined() && (index.dtype() == DType::bool_ || index.dtype() == DType::uint8);
    for (const Tensor& t : is_mask ? nonzero(index).unbind(1) : TensorList{index}) result.push_back(t);
  }
  return result;
}

void put(const op_index_put_::Args& a) {
  const TensorList indices = without_masks(a.indices);
  Tensor source = a.values.to(a.self.dtype());
  const Shape shape = by_indices(a.self, indices).shape;
  while (source.dim() > shape.size() && source.size(0) == 1) source = source.squeeze(0);
  broadcast_strides(source, shape);
  scatter_into(a.self, source, a.accumulate ? PointwiseOp::add : PointwiseOp::identity,
               [&](const Tensor& base) { return by_indices(base, indices); });
}

void combine_at(const op_combine_at_::Args& a) {
  if (a.index.numel() == 0) return;
  const Tensor index = with_a_dimension(a.index);
  const Tensor source = with_a_dimension(a.src);
  Geometry used(source);
  used.shape = index.shape();
  scatter_into(
      with_a_dimension(a.self), make_view(used), static_cast<PointwiseOp>(a.step), [&](const Tensor& base) {
        return along_dimension(base, wrap_dim(a.dim, base.dim()), index.shape(), index, index.strides());
      });
}

}  // namespace

void add_indexing(KernelTable& table) {
  const auto gather = [](const auto& a, const Tensor& out) {
    const Tensor base = with_a_dimension(a.self);
    const Tensor index = with_a_dimension(a.index);
    gather_into(out, base,
                along_dimension(base, wrap_dim(a.dim, base.dim()), index.shape(), index, index.strides()));
  };
  const auto select = [](const auto& a, const Tensor& out) {
    const Tensor base = with_a_dimension(a.self);
    const int64_t dim = wrap_dim(a.dim, base.dim());
    const Shape strides = coordinate(base.dim(), dim, with_a_dimension(a.index).stride(0));
    gather_into(out, base, along_dimension(base, dim, with_a_dimension(out).shape(), a.index, strides));
  };
  for (Implementation* added :
       {&table.add<op_gather>(gather), &table.add<op_index_select>(select),
        &table.add<op_index_Tensor>([](const auto& a, const Tensor& out) {
          gather_into(out, a.self, by_indices(a.self, a.indices));
        }),
        &table.add<op_index_put_>([](const auto& a) { put(a); },
                                  [](const auto& a) { return !a.accumulate || can_combine(a.self); }),
        &table.add<op_combine_at_>([](const auto& a) { combine_at(a); },
                                   [](const auto& a) {
                                     return static_cast<PointwiseOp>(a.step) == PointwiseOp::identity ||
                                            can_combine(a.self);
                                   })})
    added->only_moves = true;
}

}  // namespace taper::detail::gpu
