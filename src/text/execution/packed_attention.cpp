// The operator, and the kernels that pass its work on to cpu::attend().
#include "text/execution/packed_attention.h"

#include <algorithm>

#include "backends/cpu/kernels/attention/masks.h"
#include "graph/node_builder.h"

namespace taper::text {
namespace {

// With more queries, it pays to copy the keys out of the pages for the blocked kernel.
constexpr int64_t kMaxQueriesOnPages = 16;

cpu::Heads from_row(const cpu::Heads& heads, int64_t head, int64_t row) {
  return {heads.row(0, head, row), heads.strides};
}

// Attends with the query heads that share some heads of keys. `rows` has the keys from the first visible one
// on.
void attend_to_rows(const Context& context, const AttentionOperands& a, const QueryGroup& group,
                    const KeysAndValues& rows, ItemRange key_heads) {
  const AttentionLayer& layer = a.layer;
  const int64_t sharing = a.heads / layer.cache.heads;
  const int64_t head = key_heads.begin * sharing;
  const StepMask* mask = group.masks.empty() ? nullptr : &group.masks[layer.mask];
  const int64_t first_key = mask ? mask->first_key : 0;
  cpu::Operand operand;
  const bool is_masked = mask && mask->tensor.defined();
  if (is_masked) {
    operand = mask->operand;
    operand.data = operand.at(head * operand.strides[1] + first_key * operand.strides[3]);
  }
  cpu::attend(context, {.batch = 1,
                        .heads = key_heads.size() * sharing,
                        .key_heads = key_heads.size(),
                        .queries = group.rows.size(),
                        .keys = group.keys - first_key,
                        .features = layer.cache.key_features,
                        .value_features = layer.cache.value_features,
                        .query = from_row(a.query, head, group.rows.begin),
                        .key = from_row(rows.keys, key_heads.begin, first_key - rows.first_token),
                        .value = from_row(rows.values, key_heads.begin, first_key - rows.first_token),
                        .out = from_row(a.out, head, group.rows.begin),
                        .mask = is_masked ? &operand : nullptr,
                        .keep = nullptr,
                        .fill = 0,
                        .causal = false,
                        .scale = layer.scale,
                        .safe = true,
                        .may_round = layer.may_round,
                        .cap = layer.cap});
}

// With several sequences, each thread takes whole heads of one, so the threads meet only once.
void attend_uncached(const Context& context, const AttentionOperands& a, std::span<const QueryGroup> groups) {
  const CacheLayer& sizes = a.layer.cache;
  if (groups.size() == 1)
    return attend_to_rows(context, a, groups[0], a.new_rows(groups[0]), {0, sizes.heads});
  constexpr int64_t kUnitsOfThread = 16;
  const int64_t parts =
      std::min(sizes.heads, ceil_div(kUnitsOfThread * context.threads(), std::ssize(groups)));
  int64_t pairs = 0;
  for (const QueryGroup& group : groups) pairs += group.keys * group.keys;
  const int64_t units = std::ssize(groups) * parts;
  const int64_t cost = pairs * a.heads * (sizes.key_features + sizes.value_features + 32) / 8 / units;
  context.parallel_for(units, cost, [&](int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end; ++unit) {
      const QueryGroup& group = groups[unit / parts];
      const int64_t part = unit % parts;
      attend_to_rows(Context::serial(), a, group, a.new_rows(group),
                     {sizes.heads * part / parts, sizes.heads * (part + 1) / parts});
    }
  });
}

// For a prompt, or a long part of one.
void attend_to_copy(const Context& context, const AttentionOperands& a, const QueryGroup& group) {
  const CacheLayer& cache = a.layer.cache;
  const bool is_cross = a.layer.kind == AttentionLayer::Kind::cross;
  const ItemRange added{is_cross ? group.keys : group.keys - group.rows.size(), group.keys};
  const ItemRange visible{is_cross ? 0 : group.masks[a.layer.mask].first_key, group.keys};
  const int64_t copied = visible.begin < added.begin ? visible.size() : 0;
  const Scratch<float> keys(cache.heads * copied * cache.key_features);
  const Scratch<float> values(cache.heads * copied * cache.value_features);
  const KeysAndValues copy{{keys.data(), {0, copied * cache.key_features, cache.key_features}},
                           {values.data(), {0, copied * cache.value_features, cache.value_features}},
                           visible.begin};
  const int64_t first_page = (copied > 0 ? visible.begin : added.begin) / kPageTokens;
  const int64_t pages = ceil_div(group.keys, kPageTokens) - first_page;
  context.parallel_for(cache.heads * pages, cache.head_words() / 2, [&](int64_t begin, int64_t end) {
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t start = (first_page + unit % pages) * kPageTokens;
      const auto in_page = [&](ItemRange tokens) {
        return ItemRange{std::max(tokens.begin, start), std::min(tokens.end, start + kPageTokens)};
      };
      write_pages(*group.pages, cache, unit / pages, in_page(added), a.new_rows(group));
      if (copied > 0) read_pages(*group.pages, cache, unit / pages, in_page(visible), copy);
    }
  });
  attend_to_rows(context, a, group, copied > 0 ? copy : a.new_rows(group), {0, cache.heads});
}

