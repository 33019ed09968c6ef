#include "formats/onnx/export/export.h"

#include "formats/onnx/export/integer_matmuls.h"
#include "formats/onnx/export/lowering.h"
#include "graph/aliases.h"

namespace taper::detail::onnx {
namespace {

// Returns ONNX's name for a symbolic size, such as "s0" or "2 * s0". A runtime may rely on sizes of one name
// being equal.
std::string size_name(const std::string& formula) {
  Strings symbols;
  const auto add = [&](const VariableName& name) {
    symbols.push_back(to_string(name));
    return static_cast<int>(symbols.size() - 1);
  };
  try {
    const Expression parsed(formula, add);
    const std::string shown = parsed.show(symbols);
    return shown.find('?') == std::string::npos ? shown : formula;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return formula;
  }
}

Strings size_formulas(const Signature::Input& input) {
  Strings formulas;
  for (const std::optional<Expression>& size : input.sizes) formulas.push_back(size ? size->text() : "");
  return formulas;
}

// `formulas` has SymPy's text for each dynamic size, as far as they are known.
ValueInfo value_info_for(const std::string& name, const Value& example, const Strings& formulas) {
  ValueInfo info{name, dtype_of(example)};
  info.sizes.emplace();
  for (int64_t d = 0; example.is<Tensor>() && d < example.get<Tensor>().dim(); ++d) {
    if (is_fixed(example.get<Tensor>(), d))
      info.sizes->emplace_back(example.get<Tensor>().size(d));
    else
      info.sizes->emplace_back(d < std::ssize(formulas) ? size_name(formulas[d]) : "");
  }
  return info;
}

class Exporter {
 public:
  Exporter(const Exported& model, const Graph& graph) : model_(model), graph_(graph) {
    for (const std::string& name : model.signature.input_names())
      input_names_.push_back(builder().claim(name));
    for (const std::string& name : model.signature.output_names)
      output_names_.push_back(builder().claim(name));
  }

  Model run() {
    Values inputs(graph_.inputs.size());
    // The user's inputs are added first, so that they stand before any state among the ONNX model's inputs.
    for (size_t i = model_.weights.size(); const Signature::Input& input : model_.signature.inputs) {
      if (input.is_constant) continue;
      inputs[i] = add_input(
          value_info_for(input_names_[i - model_.weights.size()], graph_.inputs[i], size_formulas(input)),
          graph_.inputs[i]);
      ++i;
    }
    add_weights(inputs);
    const std::optional<OnnxValue> check_zero = check_conditions(inputs);
    const Values outputs = lowering_.run(graph_, inputs);
    const std::vector<Strings>& sizes = model_.signature.output_sizes;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].is<Tensor>() && !outputs[i].is<Scalar>()) continue;
      OnnxValue value = lowering_.onnx_value(outputs[i]);
      if (check_zero)
        value = reshaped(value, emit("Add", {emit("Shape", {value}, {}, DType::int64), *check_zero}));
      builder().output(value, value_info_for(output_names_[i], graph_.outputs[i],
                                             i < sizes.size() ? sizes[i] : Strings()));
    }
    for (auto& [info, value, first] : variables_) {
      if (lowering_.onnx_value(value).text == first) continue;
      info.name = builder().claim(info.name + ".next");
      builder().output(lowering_.onnx_value(value), info);
    }
    check(!builder().graph().outputs.empty(),
          "an ONNX model needs an output, and this program has no tensor to give");
    protect_integer_matmuls(builder());
    return builder().finish();
  }

 private:
  // An input of the ONNX model. If its value has another name at the end, the model has written it.
  struct Variable {
    ValueInfo info;
    Value value;
    std::string first_name;
  };

  Value add_input(const ValueInfo& info, const Value& example) {
    builder().graph().inputs.push_back(info);
    Value value = lowering_.define(example, {info.name, info.dtype});
    variables_.push_back({info, value, lowering_.onnx_value(value).text});
    return value;
  }

  // ONNX has no assertions, but a runtime refuses an index that is out of range. This returns a value that is
  // 0 if the inputs meet the export's conditions, and fails to compute otherwise. Each output adds the value
  // to its own shape, and so depends on it.
  std::optional<OnnxValue> check_conditions(const Values& inputs) {
    Values leaves;
    for (size_t next = model_.weights.size(); const Signature::Input& input : model_.signature.inputs)
      leaves.push_back(input.is_constant ? input.example : inputs[next++]);
    std::optional<OnnxValue> all_hold;
    for (const Scalar& condition : model_.signature.trace_conditions(leaves)) {
      if (is_constant(condition) && condition.to<bool>()) continue;
      const OnnxValue holds = cast(lowering_.onnx_value(condition), DType::bool_);
      all_hold = all_hold ? emit("And", {*all_hold, holds}) : holds;
    }
    if (!all_hold) return std::nullopt;
    const Scoped named(builder().module, std::string("inputs outside the export's conditions"));
    return emit("Gather", {OnnxValue(Shape{0}), cast(emit("Not", {*all_hold}), DType::int64)});
  }

  // Makes each weight an initializer. A weight that the graph writes is also an input, for which the
  // initializer is the default.
  void add_weights(Values& inputs) {
    const Aliases aliases(graph_);
    // For each written storage, the first weight that was added for it.
    std::map<const Storage*, std::optional<size_t>> state;
    for (size_t i = 0; i < model_.weights.size(); ++i) {
      if (aliases.is_written(graph_.inputs[i])) state.try_emplace(storage_of(model_.weights[i].tensor));
    }
    for (size_t i = 0; i < model_.weights.size(); ++i) {
      const auto& [name, kind, t, is_frozen] = model_.weights[i];
      const auto found = state.find(storage_of(t));
      if (found == state.end() || t.numel() == 0) {
        inputs[i] = lowering_.define(graph_.inputs[i], builder().constant(t, builder().claim(name)));
      } else if (const std::optional<size_t> first = found->second) {
        check(view_key(model_.weights[*first].tensor) == view_key(t),
              "'{}' and '{}' are different views of memory that the model writes, which ONNX cannot express",
              model_.weights[*first].name, name);
        inputs[i] = inputs[*first];
      } else {
        const ValueInfo info = value_info_for(builder().claim(name), graph_.inputs[i], {});
        builder().add_initializer({info.name, t});
        inputs[i] = add_input(info, graph_.inputs[i]);
        found->second = i;
      }
    }
  }

  const Exported& model_;
  const Graph& graph_;
  Lowering lowering_;
  Strings input_names_;
  Strings output_names_;
  std::vector<Variable> variables_;
};

}  // namespace

Model export_model(const Exported& model, const Graph& graph) {
  Model made = Exporter(model, graph).run();
  if (const Strings conditions = model.signature.describe_conditions(); !conditions.empty())
    made.description = "The inputs must satisfy: " + join(conditions, "; ");
  return made;
}

}  // namespace taper::detail::onnx
