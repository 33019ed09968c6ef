// The one table of what PyTorch, NumPy and each file format call each dtype.
#pragma once

#include <taper/dtype.h>

#include <array>
#include <optional>
#include <string_view>

namespace taper::detail {

// A name is empty where its library or format has no such dtype.
struct DTypeNames {
  DType dtype;
  std::string_view torch;        // As in torch.float32. Taper's own name is the same, in C++ and in Python.
  std::string_view scalar_type;  // c10::ScalarType's enumerator, which a flight recorder's dump holds.
  std::string_view storage;      // The class of a typed storage, which a torch.save file holds.
  std::string_view numpy;        // The kind and the size in bytes, without the byte order.
  std::string_view safetensors;
  int pt2;   // The number in .pt2 archives and .taper files, which is not c10's.
  int onnx;  // TensorProto.DataType.
};

// The rows are in the order of DType.
// clang-format off
inline constexpr std::array kDTypeNames{
  //         dtype              torch         scalar_type      storage                 numpy  safet.  pt2 onnx
  DTypeNames{DType::bool_,      "bool",       "Bool",          "BoolStorage",          "b1",  "BOOL", 12,  9},
  DTypeNames{DType::uint8,      "uint8",      "Byte",          "ByteStorage",          "u1",  "U8",    1,  2},
  DTypeNames{DType::int8,       "int8",       "Char",          "CharStorage",          "i1",  "I8",    2,  3},
  DTypeNames{DType::int16,      "int16",      "Short",         "ShortStorage",         "i2",  "I16",   3,  5},
  DTypeNames{DType::int32,      "int32",      "Int",           "IntStorage",           "i4",  "I32",   4,  6},
  DTypeNames{DType::int64,      "int64",      "Long",          "LongStorage",          "i8",  "I64",   5,  7},
  DTypeNames{DType::uint16,     "uint16",     "UInt16",        "",                     "u2",  "U16",  28,  4},
  DTypeNames{DType::uint32,     "uint32",     "UInt32",        "",                     "u4",  "U32",  34, 12},
  DTypeNames{DType::uint64,     "uint64",     "UInt64",        "",                     "u8",  "U64",  35, 13},
  DTypeNames{DType::float16,    "float16",    "Half",          "HalfStorage",          "f2",  "F16",   6, 10},
  DTypeNames{DType::bfloat16,   "bfloat16",   "BFloat16",      "BFloat16Storage",      "",    "BF16", 13, 16},
  DTypeNames{DType::float32,    "float32",    "Float",         "FloatStorage",         "f4",  "F32",   7,  1},
  DTypeNames{DType::float64,    "float64",    "Double",        "DoubleStorage",        "f8",  "F64",   8, 11},
  DTypeNames{DType::complex64,  "complex64",  "ComplexFloat",  "ComplexFloatStorage",  "c8",  "C64",  10, 14},
  DTypeNames{DType::complex128, "complex128", "ComplexDouble", "ComplexDoubleStorage", "c16", "",     11, 15},
};
// clang-format on

constexpr const DTypeNames& names_of(DType dtype) { return kDTypeNames[static_cast<size_t>(dtype)]; }

// Looks a name up in one column, as in find_dtype(&DTypeNames::numpy, "f4").
constexpr std::optional<DType> find_dtype(std::string_view DTypeNames::* column, std::string_view name) {
  for (const DTypeNames& row : kDTypeNames) {
    if (!name.empty() && row.*column == name) return row.dtype;
  }
  return std::nullopt;
}

// Looks a number up in one column.
constexpr std::optional<DType> find_dtype(int DTypeNames::* column, int64_t code) {
  for (const DTypeNames& row : kDTypeNames) {
    if (row.*column == code) return row.dtype;
  }
  return std::nullopt;
}

}  // namespace taper::detail
