// Builds an ONNX model. It names the nodes' results, shares nodes that repeat, and drops those that are not
// needed.
#pragma once

#include <map>
#include <set>

#include "base/function_ref.h"
#include "core/value.h"
#include "formats/onnx/model.h"

namespace taper::detail::onnx {

// A value of the ONNX model. While a Lowering lives, Taper's tensors, numbers and sizes convert to one.
struct OnnxValue {
  OnnxValue() = default;  // An optional input that is left out.
  OnnxValue(std::string text, DType dtype) : text(std::move(text)), dtype(dtype) {}
  OnnxValue(const Tensor& tensor);
  OnnxValue(const Scalar& number);  // A scalar of int64, float64 or bool.
  OnnxValue(const SizeList& sizes);
  OnnxValue(const Shape& shape) : OnnxValue(SizeList(shape)) {}

  std::string text;
  DType dtype{};
};
using OnnxValues = std::vector<OnnxValue>;

class Builder {
 public:
  // Reserves a name, and returns it. It is `wanted`, with a number added if that is taken.
  std::string claim(const std::string& wanted);
  OnnxValue fresh(DType dtype) { return {claim(format("v{}", ++count_)), dtype}; }

  // Returns the initializer for a tensor, which is added only once. `text` is a claimed name for it, or
  // empty.
  OnnxValue constant(const Tensor& tensor, const std::string& text = "");
  // Returns a constant's tensor, or an undefined tensor if the value is not a constant.
  Tensor value_of(const OnnxValue& name) const;
  // Adds an initializer that must not be folded: an input's default, or int4 data, which has no dtype in
  // Taper.
  void add_initializer(Initializer initializer) { initializers_.push_back(std::move(initializer)); }

  // Adds a node whose results have these dtypes, or returns the results of an equal node.
  OnnxValues add(const std::string& type, const OnnxValues& inputs, const std::vector<DType>& results,
                 const Attributes& attributes = {});
  // Returns a placeholder for a value that ONNX cannot compute. It is an error only if an output needs it.
  OnnxValue refuse(DType dtype, const std::string& what);
  // Adds an output to the present graph. The output's name must have been claimed.
  void output(const OnnxValue& value, const ValueInfo& info);
  // These add an input or an output of any shape, which only a subgraph may have.
  OnnxValue input(DType dtype) {
    OnnxValue value = fresh(dtype);
    graph().inputs.push_back({value.text, dtype});
    return value;
  }
  void output(const OnnxValue& value) { output(value, {fresh(value.dtype).text, value.dtype}); }

  GraphProto& graph() { return scopes_.back().graph; }
  // Returns a subgraph of the nodes that `body` adds. They may read any value of the graphs around them.
  std::shared_ptr<GraphProto> nested(FunctionRef<void()> body);
  // Returns the model. It throws one error that lists all placeholders that an output needs.
  Model finish();

  std::string module;  // The module that the next nodes come from, for their names.

 private:
  struct Scope {
    GraphProto graph;
    // The results of the graph's nodes, by key_of().
    std::map<std::string, OnnxValues> known;
  };

  std::vector<Scope> scopes_{1};
  std::vector<Initializer> initializers_;
  std::map<std::string, Tensor> values_;
  std::map<std::string, OnnxValue> constants_;  // Small ones by content, and others by address.
  std::set<std::string> taken_;
  int64_t count_ = 0;
};

}  // namespace taper::detail::onnx
