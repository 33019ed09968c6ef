#include "backends/gpu/codegen/kernel.h"

#include "backends/cpu/kernels/pointwise/convert.h"
#include "backends/gpu/faults.h"
#include "backends/gpu/timing.h"

namespace taper::detail::gpu {
namespace {

// With less work than this, the launch dominates a kernel's time, so one generic kernel serves all layouts
// and saves compilations.
constexpr int64_t kMinWorkToSpecialize = int64_t{1} << 16;
// Offsets below this limit can be 32-bit, because the sum of two of them still fits an int.
constexpr int64_t kInt32IndexLimit = int64_t{1} << 30;
// HIP counts a launch's threads in 32 bits, so a larger grid takes several launches.
constexpr int64_t kMaxBlocksPerLaunch = int64_t{1} << 23;

// The index type, and QUOTIENT, which divides an index by a size. With 32-bit indices the division is done by
// a multiplication and a shift, both packed into `magic` by division_magic().
constexpr std::string_view kIndex32 =
    "typedef int I;\n"
    "#define QUOTIENT(n, size, magic) (I)((HIGH_PRODUCT((u32)(n), (u32)((magic) >> 8)) + (u32)(n)) >> "
    "((int)(magic) & 31))\n";
constexpr std::string_view kIndex64 = "typedef long I;\n#define QUOTIENT(n, size, magic) ((n) / (size))\n";

constexpr std::string_view kFloatMultiplyAdd = "#define MULTIPLY_ADD(a, b, c) fma((T)(a), (T)(b), (T)(c))\n";
constexpr std::string_view kIntegerMultiplyAdd = "#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))\n";

// Writes a fault's code and its three integers. The compare-and-swap lets only the first fault do so.
constexpr std::string_view kReportFault =
    R"(FUNCTION void report(GLOBAL long* fault, long code, long a, long b, long c) {
  if (SWAP32(fault, 0u, (u32)code) == 0) fault[1] = a, fault[2] = b, fault[3] = c;
}
)";

// The number of 8-byte kernel parameters that every device of this type accepts.
size_t max_parameters(Device device) { return device.type() == Device::Type::opencl ? 128 : 512; }

// Returns (multiplier << 8) | shift, such that n / size is (mulhi(n, multiplier) + n) >> shift.
int64_t division_magic(int64_t size) {
  if (size < 1 || size >= kInt32IndexLimit) return 0;
  const auto shift = static_cast<int>(std::bit_width<uint64_t>(size - 1));
  const int64_t multiplier = (((int64_t{1} << shift) - size) << 32) / size + 1;
  return (multiplier << 8) | shift;
}

// Drops dimensions of size 1, and merges adjacent dimensions where every operand's strides allow it.
Space coalesced(const Space& space) {
  Space result{{}, space.operands};
  for (auto& [name, strides] : result.operands) strides = {};
  for (int64_t d = 0; d < space.shape.size(); ++d) {
    const int64_t size = space.shape[d];
    if (size == 1) continue;
    bool can_merge = !result.shape.empty();
    for (size_t i = 0; can_merge && i < space.operands.size(); ++i)
      can_merge = result.operands[i].strides.back() == space.operands[i].strides[d] * size;
    if (can_merge) {
      result.shape.back() *= size;
    } else {
      result.shape.push_back(size);
    }
    for (size_t i = 0; i < space.operands.size(); ++i) {
      if (can_merge) result.operands[i].strides.pop_back();
      result.operands[i].strides.push_back(space.operands[i].strides[d]);
    }
  }
  return result;
}

// Returns the expression that converts `value`, of the type `as`, to an element of `dtype` in memory.
std::string print_store(std::string_view value, DType dtype, DType as) {
  if (dtype == as) return std::string(value);
  if (dtype == DType::bool_) return text("(u8)((", value, ") != 0)");
  if (is_half(dtype)) return text("to_", to_string(dtype), "((float)(", value, "))");
  // As on the CPU, a float is converted to a small integer type by way of int64.
  const bool is_small_integer = is_integral(dtype) && itemsize(dtype) < 8;
  return text("(", type_name(dtype), is_small_integer ? ")(long)(" : ")(", value, ")");
}

// Returns the expression that converts an element of `dtype` in memory to the type `as`.
std::string print_load(std::string_view element, DType dtype, DType as) {
  if (dtype == as) return std::string(element);
  return text("(", type_name(as), ")", is_half(dtype) ? "from_" + to_string(dtype) : "", "(", element, ")");
}

}  // namespace

std::string_view type_name(DType dtype) {
  constexpr std::array<std::string_view, kDTypeCount> kNames = {"u8",   "u8",    "i8",     "short", "int",
                                                                "long", "u16",   "u32",    "u64",   "u16",
                                                                "u16",  "float", "double", "u64",   "u128"};
  return kNames[static_cast<size_t>(dtype)];
}

std::string rounded(std::string_view value, DType dtype) {
  if (dtype == compute_type(dtype)) return std::string(value);
  return print_load(print_store(value, dtype, compute_type(dtype)), dtype, compute_type(dtype));
}