struct PackedAttentionArgs : AnyArgs {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const Tensor& step;
  int64_t layer;
  int64_t value_features;
};

// The result has each token's heads side by side, so that joining them needs no copy.
Spec describe_packed_attention(const AnyArgs& args) {
  const auto& a = static_cast<const PackedAttentionArgs&>(args);
  Shape shape = a.query.shape();
  shape.back() = a.value_features;
  Shape order = row_major_order(shape.size());
  std::swap(order[shape.size() - 3], order[shape.size() - 2]);
  return {shape, DType::float32, dense_strides(shape, order)};
}

void run_packed_attention(const Context& context, const AnyArgs& args, const Tensor& out) {
  const auto& a = static_cast<const PackedAttentionArgs&>(args);
  const AttentionStep& step = *pointer<const AttentionStep>(a.step);
  const AttentionLayer& layer = step.layers[a.layer];
  const bool is_cross = layer.kind == AttentionLayer::Kind::cross;
  // The sizes were taken from the example, which a damaged file may contradict.
  const int64_t rows = step.sequences.back().rows.end;
  const auto has_sizes = [&](const Tensor& t, int64_t heads, int64_t features) {
    return t.dtype() == DType::float32 && t.dim() >= 3 && t.size(-3) == heads && t.size(-2) == rows &&
           t.size(-1) == features && t.numel() == heads * rows * features;
  };
  const int64_t heads = a.query.size(-3);
  const CacheLayer& cache = layer.cache;
  const auto has_heads = [&](const QueryGroup& group) {
    const Tensor& mask = group.masks[layer.mask].tensor;
    return !mask.defined() || mask.dim() < 3 || mask.size(-3) == 1 || mask.size(-3) == heads;
  };
  check(heads % cache.heads == 0 && has_sizes(a.query, heads, cache.key_features) &&
            (is_cross || (has_sizes(a.key, cache.heads, cache.key_features) &&
                          has_sizes(a.value, cache.heads, cache.value_features) &&
                          std::ranges::all_of(step.sequences, has_heads))),
        "the operands do not have the sizes that the example gave");

  const std::array dense{with_dense_features(a.query), with_dense_features(is_cross ? a.query : a.key),
                         with_dense_features(is_cross ? a.query : a.value)};
  const AttentionOperands operands{
    layer, heads, heads_in(dense[0]), heads_in(dense[1]), heads_in(dense[2]), heads_in(out)};
  if (layer.kind == AttentionLayer::Kind::uncached) return attend_uncached(context, operands, step.sequences);
  SmallVector<const QueryGroup*> short_groups;
  for (const QueryGroup& group : is_cross ? step.sources : step.sequences) {
    if (group.rows.size() <= kMaxQueriesOnPages)
      short_groups.push_back(&group);
    else
      attend_to_copy(context, operands, group);
  }
  if (!short_groups.empty()) attend_to_pages(context, operands, {short_groups.begin(), short_groups.end()});
}

