#include "formats/onnx/integer_matmuls.h"

#include <taper/ops.h>

#include "base/scoped.h"
#include "core/dispatch/op.h"

namespace taper::detail::onnx {
namespace {

bool is_one_of(const std::string& type, std::initializer_list<std::string_view> types) {
  return std::ranges::find(types, type) != types.end();
}

// A runtime's patterns see through these.
bool only_moves_values(const Statement& statement) {
  return is_one_of(statement.type,
                   {"Cast", "Expand", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"});
}

class Protector {
 public:
  explicit Protector(Builder& builder) : builder_(builder) {
    for (Statement& statement : builder.block().statements) {
      for (const std::string& name : statement.outputs) producers_[name] = &statement;
      for (const std::string& name : statement.inputs) readers_[name].push_back(&statement);
    }
  }

  // Returns false if it must stay a product of floats.
  bool prepare(const Statement& product) {
    const Statement* input = dequantization_of(product.inputs[0]);
    Statement* weight = dequantization_of(product.inputs[1]);
    if (!input || !weight) return true;
    // A bias becomes int32, in steps of the two scales' product. A row of zeros has a scale near 0.
    const double bias = largest_bias(product);
    if (bias > 0x1p30 * least_scale(*input) * least_scale(*weight)) return false;
    make_unsigned(*weight);
    return true;
  }

 private:
  // The name of the value whose elements it has.
  std::string source_of(std::string name) const {
    while (producers_.contains(name) && only_moves_values(*producers_.at(name)))
      name = producers_.at(name)->inputs[0];
    return name;
  }

  Statement* dequantization_of(const std::string& name) const {
    const auto found = producers_.find(source_of(name));
    return found != producers_.end() && found->second->type == "DequantizeLinear" ? found->second : nullptr;
  }

  Tensor constant(const std::string& name) const { return builder_.value_of({name, DType()}); }

  // It is 0 if only a run knows it.
  double least_scale(const Statement& dequantization) const {
    const Tensor scale = constant(source_of(dequantization.inputs[1]));
    return scale.defined() && scale.numel() > 0 ? amin(abs(scale)).item<double>() : 0;
  }

  double largest_of(const std::string& name) const {
    const Tensor t = constant(source_of(name));
    return t.defined() && t.numel() > 0 ? amax(abs(t.to(DType::float64))).item<double>() : 0;
  }

  // Of the constants that are added to that value next.
  double largest_addend(const std::string& name) {
    double largest = 0;
    for (const Statement* reader : readers_[name]) {
      if (only_moves_values(*reader)) largest = std::max(largest, largest_addend(reader->outputs[0]));
      if (reader->type == "Add")
        largest = std::max({largest, largest_of(reader->inputs[0]), largest_of(reader->inputs[1])});
    }
    return largest;
  }

  double largest_bias(const Statement& product) {
    return product.inputs.size() > 2 ? largest_of(product.inputs[2]) : largest_addend(product.outputs[0]);
  }

  // On x86 without VNNI, ONNX Runtime's sums of unsigned times signed bytes saturate at 16 bits.
  void make_unsigned(Statement& dequantization) {
    Texts& inputs = dequantization.inputs;
    const auto is_signed = [&](const std::string& name) {
      return constant(name).defined() && constant(name).dtype() == DType::int8;
    };
    if (inputs.size() < 3 || !is_signed(inputs[0]) || !is_signed(inputs[2])) return;
    for (const int i : {0, 2}) {
      std::string& shifted = unsigned_names_[inputs[i]];
      if (shifted.empty()) {
        const Tensor levels = bitwise_xor(constant(inputs[i]).view(DType::uint8), 128);
        shifted = builder_.constant(levels, builder_.claim(inputs[i] + ".uint8")).text;
      }
      inputs[i] = shifted;
    }
  }

  Builder& builder_;
  std::map<std::string, Statement*> producers_;
  std::map<std::string, std::vector<const Statement*>> readers_;
  std::map<std::string, std::string> unsigned_names_;
};

}  // namespace

void protect_integer_products(Builder& builder) {
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  std::vector<Statement>& statements = builder.block().statements;
  Protector protector(builder);
  std::vector<size_t> in_floats;
  for (size_t i = 0; i < statements.size(); ++i) {
    if (is_one_of(statements[i].type, {"Conv", "ConvTranspose", "Gemm", "MatMul"}) &&
        !protector.prepare(statements[i]))
      in_floats.push_back(i);
  }
  // A sum of one term changes nothing, and no runtime's pattern of an integer product holds one.
  for (; !in_floats.empty(); in_floats.pop_back()) {
    const auto product = statements.begin() + static_cast<int64_t>(in_floats.back());
    const std::string floats = builder.claim(product->inputs[0] + ".floats");
    Statement barrier{"Sum", {product->inputs[0]}, {floats}, {}, product->origin + "_input"};
    product->inputs[0] = floats;
    statements.insert(product, std::move(barrier));
  }
}

}  // namespace taper::detail::onnx
