#include "formats/onnx/export.h"

#include "formats/onnx/integer_matmuls.h"
#include "formats/onnx/lowering.h"
#include "graph/aliases.h"

namespace taper::detail::onnx {
namespace {

// Such as "s0" or "2 * s0". Sizes of one name are equal, and a runtime may rely on that.
std::string size_name(const std::string& formula) {
  Texts symbols;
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

Texts size_formulas(const Signature::Input& input) {
  Texts formulas;
  for (const std::optional<Expression>& size : input.sizes) formulas.push_back(size ? size->text() : "");
  return formulas;
}

Port port_for(const std::string& name, const Value& example, const Texts& formulas) {
  Port port{name, dtype_of(example)};
  port.sizes.emplace();
  for (int64_t d = 0; example.is<Tensor>() && d < example.get<Tensor>().dim(); ++d) {
    if (is_fixed(example.get<Tensor>(), d))
      port.sizes->emplace_back(example.get<Tensor>().size(d));
    else
      port.sizes->emplace_back(d < std::ssize(formulas) ? size_name(formulas[d]) : "");
  }
  return port;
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
    // The model's own inputs come first.
    for (size_t i = model_.weights.size(); const Signature::Input& input : model_.signature.inputs) {
      if (input.is_constant) continue;
      inputs[i] =
          add_input(port_for(input_names_[i - model_.weights.size()], graph_.inputs[i], size_formulas(input)),
                    graph_.inputs[i]);
      ++i;
    }
    add_weights(inputs);
    const std::optional<Name> check_zero = check_conditions(inputs);
    const Values outputs = lowering_.run(graph_, inputs);
    const std::vector<Texts>& sizes = model_.signature.output_sizes;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].is<Tensor>() && !outputs[i].is<Scalar>()) continue;
      Name value = lowering_.name_of(outputs[i]);
      if (check_zero)
        value = reshaped(value, node("Add", {node("Shape", {value}, {}, DType::int64), *check_zero}));
      builder().output(value,
                       port_for(output_names_[i], graph_.outputs[i], i < sizes.size() ? sizes[i] : Texts()));
    }
    for (auto& [port, value, first] : variables_) {
      if (lowering_.name_of(value).text == first) continue;
      port.name = builder().claim(port.name + ".next");
      builder().output(lowering_.name_of(value), port);
    }
    check(!builder().block().outputs.empty(),
          "an ONNX model needs an output, and this program has no tensor to give");
    protect_integer_products(builder());
    return builder().finish();
  }

 private:
  struct Variable {
    Port port;
    Value value;
    std::string first_name;
  };

  Value add_input(const Port& port, const Value& example) {
    builder().block().inputs.push_back(port);
    Value value = lowering_.define(example, {port.name, port.dtype});
    variables_.push_back({port, value, lowering_.name_of(value).text});
    return value;
  }

  // ONNX has no assertions, but a runtime refuses an index that is out of range. This gives 0 where the
  // inputs meet the export's conditions, and fails elsewhere. Each output adds it to its own shape.
  std::optional<Name> check_conditions(const Values& inputs) {
    Values leaves;
    for (size_t next = model_.weights.size(); const Signature::Input& input : model_.signature.inputs)
      leaves.push_back(input.is_constant ? input.example : inputs[next++]);
    std::optional<Name> all_hold;
    for (const Scalar& condition : model_.signature.trace_conditions(leaves)) {
      if (is_constant(condition) && condition.to<bool>()) continue;
      const Name holds = cast(lowering_.name_of(condition), DType::bool_);
      all_hold = all_hold ? node("And", {*all_hold, holds}) : holds;
    }
    if (!all_hold) return std::nullopt;
    const Scoped named(builder().module, std::string("inputs outside the export's conditions"));
    return node("Gather", {Name(Shape{0}), cast(node("Not", {*all_hold}), DType::int64)});
  }

  // A weight that is written is an input, with its present value as the default.
  void add_weights(Values& inputs) {
    const Aliases aliases(graph_);
    std::map<const Storage*, std::optional<size_t>> state;
    for (size_t i = 0; i < model_.weights.size(); ++i) {
      if (aliases.is_written(graph_.inputs[i])) state[storage_of(model_.weights[i].tensor)];
    }
    for (size_t i = 0; i < model_.weights.size(); ++i) {
      const auto& [name, kind, t] = model_.weights[i];
      const auto found = state.find(storage_of(t));
      if (found == state.end() || t.numel() == 0) {
        inputs[i] = lowering_.define(graph_.inputs[i], builder().constant(t, builder().claim(name)));
      } else if (const std::optional<size_t> first = found->second) {
        check(view_key(model_.weights[*first].tensor) == view_key(t),
              "'{}' and '{}' are different views of memory that the model writes, which ONNX cannot express",
              model_.weights[*first].name, name);
        inputs[i] = inputs[*first];
      } else {
        const Port port = port_for(builder().claim(name), graph_.inputs[i], {});
        builder().add_initializer({port.name, t});
        inputs[i] = add_input(port, graph_.inputs[i]);
        found->second = i;
      }
    }
  }

  const Exported& model_;
  const Graph& graph_;
  Lowering lowering_;
  Texts input_names_, output_names_;
  std::vector<Variable> variables_;
};

}  // namespace

Model export_model(const Exported& model, const Graph& graph) {
  Model made = Exporter(model, graph).run();
  if (const Texts conditions = model.signature.describe_conditions(); !conditions.empty())
    made.description = "The inputs must satisfy: " + join(conditions, "; ");
  return made;
}

}  // namespace taper::detail::onnx
