#include "backends/gpu/codegen/kernel.h"

#include "backends/cpu/kernels/pointwise/convert.h"
#include "backends/gpu/faults.h"
#include "backends/gpu/timing.h"

namespace taper::detail::gpu {
namespace {

// Below this a kernel's time is its launch, and one general form saves compiling.
constexpr int64_t kLarge = int64_t{1} << 16;
// Sums of two offsets under this still fit an int.
constexpr int64_t kLargestInt = int64_t{1} << 30;
// HIP counts a launch's threads in 32 bits.
constexpr int64_t kMostBlocks = int64_t{1} << 23;

// Division by a size, in 32 bits by a multiplication: the word holds the factor above the shift.
constexpr std::string_view kShortDivision =
    "typedef int I;\n"
    "#define QUOTIENT(n, size, magic) (I)((HIGH_PRODUCT((u32)(n), (u32)((magic) >> 8)) + (u32)(n)) >> "
    "((int)(magic) & 31))\n";
constexpr std::string_view kLongDivision =
    "typedef long I;\n#define QUOTIENT(n, size, magic) ((n) / (size))\n";

constexpr std::string_view kRealMultiplyAdd = "#define MULTIPLY_ADD(a, b, c) fma((T)(a), (T)(b), (T)(c))\n";
constexpr std::string_view kIntegerMultiplyAdd = "#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))\n";

constexpr std::string_view kReport =
    R"(FUNCTION void report(GLOBAL long* fault, long code, long a, long b, long c) {
  if (SWAP32(fault, 0u, (u32)code) == 0) fault[1] = a, fault[2] = b, fault[3] = c;
}
)";

// Of eight bytes, that every device of the kind takes. With more, the words are read from memory.
size_t most_parameters(Device device) { return device.type() == Device::Type::opencl ? 128 : 512; }

int64_t magic_for(int64_t size) {
  if (size < 1 || size >= kLargestInt) return 0;
  const auto shift = static_cast<int>(std::bit_width<uint64_t>(size - 1));
  return ((((int64_t{1} << shift) - size) << 32) / size + 1) << 8 | shift;
}

// Without dimensions of size 1, and with neighbours joined where every operand allows it.
Space simplified(const Space& space) {
  Space result{{}, space.operands};
  for (auto& [name, strides] : result.operands) strides = {};
  for (int64_t d = 0; d < space.shape.size(); ++d) {
    const int64_t size = space.shape[d];
    if (size == 1) continue;
    bool joins = !result.shape.empty();
    for (size_t i = 0; joins && i < space.operands.size(); ++i)
      joins = result.operands[i].second.back() == space.operands[i].second[d] * size;
    joins ? void(result.shape.back() *= size) : result.shape.push_back(size);
    for (size_t i = 0; i < space.operands.size(); ++i) {
      if (joins) result.operands[i].second.pop_back();
      result.operands[i].second.push_back(space.operands[i].second[d]);
    }
  }
  return result;
}

std::string stored(std::string_view value, DType dtype, DType as) {
  if (dtype == as) return std::string(value);
  if (dtype == DType::bool_) return text("(u8)((", value, ") != 0)");
  if (is_half(dtype)) return text("to_", to_string(dtype), "((float)(", value, "))");
  // As on the CPU, a float reaches a narrow integer through int64.
  const bool is_narrow = is_integral(dtype) && itemsize(dtype) < 8;
  return text("(", type_name(dtype), is_narrow ? ")(long)(" : ")(", value, ")");
}

std::string loaded(std::string_view element, DType dtype, DType as) {
  if (dtype == as) return std::string(element);
  return text("(", type_name(as), ")", is_half(dtype) ? "from_" + to_string(dtype) : "", "(", element, ")");
}

}  // namespace

std::string_view type_name(DType compute) {
  constexpr std::array<std::string_view, kDTypeCount> kNames = {"u8",   "u8",    "i8",     "short", "int",
                                                                "long", "u16",   "u32",    "u64",   "u16",
                                                                "u16",  "float", "double", "u64",   "u128"};
  return kNames[static_cast<size_t>(compute)];
}

