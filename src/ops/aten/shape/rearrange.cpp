// Copies that repeat, reverse, pad or mask their input.
#include "ops/support/define.h"

namespace taper::detail {
namespace {

enum class PadMode : uint8_t { reflect, replicate, circular };

// Pads with the tensor's own elements, by one index_select for each padded dimension. `padding` holds a pair
// (before, after) for each of the last `dims` dimensions, starting from the very last. A negative amount
// crops.
Tensor pad_by_indexing(const Tensor& t, const SizeList& padding, int64_t dims, PadMode mode) {
  check(padding.size() == 2 * dims, "the padding must have {} entries, but is {}", 2 * dims,
        examples(padding));
  check_rank(t, dims + 1, dims + 2);
  Tensor result = t;
  for (int64_t i = 0; i < dims; ++i) {
    const int64_t dim = t.dim() - 1 - i;
    const Size size = size_of(t, dim);
    const Size before = padding[2 * i];
    const Size after = padding[2 * i + 1];
    // A reflection does not repeat the edge, and circular padding may wrap around only once.
    const int64_t widest = std::max(before.example_(), after.example_());
    const int64_t limit = mode == PadMode::circular ? size.example_() : size.example_() - 1;
    const bool is_in_reach = mode == PadMode::replicate || widest <= limit;
    check(size.example_() > 0 && is_in_reach && (size + before + after).example_() > 0,
          "padding {} does not suit dimension {} of shape {}", examples(padding), dim, t.shape());
    // Each output's position in the input, which is out of range for the padding.
    const Tensor position = arange(size + before + after) - before;
    // Circular padding repeats only the part that negative padding did not crop.
    const Size cut = max_size(before * -1, 0);
    const Size kept = size - cut + min_size(after, 0);
    check(mode != PadMode::circular || kept.example_() > 0, "padding {} leaves nothing to repeat",
          examples(padding));
    const Size last = size - 1;
    Tensor index;
    if (mode == PadMode::reflect) index = last - abs(last - abs(position));
    if (mode == PadMode::circular) index = remainder(position - cut, kept) + cut;
    if (mode == PadMode::replicate) index = clamp(position, 0, last);
    result = result.index_select(dim, index);
  }
  return result;
}

// How far each column lies to the right of the diagonal.
Tensor distance_from_diagonal(const Tensor& t) {
  check_rank(t, 2, kMaxRank);
  return arange(size_of(t, -1)) - arange(size_of(t, -2)).unsqueeze(1);
}

Spec triangle_spec(const Tensor& t) {
  check_rank(t, 2, kMaxRank);
  return {t.shape(), t.dtype()};
}

// The kernel of tril and triu. It copies each row on one side of column `row + edge`, and zeroes the other
// side.
void copy_triangle(const Context& c, const Tensor& t, int64_t edge, bool lower, const Tensor& out) {
  const Tensor in = as_dense(t, t.dtype());
  const int64_t rows = t.size(-2);
  const int64_t columns = t.size(-1);
  const int64_t size = itemsize(t.dtype());
  edge = std::clamp(edge, -rows - 1, columns) + (lower ? 1 : 0);
  c.parallel_for(t.numel() / columns, columns, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      // `left` and `right` are the byte counts of the row's two sides, and `kept` is where the copied side
      // starts.
      const int64_t left = std::clamp<int64_t>(i % rows + edge, 0, columns) * size;
      const int64_t right = columns * size - left;
      const int64_t kept = i * columns * size + (lower ? 0 : left);
      std::copy_n(pointer(in) + kept, lower ? left : right, pointer(out) + kept);
      std::fill_n(pointer(out) + kept + (lower ? left : -left), lower ? right : left, std::byte{0});
    }
  });
}

}  // namespace

TAPER_OP(flip, "aten::flip(Tensor self, int[] dims) -> Tensor"){
  .meta =
      [](const Args& a) {
        const DimSet distinct(a.dims, a.self.dim());  // Refuses a repeated dimension.
        return like_spec(a.self, a.self.dtype());
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        const DimSet flipped(a.dims, a.self.dim());
        // Copy from the far end of each flipped dimension, with a negative stride.
        cpu::Operand from = operand(a.self);
        for (int64_t d = 0; d < out.dim(); ++d) {
          if (!flipped.has(d)) continue;
          from.data = from.at((out.shape()[d] - 1) * from.strides[d]);
          from.strides[d] *= -1;
        }
        cpu::copy(c, out.shape(), operand(out), from);
      },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return b.grad.flip(a.dims); }},
};

