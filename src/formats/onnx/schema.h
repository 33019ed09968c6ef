// The field numbers and enumerators of onnx.proto that Taper uses. Each namespace is one message.
#pragma once

#include <cstdint>

namespace taper::detail::onnx::schema {

namespace model {
enum Field : uint8_t {
  ir_version = 1,
  producer_name = 2,
  producer_version = 3,
  doc_string = 6,
  graph = 7,
  opset_import = 8
};
}

namespace opset {
enum Field : uint8_t { domain = 1, version = 2 };
}

namespace graph {
enum Field : uint8_t { node = 1, name = 2, initializer = 5, input = 11, output = 12 };
}

namespace node {
enum Field : uint8_t { input = 1, output = 2, name = 3, op_type = 4, attribute = 5 };
}

namespace attribute {
enum Field : uint8_t { name = 1, f = 2, i = 3, s = 4, g = 6, ints = 8, strings = 9, type = 20 };
enum Type : uint8_t { kFloat = 1, kInt = 2, kString = 3, kGraph = 5, kInts = 7, kStrings = 8 };
}  // namespace attribute

namespace value_info {
enum Field : uint8_t { name = 1, type = 2 };
}

namespace type {
enum Field : uint8_t { tensor_type = 1 };
}

namespace tensor_type {
enum Field : uint8_t { elem_type = 1, shape = 2 };
}

namespace shape {
enum Field : uint8_t { dim = 1 };
}

namespace dimension {
enum Field : uint8_t { dim_value = 1, dim_param = 2 };
}

namespace tensor {
enum Field : uint8_t {
  dims = 1,
  data_type = 2,
  name = 8,
  raw_data = 9,
  external_data = 13,
  data_location = 14
};
inline constexpr int kInt4 = 22;     // A data type. The others are in base/dtype_names.h.
inline constexpr int kExternal = 1;  // A data location.
}  // namespace tensor

namespace string_entry {
enum Field : uint8_t { key = 1, value = 2 };
}

}  // namespace taper::detail::onnx::schema