std::string rounded(std::string_view value, DType dtype) {
  if (dtype == compute_type(dtype)) return std::string(value);
  return loaded(stored(value, dtype, compute_type(dtype)), dtype, compute_type(dtype));
}

Space Space::sorted_by(size_t operand) const {
  const Shape& strides = operands[operand].second;
  Shape order = row_major_order(shape.size());
  const auto key = [&](int64_t d) { return strides[d] == 0 ? INT64_MAX : std::abs(strides[d]); };
  std::ranges::sort(order, [&](int64_t a, int64_t b) { return key(a) != key(b) ? key(a) > key(b) : a < b; });
  Space result = *this;
  for (int64_t d = 0; d < shape.size(); ++d) {
    result.shape[d] = shape[order[d]];
    for (size_t i = 0; i < operands.size(); ++i) result.operands[i].second[d] = operands[i].second[order[d]];
  }
  return result;
}

int64_t Space::finest_stride(size_t operand) const {
  int64_t finest = INT64_MAX;
  for (int64_t d = 0; d < shape.size(); ++d) {
    const int64_t stride = std::abs(operands[operand].second[d]);
    if (shape[d] > 1 && stride > 0) finest = std::min(finest, stride);
  }
  return finest;
}

Kernel::Kernel(std::string_view name, Device device, DType compute, int64_t work)
    : name_(text("taper_", name)), gpu_(gpu_of(device)), compute_(compute), is_large_(work >= kLarge) {}

std::string Kernel::argument(int64_t value) {
  words_.push_back(value);
  return text("WORD(", words_.size() - 1, ")");
}

std::string Kernel::index_argument(int64_t value) {
  needs_long_ = needs_long_ || value >= kLargestInt || value <= -kLargestInt;
  return "(I)" + argument(value);
}

void Kernel::bind(std::string_view name, const Tensor& t, DType as) {
  needs_long_ = needs_long_ || extent(t.shape(), t.strides()) >= kLargestInt;
  const std::string_view type = type_name(t.dtype());
  declarations_ += text("  GLOBAL ", type, "* const ", name, "_data = (GLOBAL ", type, "*)BUFFER(buffer",
                        buffers_.size(), ", words.v[", buffers_.size(), "]);\n");
  buffers_.push_back(address(t));
  define(text(name, "(i)"), loaded(text(name, "_data[i]"), t.dtype(), as));
}

Kernel& Kernel::reads(std::string_view name, const Tensor& t, std::optional<DType> as) {
  const DType wanted = as.value_or(compute_);
  const bool is_single = extent(t.shape(), t.strides()) == 1 && t.device() == Device();
  if ((t.numel() > 0 && !is_single) || is_complex(wanted)) {
    bind(name, uploaded_.emplace_back(moved(t, gpu_.device())), wanted);
    return *this;
  }
  int64_t bits = 0;
  if (t.numel() > 0) cpu::convert({reinterpret_cast<std::byte*>(&bits), wanted}, {pointer(t), t.dtype()}, 1);
  const std::string word = argument(bits);
  return define(text(name, "(i)"), wanted == DType::float32   ? text("as_float((u32)", word, ")")
                                   : wanted == DType::float64 ? text("as_double(", word, ")")
                                                              : text("(", type_name(wanted), ")", word));
}

