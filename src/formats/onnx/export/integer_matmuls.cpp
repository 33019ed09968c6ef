#include "formats/onnx/export/integer_matmuls.h"

#include <taper/ops.h>

#include "base/scoped.h"
#include "core/dispatch/op.h"

namespace taper::detail::onnx {
namespace {

bool is_one_of(const std::string& type, std::initializer_list<std::string_view> types) {
  return std::ranges::find(types, type) != types.end();
}

// A runtime looks through these operators when it matches its patterns.
bool only_moves_values(const NodeProto& proto) {
  return is_one_of(proto.type,
                   {"Cast", "Expand", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"});
}

class OverflowGuard {
 public:
  explicit OverflowGuard(Builder& builder) : builder_(builder) {
    for (NodeProto& proto : builder.graph().nodes) {
      for (const std::string& name : proto.outputs) producers_[name] = &proto;
      for (const std::string& name : proto.inputs) readers_[name].push_back(&proto);
    }
  }

  // Makes a matmul safe to run on integers, or returns false if it must stay in floats.
  bool prepare(const NodeProto& matmul) {
    const NodeProto* input = dequantization_of(matmul.inputs[0]);
    NodeProto* weight = dequantization_of(matmul.inputs[1]);
    if (!input || !weight) return true;
    // The runtime stores the bias as int32, in units of the two scales' product. That overflows if a scale is
    // near 0, as it is for a row of zeros.
    const double bias = largest_bias(matmul);
    if (bias > 0x1p30 * min_scale(*input) * min_scale(*weight)) return false;
    make_unsigned(*weight);
    return true;
  }

 private:
  // Follows a value back through the nodes that only move elements.
  std::string source_of(std::string name) const {
    while (producers_.contains(name) && only_moves_values(*producers_.at(name)))
      name = producers_.at(name)->inputs[0];
    return name;
  }

  NodeProto* dequantization_of(const std::string& name) const {
    const auto found = producers_.find(source_of(name));
    return found != producers_.end() && found->second->type == "DequantizeLinear" ? found->second : nullptr;
  }

  Tensor constant(const std::string& name) const { return builder_.value_of({name, DType()}); }

  // Returns 0 if the scale is not a constant.
  double min_scale(const NodeProto& dequantization) const {
    const Tensor scale = constant(source_of(dequantization.inputs[1]));
    return scale.defined() && scale.numel() > 0 ? amin(abs(scale)).item<double>() : 0;
  }

  double largest_of(const std::string& name) const {
    const Tensor t = constant(source_of(name));
    return t.defined() && t.numel() > 0 ? amax(abs(t.to(DType::float64))).item<double>() : 0;
  }

  // Returns the largest magnitude among the constants that are added to a value next.
  double largest_addend(const std::string& name) {
    double largest = 0;
    for (const NodeProto* reader : readers_[name]) {
      if (only_moves_values(*reader)) largest = std::max(largest, largest_addend(reader->outputs[0]));
      if (reader->type == "Add")
        largest = std::max({largest, largest_of(reader->inputs[0]), largest_of(reader->inputs[1])});
    }
    return largest;
  }

  double largest_bias(const NodeProto& matmul) {
    return matmul.inputs.size() > 2 ? largest_of(matmul.inputs[2]) : largest_addend(matmul.outputs[0]);
  }

  // On x86 without VNNI, ONNX Runtime's sums of unsigned times signed bytes saturate at 16 bits.
  void make_unsigned(NodeProto& dequantization) {
    Strings& inputs = dequantization.inputs;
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
  std::map<std::string, NodeProto*> producers_;
  std::map<std::string, std::vector<const NodeProto*>> readers_;
  std::map<std::string, std::string> unsigned_names_;
};

}  // namespace

void protect_integer_matmuls(Builder& builder) {
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  std::vector<NodeProto>& nodes = builder.graph().nodes;
  OverflowGuard guard(builder);
  std::vector<size_t> in_floats;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (is_one_of(nodes[i].type, {"Conv", "ConvTranspose", "Gemm", "MatMul"}) && !guard.prepare(nodes[i]))
      in_floats.push_back(i);
  }
  // A Sum of one term keeps a matmul in floats: it changes nothing, but breaks the runtime's pattern.
  for (; !in_floats.empty(); in_floats.pop_back()) {
    const auto matmul = nodes.begin() + static_cast<int64_t>(in_floats.back());
    const std::string floats = builder.claim(matmul->inputs[0] + ".floats");
    NodeProto barrier{"Sum", {matmul->inputs[0]}, {floats}, {}, matmul->name + "_input"};
    matmul->inputs[0] = floats;
    nodes.insert(matmul, std::move(barrier));
  }
}

}  // namespace taper::detail::onnx