TAPER_OP(roll, "aten::roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (a.dims.empty()) return roll(a.self.flatten(), a.shifts, {0}).view_as(a.self);
        check(a.shifts.size() == a.dims.size(), "shifts {} and dims {} differ in length", examples(a.shifts),
              a.dims);
        Tensor result = a.self;
        for (int64_t i = 0; i < a.dims.size(); ++i) {
          const Size size = size_of(a.self, a.dims[i]);
          const Size cut = size - a.shifts[i] % max_size(size, 1);
          result = cat({result.slice(a.dims[i], cut), result.slice(a.dims[i], 0, cut)}, a.dims[i]);
        }
        return result;
      },
};

TAPER_OP(repeat, "aten::repeat(Tensor self, SymInt[] repeats) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t added = a.repeats.size() - a.self.dim();
        check(added >= 0 && std::ranges::all_of(a.repeats, [](Size count) { return count.example_() >= 0; }),
              "repeats {} do not suit shape {}", examples(a.repeats), a.self.shape());
        const SizeList sizes = SizeList::filled(added, 1) + sizes_of(a.self);
        // Put a dimension of size 1 before each dimension, expand it to the repeat count, and merge the two.
        SizeList interleaved;
        SizeList expanded;
        SizeList merged;
        for (int64_t d = 0; d < sizes.size(); ++d) {
          interleaved = interleaved + SizeList{1, sizes[d]};
          expanded = expanded + SizeList{a.repeats[d], sizes[d]};
          merged.push_back(a.repeats[d] * sizes[d]);
        }
        return a.self.view(interleaved).expand(expanded).clone(kContiguous).view(merged);
      },
};

TAPER_OP(tile, "aten::tile(Tensor self, SymInt[] dims) -> Tensor"){
  .ref =
      [](const Args& a) { return a.self.repeat(SizeList::filled(a.self.dim() - a.dims.size(), 1) + a.dims); },
};

TAPER_OP(repeat_interleave_self_int,
         "aten::repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *, SymInt? "
         "output_size=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor x = a.dim ? a.self : a.self.flatten();
        check_rank(x, 1, kMaxRank);
        const int64_t dim = wrap_dim(a.dim.value_or(0), x.dim());
        check(a.repeats.example_() >= 0, "the number of repeats is negative: {}", a.repeats.example_());
        SizeList sizes = SizeList::filled(x.dim(), -1);
        sizes.insert(dim + 1, a.repeats);
        return x.unsqueeze(dim + 1).expand(sizes).clone(kContiguous).flatten(dim, dim + 1);
      },
};

TAPER_OP(repeat_interleave_self_Tensor,
         "aten::repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *, SymInt? "
         "output_size=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Tensor x = a.dim ? a.self : a.self.flatten();
        const int64_t dim = a.dim.value_or(0);
        return x.index_select(dim, repeat_interleave(a.repeats.expand({size_of(x, dim)}), a.output_size));
      },
};

TAPER_OP(repeat_interleave_Tensor,
         "aten::repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.repeats, 1, 1, "repeats");
        check(a.repeats.dtype() == DType::int64 || a.repeats.dtype() == DType::int32,
              "repeats must be int64 or int32, not {}", a.repeats.dtype());
        // The upper bound keeps the int64 sum from overflowing.
        _assert_async(all(a.repeats >= 0) & (sum(a.repeats, DType::float64) < 0x1p62),
                      "the number of repeats is negative or too large");
        const Size total = a.output_size ? *a.output_size : as_size(sum(a.repeats).item());
        _assert_async(sum(a.repeats) == total, "the repeats do not add up to output_size");
        return searchsorted(cumsum(a.repeats, 0), arange(total), a.repeats.dtype() == DType::int32, true);
      },
};

