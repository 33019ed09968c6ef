// An ONNX model in memory. It has the parts of onnx.proto that Taper uses, and knows nothing of Taper's
// graphs.
#pragma once

#include <variant>

#include "base/dtype_names.h"
#include "core/tensor.h"

namespace taper::detail::onnx {

// The latest opset in which ONNX Runtime 1.32 has kernels for all operators that the exporter uses.
inline constexpr int64_t kOpset = 21;
inline constexpr int64_t kIrVersion = 10;  // The version of the format that came with that opset.

struct GraphProto;
using Strings = std::vector<std::string>;

struct Attribute {
  template <std::integral I>
  Attribute(const char* name, I number) : name(name), value(static_cast<int64_t>(number)) {}
  Attribute(const char* name, double number) : name(name), value(static_cast<float>(number)) {}
  Attribute(const char* name, const char* text) : name(name), value(std::string(text)) {}
  Attribute(const char* name, Shape numbers) : name(name), value(std::move(numbers)) {}
  Attribute(const char* name, Strings texts) : name(name), value(std::move(texts)) {}
  Attribute(const char* name, std::shared_ptr<GraphProto> graph) : name(name), value(std::move(graph)) {}

  std::string name;
  std::variant<int64_t, float, std::string, Shape, Strings, std::shared_ptr<GraphProto>> value;
};
using Attributes = std::vector<Attribute>;

struct NodeProto {
  // The operator, such as "Add". The exporter leaves it empty in a placeholder for what ONNX cannot compute.
  std::string type;
  Strings inputs;  // An empty name is an optional input that is left out.
  Strings outputs;
  Attributes attributes;
  std::string name;  // A placeholder has the text for the error here.
};

// An input or an output of a graph.
struct ValueInfo {
  std::string name;
  DType dtype;
  // Each dimension is a size, or a name for a size. An empty name stands for any size. Without the list, the
  // rank is unknown too.
  std::optional<std::vector<std::variant<int64_t, std::string>>> sizes = {};
};

struct GraphProto {
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  std::vector<NodeProto> nodes;
};

struct Initializer {
  std::string name;
  Tensor tensor;
  bool is_int4 = false;  // If so, each byte of the tensor is two signed values of a row.
};

struct Model {
  GraphProto main;
  std::vector<Initializer> initializers;
  std::string description;
};

// Returns ONNX's number for a dtype.
constexpr int code_of(DType dtype) { return names_of(dtype).onnx; }

}  // namespace taper::detail::onnx
