#include "backends/cpu/kernels/pointwise/convert.h"

#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/kernels/kernels.h"
#include "base/numbers.h"

namespace taper::detail::cpu {
namespace {

// Stands for bool. A file may hold any byte where a bool is meant, and reading that as a bool is undefined.
struct Boolean {
  uint8_t byte;
};

template <class T>
constexpr bool kComplex = std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;
template <class T>
constexpr bool kHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// Converts as PyTorch does on x86. A float that no int64 can hold becomes the lowest int64 before it is
// narrowed.
template <class To, class From>
To cast(From x) {
  if constexpr (std::is_same_v<To, From>)
    return x;
  else if constexpr (std::is_same_v<From, Boolean>)
    return cast<To>(x.byte != 0 ? 1 : 0);
  else if constexpr (kHalf<From>)
    return cast<To>(static_cast<float>(x));
  else if constexpr (std::is_same_v<To, Boolean>)
    return {x != From{0}};
  else if constexpr (kComplex<From> && kComplex<To>)
    return To(x);
  else if constexpr (kComplex<From>)
    return cast<To>(x.real());
  else if constexpr (kComplex<To>)
    return To(static_cast<typename To::value_type>(x));
  else if constexpr (kHalf<To>)
    return To::from(static_cast<float>(x));
  else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>)
    return static_cast<To>(std::abs(x) < From{0x1p63} ? static_cast<int64_t>(x)
                                                      : std::numeric_limits<int64_t>::min());
  else
    return static_cast<To>(x);
}

template <class To, class From>
void convert_run(Run to, Run from, int64_t count) {
  auto* out = reinterpret_cast<To*>(to.data);
  const auto* in = reinterpret_cast<const From*>(from.data);
  // The common strides have loops of their own, which the compiler vectorizes.
  if (to.stride == 1 && from.stride == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = cast<To>(in[i]);
  } else if (to.stride == 1 && from.stride == 0) {
    std::fill_n(out, count, cast<To>(*in));
  } else if (std::is_same_v<To, From> && to.stride == 1 && from.stride == -1) {
    for (int64_t i = 0; i < count; ++i) out[i] = cast<To>(in[-i]);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i * to.stride] = cast<To>(in[i * from.stride]);
  }
}

// Calls `body` with a value of the C++ type that stands for the dtype.
template <class Body>
void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::bool_:
      return body(Boolean{});
    case DType::uint8:
      return body(uint8_t{});
    case DType::int8:
      return body(int8_t{});
    case DType::int16:
      return body(int16_t{});
    case DType::int32:
      return body(int32_t{});
    case DType::int64:
      return body(int64_t{});
    case DType::uint16:
      return body(uint16_t{});
    case DType::uint32:
      return body(uint32_t{});
    case DType::uint64:
      return body(uint64_t{});
    case DType::float16:
      return body(Float16{});
    case DType::bfloat16:
      return body(BFloat16{});
    case DType::float32:
      return body(float{});
    case DType::float64:
      return body(double{});
    case DType::complex64:
      return body(std::complex<float>{});
    case DType::complex128:
      return body(std::complex<double>{});
  }
}

template <class T>
constexpr bool kCompute = std::is_same_v<T, float> || std::is_same_v<T, double> ||
                          std::is_same_v<T, int64_t> || std::is_same_v<T, std::complex<double>>;

}  // namespace

void convert(Run to, Run from, int64_t count) {
  if (to.dtype == from.dtype && to.stride == 1 && from.stride == 1) {
    std::memmove(to.data, from.data, count * itemsize(to.dtype));
    return;
  }
  if (to.dtype == DType::bfloat16 && from.dtype == DType::float32 && to.stride == 1 && from.stride == 1) {
    // The SIMD loop converts whole vectors, and leaves the rest to the general one.
    const int64_t done = kernels().to_bfloat16(reinterpret_cast<uint16_t*>(to.data),
                                               reinterpret_cast<float*>(from.data), count);
    to.data += done * sizeof(BFloat16);
    from.data += done * sizeof(float);
    count -= done;
  }
  with_type(to.dtype, [&]<class To>(To) {
    with_type(from.dtype, [&]<class From>(From) {
      if constexpr (std::is_same_v<To, From> || kCompute<To> || kCompute<From>)
        convert_run<To, From>(to, from, count);
      else
        fail("internal error: no direct conversion from {} to {}", from.dtype, to.dtype);
    });
  });
}

}  // namespace taper::detail::cpu
