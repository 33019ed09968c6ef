// Adds statements to a model. It names their results, shares those that repeat, and drops those not needed.
#pragma once

#include <map>
#include <set>

#include "base/function_ref.h"
#include "core/value.h"
#include "formats/onnx/model.h"

namespace taper::detail::onnx {

// A value of the model. While a Lowering lives, Taper's values convert to one.
struct Name {
  Name() = default;  // An input that is left out.
  Name(std::string text, DType dtype) : text(std::move(text)), dtype(dtype) {}
  Name(const Tensor& tensor);
  Name(const Scalar& number);  // With no dimensions, as int64, float64 or bool.
  Name(const SizeList& sizes);
  Name(const Shape& shape) : Name(SizeList(shape)) {}

  std::string text;
  DType dtype{};
};
using Names = std::vector<Name>;

class Builder {
 public:
  // `wanted`, or a name like it that is still free.
  std::string claim(const std::string& wanted);
  Name fresh(DType dtype) { return {claim(format("v{}", ++count_)), dtype}; }

  // `text` is a claimed name, or empty.
  Name constant(const Tensor& tensor, const std::string& text = "");
  // Undefined unless it is a constant.
  Tensor value_of(const Name& name) const;
  // The initializer is an input's default, or for some other reason has no value in Taper's terms.
  void add_initializer(Initializer initializer) { initializers_.push_back(std::move(initializer)); }

  Names add(const std::string& type, const Names& inputs, const std::vector<DType>& results,
            const Attributes& attributes = {});
  // Stands for a value that ONNX cannot compute. It is an error only if an output needs it.
  Name refuse(DType dtype, const std::string& what);
  // Adds an output to the present block. Its port must have a claimed name.
  void output(const Name& value, const Port& port);
  // These add ports of any shape, which only a nested block may have.
  Name input(DType dtype) {
    return {block().inputs.emplace_back(Port{fresh(dtype).text, dtype}).name, dtype};
  }
  void output(const Name& value) { output(value, {fresh(value.dtype).text, value.dtype}); }

  Block& block() { return scopes_.back().block; }
  // What `body` adds goes to a block of its own, which may read all that came before.
  std::shared_ptr<Block> nested(FunctionRef<void()> body);
  // Raises one error for all that was refused.
  Model finish();

  std::string module;  // Where in the model the next statements come from.

 private:
  struct Scope {
    Block block;
    std::map<std::string, Names> known;
  };

  std::vector<Scope> scopes_{1};
  std::vector<Initializer> initializers_;
  std::map<std::string, Tensor> values_;
  std::map<std::string, Name> constants_;  // By content if they are small, and otherwise by place in memory.
  std::set<std::string> taken_;
  int64_t count_ = 0;
};

}  // namespace taper::detail::onnx