void unbox_packed_attention(const Value* v, FunctionRef<void(const AnyArgs&)> body) {
  const auto& query = v[0].get<Tensor>();
  body(PackedAttentionArgs{{is_meta(query)},
                           query,
                           v[1].as<Tensor>(),
                           v[2].as<Tensor>(),
                           v[3].get<Tensor>(),
                           v[4].as<int64_t>(),
                           v[5].as<int64_t>()});
}

constexpr Parameter plain_parameter(std::string_view name, Type type, bool optional = false) {
  return {name, type, optional, false, false, false, 0, nullptr};
}

constexpr std::array kPackedAttentionParameters{
  plain_parameter("query", Type::tensor),       plain_parameter("key", Type::tensor, true),
  plain_parameter("value", Type::tensor, true), plain_parameter("step", Type::tensor),
  plain_parameter("layer", Type::int_),         plain_parameter("value_features", Type::int_)};
constexpr Rules<Tensor> kPackedAttentionRules{
  {.has_kernel = true}, describe_packed_attention, run_packed_attention};
constexpr Op kPackedAttention{"taper::packed_attention",
                              "taper::packed_attention(Tensor query, Tensor? key, Tensor? value, Tensor "
                              "step, int layer, int value_features) -> Tensor",
                              kPackedAttentionParameters,
                              Returns::tensor,
                              &kPackedAttentionRules,
                              unbox_packed_attention,
                              nullptr};

}  // namespace

StepMask::StepMask(const Tensor& rows, ItemRange queries) : tensor(rows) {
  if (!rows.defined()) return;
  const int64_t heads = rows.dim() >= 3 ? rows.size(-3) : 1;
  operand = {address(rows), rows.dtype(), broadcast_strides(rows, {1, heads, queries.size(), queries.end})};
  if (heads == 1) operand.strides[1] = 0;
  cpu::Attention scanned{};
  scanned.queries = queries.size();
  scanned.keys = queries.end;
  scanned.mask = &operand;
  cpu::MaskScanner scanner(scanned);
  const cpu::VisibleKeys first = scanner.find_visible(0, 0, 0);
  first_key = first.begin;
  bool is_needed = false;
  const int64_t distinct_queries = scanner.is_same_for_all_queries() ? 1 : queries.size();
  for (int64_t head = 0; head < heads; ++head) {
    for (int64_t query = 0; query < distinct_queries; ++query) {
      const cpu::VisibleKeys& visible = scanner.find_visible(0, head, query);
      first_key = std::min(first_key, visible.begin);
      is_needed =
          is_needed || !visible.is_unmasked || visible.begin != first.begin || visible.end != queries.end;
    }
  }
  // The new keys are written where they are read.
  is_needed = is_needed || first_key > queries.begin;
  first_key = std::min(first_key, queries.begin);
  if (!is_needed) tensor = Tensor();
}

Tensor step_tensor(const AttentionStep& step) {
  return from_blob(const_cast<AttentionStep*>(&step), {sizeof(AttentionStep)}, DType::uint8);
}

void make_packed_attention(Node& node, const Tensor& step, int64_t layer, const Tensor& key,
                           const Tensor& value) {
  node.inputs = {self_of(node), key, value, step, layer, node.result().size(-1)};
  node.op = &kPackedAttention;
}

cpu::Heads heads_in(const Tensor& t) { return {pointer<float>(t), {0, t.stride(-3), t.stride(-2)}}; }

Tensor with_dense_features(const Tensor& t) {
  return t.stride(-1) == 1 || t.size(-1) == 1 ? t : t.contiguous();
}

}  // namespace taper::text