TAPER_OP(constant_pad_nd, "aten::constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor"){
  .meta =
      [](const Args& a) {
        const Shape pad = values(a.pad);
        check(pad.size() % 2 == 0 && pad.size() / 2 <= a.self.dim(), "padding {} does not suit shape {}", pad,
              a.self.shape());
        check_fits(a.value, a.self.dtype());
        Shape shape = a.self.shape();
        for (int64_t i = 0; i < pad.size(); i += 2) {
          int64_t& size = shape[shape.size() - 1 - i / 2];
          check(checked_add(checked_add(size, std::min<int64_t>(pad[i], 0)),
                            std::min<int64_t>(pad[i + 1], 0)) >= 0,
                "padding {} cuts off more than shape {} has", pad, a.self.shape());
          size = checked_add(checked_add(size, pad[i]), pad[i + 1]);
        }
        return image_spec(shape, a.self);
      },
  .cpu =
      [](const Context& c, const Args& a, const Tensor& out) {
        // For each padded dimension, fill the two borders, and then narrow both tensors to what is left.
        Tensor from = a.self;
        Tensor inside = out;
        const Tensor value = as_dense(wrap(a.value), out.dtype());
        for (int64_t i = 0; i < a.pad.size(); i += 2) {
          const int64_t dim = out.dim() - 1 - i / 2;
          const int64_t before = a.pad[i].value();
          from = from.slice(dim, std::max<int64_t>(-before, 0),
                            from.size(dim) + std::min<int64_t>(a.pad[i + 1].value(), 0));
          const int64_t start = std::max<int64_t>(before, 0);
          copy_into(c, inside.slice(dim, 0, start), value);
          copy_into(c, inside.slice(dim, start + from.size(dim)), value);
          inside = inside.narrow(dim, start, from.size(dim));
        }
        copy_into(c, inside, from);
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) {
            SizeList negated = a.pad;
            for (Size& amount : negated) amount = amount * -1;
            return constant_pad_nd(b.grad, negated);
          }},
};

TAPER_OP(reflection_pad1d, "aten::reflection_pad1d(Tensor self, SymInt[2] padding) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return pad_by_indexing(a.self, a.padding, 1, PadMode::reflect); },
};

TAPER_OP(reflection_pad2d, "aten::reflection_pad2d(Tensor self, SymInt[4] padding) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return pad_by_indexing(a.self, a.padding, 2, PadMode::reflect); },
};

TAPER_OP(reflection_pad3d, "aten::reflection_pad3d(Tensor self, SymInt[6] padding) -> Tensor"){
  .ref = [](const Args& a) { return pad_by_indexing(a.self, a.padding, 3, PadMode::reflect); }};
TAPER_OP(replication_pad1d, "aten::replication_pad1d(Tensor self, SymInt[2] padding) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return pad_by_indexing(a.self, a.padding, 1, PadMode::replicate); },
};

TAPER_OP(replication_pad2d, "aten::replication_pad2d(Tensor self, SymInt[4] padding) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return pad_by_indexing(a.self, a.padding, 2, PadMode::replicate); },
};

TAPER_OP(replication_pad3d, "aten::replication_pad3d(Tensor self, SymInt[6] padding) -> Tensor"){
  .tags = Tag::autocast_float,
  .ref = [](const Args& a) { return pad_by_indexing(a.self, a.padding, 3, PadMode::replicate); },
};

TAPER_OP(pad, "aten::pad(Tensor self, SymInt[] pad, str mode=\"constant\", float? value=None) -> Tensor"){
  .ref =
      [](const Args& a) {
        if (a.mode == "constant") return constant_pad_nd(a.self, a.pad, a.value.value_or(0));
        check(a.mode == "reflect" || a.mode == "replicate" || a.mode == "circular",
              "mode must be 'constant', 'reflect', 'replicate' or 'circular', not '{}'", a.mode);
        check(a.value.value_or(0) == 0, "mode '{}' takes no value", a.mode);
        // Call the specific operators where autocast has a rule for them.
        const int64_t dims = a.pad.size() / 2;
        if (a.pad.size() % 2 == 0 && a.self.dim() > dims && a.self.dim() <= dims + 2) {
          if (a.mode == "reflect" && dims == 1) return reflection_pad1d(a.self, a.pad);
          if (a.mode == "reflect" && dims == 2) return reflection_pad2d(a.self, a.pad);
          if (a.mode == "replicate" && dims == 1) return replication_pad1d(a.self, a.pad);
          if (a.mode == "replicate" && dims == 2) return replication_pad2d(a.self, a.pad);
          if (a.mode == "replicate" && dims == 3) return replication_pad3d(a.self, a.pad);
        }
        if (a.mode == "reflect") return pad_by_indexing(a.self, a.pad, dims, PadMode::reflect);
        if (a.mode == "circular") return pad_by_indexing(a.self, a.pad, dims, PadMode::circular);
        return pad_by_indexing(a.self, a.pad, dims, PadMode::replicate);
      },
};