Space Space::sorted_by(size_t operand) const {
  const Shape& strides = operands[operand].strides;
  Shape order = row_major_order(shape.size());
  // The largest stride comes first, and a broadcast dimension counts as the largest.
  const auto key = [&](int64_t d) { return strides[d] == 0 ? INT64_MAX : std::abs(strides[d]); };
  std::ranges::sort(order, [&](int64_t a, int64_t b) { return key(a) != key(b) ? key(a) > key(b) : a < b; });
  Space result = *this;
  for (int64_t d = 0; d < shape.size(); ++d) {
    result.shape[d] = shape[order[d]];
    for (size_t i = 0; i < operands.size(); ++i)
      result.operands[i].strides[d] = operands[i].strides[order[d]];
  }
  return result;
}

int64_t Space::smallest_stride(size_t operand) const {
  int64_t smallest = INT64_MAX;
  for (int64_t d = 0; d < shape.size(); ++d) {
    const int64_t stride = std::abs(operands[operand].strides[d]);
    if (shape[d] > 1 && stride > 0) smallest = std::min(smallest, stride);
  }
  return smallest;
}

Kernel::Kernel(std::string_view name, Device device, DType compute, int64_t work)
    : name_(text("taper_", name)),
      gpu_(gpu_of(device)),
      compute_(compute),
      is_specialized_(work >= kMinWorkToSpecialize) {}

std::string Kernel::argument(int64_t value) {
  words_.push_back(value);
  return text("WORD(", words_.size() - 1, ")");
}

std::string Kernel::index_argument(int64_t value) {
  needs_long_ = needs_long_ || value >= kInt32IndexLimit || value <= -kInt32IndexLimit;
  return "(I)" + argument(value);
}

void Kernel::bind(std::string_view name, const Tensor& t, DType as) {
  needs_long_ = needs_long_ || extent(t.shape(), t.strides()) >= kInt32IndexLimit;
  const std::string_view type = type_name(t.dtype());
  declarations_ += text("  GLOBAL ", type, "* const ", name, "_data = (GLOBAL ", type, "*)BUFFER(buffer",
                        buffers_.size(), ", words.v[", buffers_.size(), "]);\n");
  buffers_.push_back(address(t));
  define(text(name, "(i)"), print_load(text(name, "_data[i]"), t.dtype(), as));
}

Kernel& Kernel::reads(std::string_view name, const Tensor& t, std::optional<DType> as) {
  const DType wanted = as.value_or(compute_);
  const bool is_cpu_scalar = extent(t.shape(), t.strides()) == 1 && t.device() == Device();
  if ((t.numel() > 0 && !is_cpu_scalar) || is_complex(wanted)) {
    keep_alive_.push_back(moved(t, gpu_.device()));
    bind(name, keep_alive_.back(), wanted);
    return *this;
  }
  // A scalar is passed by value. An empty tensor has no buffer to bind, so it is passed as a 0.
  int64_t bits = 0;
  if (t.numel() > 0) cpu::convert({reinterpret_cast<std::byte*>(&bits), wanted}, {pointer(t), t.dtype()}, 1);
  const std::string word = argument(bits);
  const std::string load = text(name, "(i)");
  if (wanted == DType::float32) return define(load, text("as_float((u32)", word, ")"));
  if (wanted == DType::float64) return define(load, text("as_double(", word, ")"));
  return define(load, text("(", type_name(wanted), ")", word));
}

Kernel& Kernel::writes(std::string_view name, const Tensor& t, std::optional<DType> as) {
  check(t.device() == gpu_.device(), "the tensor to write is on {}, but the others are on {}", t.device(),
        gpu_.device());
  bind(name, t, as.value_or(compute_));
  return define(text("set_", name, "(i, x)"),
                text("(", name, "_data[i] = ", print_store("(x)", t.dtype(), as.value_or(compute_)), ")"));
}

Kernel& Kernel::size(std::string_view name, int64_t value) {
  declarations_ += text("  const I ", name, " = ", index_argument(value), ";\n");
  return *this;
}

Kernel& Kernel::word(std::string_view name, int64_t value) {
  declarations_ += text("  const long ", name, " = ", argument(value), ";\n");
  return *this;
}

Kernel& Kernel::number(std::string_view name, const Scalar& value) {
  std::string initial;
  if (compute_ == DType::float32) {
    initial = text("as_float((u32)", argument(std::bit_cast<uint32_t>(value.to<float>())), ")");
  } else if (compute_ == DType::float64) {
    initial = text("as_double(", argument(std::bit_cast<int64_t>(value.to<double>())), ")");
  } else {
    initial = argument(value.to<int64_t>());
  }
  declarations_ += text("  const T ", name, " = ", initial, ";\n");
  return *this;
}

Kernel& Kernel::define(std::string_view name, std::string_view value) {
  macros_ += text("#define ", name, " ", value, "\n");
  return *this;
}

