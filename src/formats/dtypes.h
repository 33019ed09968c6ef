// What each file format calls each dtype.
#pragma once

#include <string_view>

#include "core/tensor.h"

namespace taper::detail {

struct DTypeNames {
  DType dtype;
  int pt2;                                       // The archive's own numbering, which is not c10's.
  std::string_view safetensors, numpy, storage;  // Empty where the format has none.
};

// In the order of DType.
inline constexpr DTypeNames kDTypeNames[kDTypeCount] = {
  {DType::bool_, 12, "BOOL", "b1", "BoolStorage"},
  {DType::uint8, 1, "U8", "u1", "ByteStorage"},
  {DType::int8, 2, "I8", "i1", "CharStorage"},
  {DType::int16, 3, "I16", "i2", "ShortStorage"},
  {DType::int32, 4, "I32", "i4", "IntStorage"},
  {DType::int64, 5, "I64", "i8", "LongStorage"},
  {DType::uint16, 28, "U16", "u2", ""},
  {DType::uint32, 34, "U32", "u4", ""},
  {DType::uint64, 35, "U64", "u8", ""},
  {DType::float16, 6, "F16", "f2", "HalfStorage"},
  {DType::bfloat16, 13, "BF16", "", "BFloat16Storage"},
  {DType::float32, 7, "F32", "f4", "FloatStorage"},
  {DType::float64, 8, "F64", "f8", "DoubleStorage"},
  {DType::complex64, 10, "C64", "c8", "ComplexFloatStorage"},
  {DType::complex128, 11, "", "c16", "ComplexDoubleStorage"},
};

inline const DTypeNames& names_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

inline std::optional<DType> find_dtype(std::string_view DTypeNames::* column, std::string_view name) {
  for (const DTypeNames& row : kDTypeNames) {
    if (!name.empty() && row.*column == name) return row.dtype;
  }
  return std::nullopt;
}

}  // namespace taper::detail