TAPER_OP(tril, "aten::tril(Tensor self, SymInt diagonal=0) -> Tensor"){
  .meta = [](const Args& a) { return triangle_spec(a.self); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { copy_triangle(c, a.self, a.diagonal.value(), true, out); },
  .ref =
      [](const Args& a) {
        return masked_fill(a.self.contiguous(), distance_from_diagonal(a.self) > a.diagonal, 0);
      },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return tril(b.grad, a.diagonal); }},
};

TAPER_OP(triu, "aten::triu(Tensor self, SymInt diagonal=0) -> Tensor"){
  .meta = [](const Args& a) { return triangle_spec(a.self); },
  .cpu = [](const Context& c, const Args& a,
            const Tensor& out) { copy_triangle(c, a.self, a.diagonal.value(), false, out); },
  .ref =
      [](const Args& a) {
        return masked_fill(a.self.contiguous(), distance_from_diagonal(a.self) < a.diagonal, 0);
      },
  .vjp = {Arg::self, kNothing, [](const Args& a, const Back& b) { return triu(b.grad, a.diagonal); }},
};

TAPER_OP(diag_embed, "aten::diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor"){
  .ref =
      [](const Args& a) {
        const Size side = size_of(a.self, -1) + std::abs(a.offset);
        const Tensor result =
            a.self.new_zeros(sizes_of(a.self).slice(0, a.self.dim() - 1) + SizeList{side, side});
        result.diagonal(a.offset, -2, -1).copy_(a.self);
        return result.movedim({-2, -1}, {a.dim1, a.dim2}).contiguous();
      },
  .vjp = {Arg::self, kNothing,
          [](const Args& a, const Back& b) { return b.grad.diagonal(a.offset, a.dim1, a.dim2); }},
};

TAPER_OP(diag, "aten::diag(Tensor self, int diagonal=0) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 2);
        return a.self.dim() == 1 ? diag_embed(a.self, a.diagonal)
                                 : a.self.diagonal(a.diagonal).clone(kContiguous);
      },
};

TAPER_OP(pixel_shuffle, "aten::pixel_shuffle(Tensor self, int upscale_factor) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t r = a.upscale_factor;
        check_rank(a.self, 3, kMaxRank);
        check(r > 0 && a.self.size(-3) % checked_mul(r, r) == 0,
              "{} channels cannot be shuffled by a factor of {}", a.self.size(-3), r);
        const Tensor blocks = a.self.unflatten(-3, {size_of(a.self, -3) / (r * r), r, r});  // [c, r, r, h, w]
        return blocks.movedim({-4, -3}, {-3, -1}).clone(kContiguous).flatten(-4, -3).flatten(-2, -1);
      },
};

TAPER_OP(pixel_unshuffle, "aten::pixel_unshuffle(Tensor self, int downscale_factor) -> Tensor"){
  .ref =
      [](const Args& a) {
        const int64_t r = a.downscale_factor;
        check_rank(a.self, 3, kMaxRank);
        check(r > 0 && a.self.size(-2) % r == 0 && a.self.size(-1) % r == 0,
              "shape {} cannot be unshuffled by a factor of {}", a.self.shape(), r);
        const Tensor blocks = a.self.unflatten(-1, {size_of(a.self, -1) / r, r})
                                  .unflatten(-3, {size_of(a.self, -2) / r, r});  // [c, h, r, w, r]
        return blocks.movedim({-3, -1}, {-4, -3}).clone(kContiguous).flatten(-5, -3);
      },
};

TAPER_OP(channel_shuffle, "aten::channel_shuffle(Tensor self, SymInt groups) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 3, kMaxRank);
        return a.self.unflatten(1, {a.groups, size_of(a.self, 1) / a.groups})
            .transpose(1, 2)
            .clone(kContiguous)
            .flatten(1, 2);
      },
};