Kernel& Kernel::helper(std::string_view source) {
  if (helpers_.find(source) == std::string::npos) helpers_ += source;
  return *this;
}

// The macro peels coordinates off the linear index, innermost first, and adds each coordinate times its
// stride to every operand's offset. A generic kernel pads the rank to a multiple of 4 and takes the real rank
// as an argument, so that few variants are compiled. A specialized one omits strides of 0, and
// multiplications by 1.
Kernel& Kernel::space(std::string_view name, const Space& space) {
  const Space merged = coalesced(space);
  const int64_t rank = merged.shape.size();
  size(text(name, "_count"), space.count());
  std::string start;
  for (const auto& [operand, strides] : merged.operands) start += text("I ", operand, "_", name, " = 0; ");
  std::string macro = start + "{ I rest = (i), outer;";
  const auto add_to_offsets = [&](int64_t d) {
    for (const auto& [operand, strides] : merged.operands) {
      const int64_t stride = d < rank ? strides[d] : 0;
      if (is_specialized_ && stride == 0) continue;
      const std::string times_stride = is_specialized_ && stride == 1 ? "" : " * " + index_argument(stride);
      macro += text(" ", operand, "_", name, " += rest", times_stride, ";");
    }
  };
  const std::string actual_rank = is_specialized_ ? text(rank) : argument(rank);
  const int64_t padded_rank = is_specialized_ ? rank : round_up(std::max<int64_t>(rank, 1), 4);
  for (int64_t d = padded_rank - 1; d > 0; --d) {
    const int64_t size = d < rank ? std::max<int64_t>(merged.shape[d], 1) : 1;
    const std::string divisor = index_argument(size);
    macro += text(" \\\n  if (", actual_rank, " > ", d, ") { outer = QUOTIENT(rest, ", divisor, ", ",
                  argument(division_magic(size)), "); rest -= outer * ", divisor, ";");
    add_to_offsets(d);
    macro += " rest = outer; }";
  }
  macro += " \\\n ";
  add_to_offsets(0);
  std::string upper(name);
  for (char& letter : upper) letter = static_cast<char>(std::toupper(letter));
  return define(upper + "(i)", macro + " }");
}

Kernel& Kernel::may_fail(std::string_view name, Error::Kind kind, const char* pattern) {
  if (macros_.find("#define fault(") == std::string::npos)
    bind("fault", expect_fault(gpu_.device()), DType::int64);
  return helper(kReportFault)
      .define(text(name, "(a, b, c)"),
              text("report(fault_data, ", argument(fault_code(kind, pattern)), ", a, b, c)"));
}

void Kernel::launch(std::string_view body, int64_t blocks) {
  if (blocks == 0) return;
  // The last parameter is a struct of words: an offset for each buffer, the scalar arguments, and the index
  // of the launch's first block. If that is too large, the scalars go in one more buffer. WORD(i) reads
  // scalar i.
  std::string read_word = text("words.v[", buffers_.size(), " + i]");
  if (2 * buffers_.size() + words_.size() + 1 > max_parameters(gpu_.device())) {
    read_word =
        text("((GLOBAL long*)BUFFER(buffer", buffers_.size(), ", words.v[", buffers_.size(), "]))[i]");
    keep_alive_.push_back(gpu_.table(std::exchange(words_, {})));
    buffers_.push_back(address(keep_alive_.back()));
  }
  words_.insert(words_.begin(), buffers_.size(), 0);
  words_.push_back(0);

  std::string parameters;
  for (size_t i = 0; i < buffers_.size(); ++i) parameters += text("GLOBAL char* buffer", i, ", ");
  std::string source = text("typedef ", type_name(compute_), " T;\n");
  source += needs_long_ ? kIndex64 : kIndex32;
  source += is_floating_point(compute_) ? kFloatMultiplyAdd : kIntegerMultiplyAdd;
  source += text("typedef struct { long v[", words_.size(), "]; } Words;\n#define WORD(i) ", read_word, "\n");
  source += helpers_;
  source += macros_;
  source += text("\nKERNEL ", name_, "(", parameters, "const Words words) {\n", declarations_);
  source += text("  const I block = (I)(GROUP + words.v[", words_.size() - 1, "]);\n", body, "\n}\n");
  Handle function = gpu_.function(name_, source);

  const TimedWork timed(gpu_, name_);
  for (int64_t first_block = 0; first_block < blocks; first_block += kMaxBlocksPerLaunch) {
    words_.back() = first_block;
    const int64_t count = std::min(blocks - first_block, kMaxBlocksPerLaunch);
    gpu_.driver().launch(gpu_.stream(), {function, count, buffers_, words_});
    ++counters.launches;
  }
}

void Kernel::for_each(const Space& space, std::string_view body) {
  this->space("at", space);
  launch(text("  const I index = block * THREADS + THREAD;\n  if (index >= at_count) return;\n  AT(index)\n",
              body),
         ceil_div(space.count(), kThreads));
}

}  // namespace taper::detail::gpu
