// An ONNX model, as far as the exporter needs one, and its file.
#pragma once

#include <variant>

#include "core/tensor.h"

namespace taper::detail::onnx {

// The latest in which ONNX Runtime 1.32 has kernels for all that the mappings use.
inline constexpr int64_t kOpset = 21;
inline constexpr int64_t kIrVersion = 10;  // The one that came with that opset.

struct Block;
using Texts = std::vector<std::string>;

struct Attribute {
  template <std::integral I>
  Attribute(const char* name, I number) : name(name), value(static_cast<int64_t>(number)) {}
  Attribute(const char* name, double number) : name(name), value(static_cast<float>(number)) {}
  Attribute(const char* name, const char* text) : name(name), value(std::string(text)) {}
  Attribute(const char* name, Shape numbers) : name(name), value(std::move(numbers)) {}
  Attribute(const char* name, Texts texts) : name(name), value(std::move(texts)) {}
  Attribute(const char* name, std::shared_ptr<Block> block) : name(name), value(std::move(block)) {}

  std::string name;
  std::variant<int64_t, float, std::string, Shape, Texts, std::shared_ptr<Block>> value;
};
using Attributes = std::vector<Attribute>;

struct Statement {
  std::string type;  // Empty where ONNX has no way to compute the outputs.
  Texts inputs, outputs;
  Attributes attributes;
  std::string origin;  // Its name in the file. With no type, what the error says.
};

// An input or an output of a block.
struct Port {
  std::string name;
  DType dtype;
  // Each is a size, or a name for one. An empty name stands for any size.
  std::optional<std::vector<std::variant<int64_t, std::string>>> sizes = {};
};

struct Block {
  std::vector<Port> inputs, outputs;
  std::vector<Statement> statements;
};

struct Initializer {
  std::string name;
  Tensor tensor;
  bool holds_nibbles = false;  // Each byte is two signed values of a row.
};

struct Model {
  Block main;
  std::vector<Initializer> initializers;
  std::string description;
};

// ONNX's number for the type.
int code_of(DType dtype);

// Past protobuf's limit of 2 GB, the weights go to a second file, whose name has ".data" added.
void write_model(const Model& model, const std::string& path);

}  // namespace taper::detail::onnx