TAPER_OP(fliplr,
         "aten::fliplr(Tensor self) -> Tensor"){.ref = [](const Args& a) { return flip(a.self, {1}); }};
TAPER_OP(flipud, "aten::flipud(Tensor self) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, kMaxRank);
        return flip(a.self, {0});
      },
};

TAPER_OP(rot90, "aten::rot90(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor"){
  .ref =
      [](const Args& a) {
        check(a.dims.size() == 2, "a rotation needs 2 dimensions, not {}", a.dims);
        const DimSet distinct(a.dims, a.self.dim());  // Refuses a repeated dimension.
        const int64_t turns = floor_mod(a.k, 4);
        if (turns % 2 == 0) return turns == 0 ? a.self.clone() : flip(a.self, a.dims);
        return flip(a.self, {a.dims[turns == 1 ? 1 : 0]}).transpose(a.dims[0], a.dims[1]);
      },
};

TAPER_OP(reflection_pad1d_backward,
         "aten::reflection_pad1d_backward(Tensor grad_output, Tensor self, SymInt[2] padding) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return reflection_pad1d(x[0], a.padding); }, {a.self},
                         a.grad_output)[0];
      },
};

TAPER_OP(reflection_pad2d_backward,
         "aten::reflection_pad2d_backward(Tensor grad_output, Tensor self, SymInt[4] padding) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return reflection_pad2d(x[0], a.padding); }, {a.self},
                         a.grad_output)[0];
      },
};

TAPER_OP(reflection_pad3d_backward,
         "aten::reflection_pad3d_backward(Tensor grad_output, Tensor self, SymInt[6] padding) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return reflection_pad3d(x[0], a.padding); }, {a.self},
                         a.grad_output)[0];
      },
};

TAPER_OP(replication_pad1d_backward,
         "aten::replication_pad1d_backward(Tensor grad_output, Tensor self, SymInt[2] padding) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return replication_pad1d(x[0], a.padding); }, {a.self},
                         a.grad_output)[0];
      },
};

TAPER_OP(replication_pad2d_backward,
         "aten::replication_pad2d_backward(Tensor grad_output, Tensor self, SymInt[4] padding) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return replication_pad2d(x[0], a.padding); }, {a.self},
                         a.grad_output)[0];
      },
};

TAPER_OP(replication_pad3d_backward,
         "aten::replication_pad3d_backward(Tensor grad_output, Tensor self, SymInt[6] padding) -> Tensor"){
  .ref =
      [](const Args& a) {
        return pull_back([&](const TensorList& x) { return replication_pad3d(x[0], a.padding); }, {a.self},
                         a.grad_output)[0];
      },
};

TAPER_OP(diagflat, "aten::diagflat(Tensor self, int offset=0) -> Tensor"){
  .ref = [](const Args& a) { return diag_embed(a.self.flatten(), a.offset); }};
TAPER_OP(_pad_circular, "aten::_pad_circular(Tensor self, SymInt[] pad) -> Tensor"){
  .ref = [](const Args& a) { return pad_by_indexing(a.self, a.pad, a.pad.size() / 2, PadMode::circular); }};

TAPER_OP(combinations, "aten::combinations(Tensor self, int r=2, bool with_replacement=False) -> Tensor"){
  .ref =
      [](const Args& a) {
        check_rank(a.self, 1, 1);
        check(a.r >= 0 && a.r <= kMaxRank, "r must be from 0 to {}, not {}", kMaxRank, a.r);
        if (a.r == 0) return a.self.slice(0, 0, 0).clone();
        // Each row of `chosen` is a partial combination. A step extends it by every index that may follow its
        // last.
        const Tensor indices = arange(size_of(a.self, 0));
        Tensor chosen = indices.unsqueeze(1);
        for (int64_t i = 1; i < a.r; ++i) {
          const Tensor pairs = nonzero(indices >= chosen.slice(1, -1) + (a.with_replacement ? 0 : 1));
          chosen = cat({chosen.index_select(0, pairs.select(1, 0)), pairs.slice(1, 1)}, 1);
        }
        return index(a.self, {chosen});
      },
};

}  // namespace taper::detail