Kernel& Kernel::writes(std::string_view name, const Tensor& t, std::optional<DType> as) {
  check(t.device() == gpu_.device(), "the tensor to write is on {}, but the others are on {}", t.device(),
        gpu_.device());
  bind(name, t, as.value_or(compute_));
  return define(text("set_", name, "(i, x)"),
                text("(", name, "_data[i] = ", stored("(x)", t.dtype(), as.value_or(compute_)), ")"));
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
  const std::string initial =
      compute_ == DType::float32
          ? text("as_float((u32)", argument(std::bit_cast<uint32_t>(value.to<float>())), ")")
      : compute_ == DType::float64
          ? text("as_double(", argument(std::bit_cast<int64_t>(value.to<double>())), ")")
          : argument(value.to<int64_t>());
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

Kernel& Kernel::space(std::string_view name, const Space& space) {
  const Space simple = simplified(space);
  const int64_t rank = simple.shape.size();
  size(text(name, "_count"), space.count());
  std::string start;
  for (const auto& [operand, strides] : simple.operands) start += text("I ", operand, "_", name, " = 0; ");
  std::string macro = start + "{ I rest = (i), outer;";
  const auto advance = [&](int64_t d, std::string_view by) {
    for (const auto& [operand, strides] : simple.operands) {
      const int64_t stride = d < rank ? strides[d] : 0;
      if (is_large_ && stride == 0) continue;
      macro += text(" ", operand, "_", name, " += ", by,
                    is_large_ && stride == 1 ? "" : " * " + index_argument(stride), ";");
    }
  };
  const std::string actual_rank = is_large_ ? text(rank) : argument(rank);
  for (int64_t d = (is_large_ ? rank : round_up(std::max<int64_t>(rank, 1), 4)) - 1; d > 0; --d) {
    const int64_t size = d < rank ? std::max<int64_t>(simple.shape[d], 1) : 1;
    const std::string divisor = index_argument(size);
    macro += text(" \\\n  if (", actual_rank, " > ", d, ") { outer = QUOTIENT(rest, ", divisor, ", ",
                  argument(magic_for(size)), "); rest -= outer * ", divisor, ";");
    advance(d, "rest");
    macro += " rest = outer; }";
  }
  macro += " \\\n ";
  advance(0, "rest");
  std::string upper(name);
  for (char& letter : upper) letter = static_cast<char>(std::toupper(letter));
  return define(upper + "(i)", macro + " }");
}

Kernel& Kernel::may_fail(std::string_view name, Error::Kind kind, const char* pattern) {
  if (macros_.find("#define fault(") == std::string::npos)
    bind("fault", expect_fault(gpu_.device()), DType::int64);
  return helper(kReport).define(
      text(name, "(a, b, c)"),
      text("report(fault_data, ", argument(fault_code(kind, pattern)), ", a, b, c)"));
}

void Kernel::launch(std::string_view body, int64_t blocks) {
  if (blocks == 0) return;
  std::string word = text("words.v[", buffers_.size(), " + i]");
  if (2 * buffers_.size() + words_.size() + 1 > most_parameters(gpu_.device())) {
    word = text("((GLOBAL long*)BUFFER(buffer", buffers_.size(), ", words.v[", buffers_.size(), "]))[i]");
    buffers_.push_back(address(uploaded_.emplace_back(gpu_.table(std::exchange(words_, {})))));
  }
  words_.insert(words_.begin(), buffers_.size(), 0);
  words_.push_back(0);  // The first block of this launch.
  std::string parameters;
  for (size_t i = 0; i < buffers_.size(); ++i) parameters += text("GLOBAL char* buffer", i, ", ");
  Handle function = gpu_.function(
      name_,
      text("typedef ", type_name(compute_), " T;\n", needs_long_ ? kLongDivision : kShortDivision,
           is_floating_point(compute_) ? kRealMultiplyAdd : kIntegerMultiplyAdd, "typedef struct { long v[",
           words_.size(), "]; } Words;\n#define WORD(i) ", word, "\n", helpers_, macros_, "\nKERNEL ", name_,
           "(", parameters, "const Words words) {\n", declarations_, "  const I block = (I)(GROUP + words.v[",
           words_.size() - 1, "]);\n", body, "\n}\n"));
  const TimedWork timed(gpu_, name_);
  for (int64_t& first = words_.back(); first < blocks; first += kMostBlocks, ++counters.launches)
    gpu_.driver().launch(gpu_.stream(), {function, std::min(blocks - first, kMostBlocks), buffers_, words_});
}

void Kernel::for_each(const Space& space, std::string_view body) {
  this->space("at", space);
  launch(text("  const I index = block * THREADS + THREAD;\n  if (index >= at_count) return;\n  AT(index)\n",
              body),
         ceil_div(space.count(), kThreads));
}

}  // namespace taper::detail::gpu
