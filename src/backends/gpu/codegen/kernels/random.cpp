// Kernels for random numbers. Each call draws one 64-bit key from the CPU's generator, and each element is a
// hash of that key and the element's index. So threads share no state.
#include <cmath>

#include "backends/gpu/codegen/kernels/table.h"
#include "core/random.h"

namespace taper::detail::gpu {
namespace {

// The hash is SplitMix64. Each element has two draws, numbered 0 and 1. BITS(n) is a draw's 64 bits, and
// UNIFORM(n, digits) is a number in [0, 1) with that many binary digits.
constexpr std::string_view kRandomBits = R"(FUNCTION u64 draw(u64 key, u64 n) {
  u64 x = key + n * 0x9e3779b97f4a7c15UL;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9UL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebUL;
  return x ^ x >> 31;
}
#define BITS(n) draw((u64)key, 2 * (u64)index + n)
#define UNIFORM(n, digits) ((T)(BITS(n) >> (64 - (digits))) / (T)((u64)1 << (digits)))
#define DIGITS (sizeof(T) == 4 ? 24 : 53)
)";

// A replayed graph would reuse the key, so drawing one counts as host work.
int64_t draw_key(const std::optional<Generator>& generator) {
  note_host_work();
  return static_cast<int64_t>(Draws(generator).bits());
}

// The number of binary digits in a floating-point type's significand.
int64_t significand_bits(DType dtype) {
  if (dtype == DType::bfloat16) return 8;
  if (dtype == DType::float16) return 11;
  return dtype == DType::float32 ? 24 : 53;
}

// With no upper bound, random_() draws integers below 2 to this power, which the type holds exactly.
int64_t default_range_bits(DType dtype) {
  if (!is_integral(dtype)) return significand_bits(dtype);
  if (dtype == DType::bool_) return 1;
  const bool is_signed = dtype >= DType::int8 && dtype <= DType::int64;
  return std::min<int64_t>(8 * itemsize(dtype) - (is_signed ? 1 : 0), 63);
}

// Sets each element of `t` to the expression `value`, which may use p and q (of the compute type) and n (a
// long).
void draw_into(const char* name, const Tensor& t, const std::optional<Generator>& generator, DType compute,
               std::string_view value, const Scalar& p, const Scalar& q = 0, int64_t n = 0) {
  Kernel(name, t.device(), compute, t.numel())
      .writes("out", t)
      .helper(kRandomBits)
      .word("key", draw_key(generator))
      .number("p", p)
      .number("q", q)
      .word("n", n)
      .for_each(Space{t.shape()}.with("out", t), text("  set_out(out_at, ", value, ");"));
}

void draw_integers(const op_random__from::Args& a) {
  const uint64_t end =
      a.to ? static_cast<uint64_t>(*a.to) : uint64_t{1} << default_range_bits(a.self.dtype());
  const uint64_t count = end - static_cast<uint64_t>(a.from);
  // The high half of bits * count is in [0, count), with a bias of at most count / 2^64.
  draw_into("randint", a.self, a.generator, DType::int64, "(T)((u64)p + HIGH_PRODUCT64(BITS(0), (u64)n))",
            a.from, 0, static_cast<int64_t>(count));
}

// Makes the same dropout mask as the CPU makes from that key.
void draw_mask(const op_mask_from_key::Args& a, const Tensor& out) {
  Kernel("dropout_mask", out.device(), DType::int64, INT64_MAX)
      .reads("key", a.key)
      .writes("out", out)
      .word("limit", std::lround(a.p * 0x1p30))
      .helper(R"(FUNCTION u32 scramble(u32 x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}
)")
      .for_each({{out.numel()}}, R"(
  const u64 seed = (u64)key(0), place = (u64)index;
  set_out(index, (long)(scramble(scramble((u32)(place + seed)) + (u32)((seed >> 32) + (place >> 32))) >> 2) < limit);)");
}

}  // namespace

void add_random(KernelTable& table) {
  table.add<op_uniform_>([](const auto& a) {
    const DType dtype = a.self.dtype();
    draw_into("uniform", a.self, a.generator, compute_type(dtype), "p + q * UNIFORM(0, n)", a.from,
              a.to - a.from, significand_bits(dtype));
  });
  // The Box-Muller transform.
  table.add<op_normal_>([](const auto& a) {
    draw_into(
        "normal", a.self, a.generator, compute_type(a.self.dtype()),
        "p + q * sqrt(-2 * log(1 - UNIFORM(0, DIGITS))) * cos((T)6.283185307179586477 * UNIFORM(1, DIGITS))",
        a.mean, a.std);
  });
  table.add<op_exponential_>([](const auto& a) {
    // The uniform number is moved up by half a step, so that the result is never 0.
    draw_into("exponential", a.self, a.generator, compute_type(a.self.dtype()),
              "-log1p(-UNIFORM(0, DIGITS - 1) - 1 / (T)((u64)1 << DIGITS)) / p", a.lambd);
  });
  table.add<op_bernoulli__float>([](const auto& a) {
    draw_into("bernoulli", a.self, a.generator, DType::int64, "(long)(BITS(0) >> 2) < n", 0, 0,
              std::llround(a.p * 0x1p62));
  });
  table.add<op_random__from>([](const auto& a) { draw_integers(a); });
  table.add<op_randperm_generator>([](const auto& a, const Tensor& out) {
    // Making a scalar on the CPU raises the usual error if the largest index does not fit the type.
    full({}, out.numel() - 1, out.dtype(), std::nullopt, Device());
    // The permutation is the one that sorts random keys.
    const Tensor keys = allocate({out.shape(), DType::int64}, out.device());
    draw_into("random_bits", keys, a.generator, DType::int64, "(T)BITS(0)", 0);
    copy_elements(out, rank(keys, out.numel(), 0, false));
  });
  table.add<op_random_key>(
      [](const auto&, const Tensor& out) { copy_elements(out, wrap(draw_key(std::nullopt))); });
  table.add<op_mask_from_key>([](const auto& a, const Tensor& out) { draw_mask(a, out); });
}

}  // namespace taper::detail::gpu
