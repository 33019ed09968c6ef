// Private entry points through which the tests run one operator by its ref, its captured graph, its optimized
// graph or its ONNX export.
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "compiler/compiled.h"
#include "compiler/passes/passes.h"
#include "core/dispatch/bind.h"
#include "formats/onnx/export/export.h"
#include "formats/onnx/writer.h"
#include "graph/capture.h"
#include "graph/interpreter.h"
#include "runtime/editing.h"

namespace taper::python {
namespace {

const Op& op_named(const std::string& name) {
  const Op* op = find_op(name);
  if (!op) fail("there is no operator {}", name);
  return *op;
}

Values bind_call(const Op& op, const nb::tuple& args, const nb::dict& kwargs) {
  std::vector<Argument> arguments;
  for (const nb::handle arg : args) arguments.push_back({"", to_value(arg)});
  for (const auto [name, arg] : kwargs) arguments.push_back({PyUnicode_AsUTF8(name.ptr()), to_value(arg)});
  return bind_arguments(op, arguments);
}

// Builds the inputs of a graph from the arguments of two calls. Every tensor becomes an input, and so does
// every number that differs between the calls. A size that differs is dynamic. Each add() replaces the first
// call's argument with the graph's input, and appends the second call's argument to `values`.
struct GraphInputs {
  void add(Tensor& tensor, const Tensor& other) {
    if (!tensor.defined() || is_wrapped(tensor)) return;
    uint64_t dynamic_dims = 0;
    for (int64_t d = 0; d < tensor.dim(); ++d) dynamic_dims |= uint64_t{tensor.size(d) != other.size(d)} << d;
    tensor = graph.add_tensor(tensor, dynamic_dims);
    graph.inputs.emplace_back(tensor);
    values.emplace_back(other);
  }
  Scalar add(const Scalar& number, const Scalar& other) {
    if (to_string(number) == to_string(other)) return number;
    values.emplace_back(other);
    return graph.inputs.emplace_back(graph.add_number(number)).get<Scalar>();
  }
  void add(Value& value, const Value& other) {
    if (value.is<Tensor>()) {
      add(value.get<Tensor>(), other.get<Tensor>());
    } else if (value.is<Scalar>()) {
      value = add(value.get<Scalar>(), other.get<Scalar>());
    } else if (value.is<TensorList>()) {
      auto& tensors = value.get<TensorList>();
      for (size_t i = 0; i < tensors.size(); ++i) add(tensors[i], other.get<TensorList>().at(i));
    } else if (value.is<SizeList>()) {
      auto& sizes = value.get<SizeList>();
      for (int64_t i = 0; i < sizes.size(); ++i)
        sizes[i] = as_size(add(Scalar(sizes[i]), Scalar(other.get<SizeList>()[i])));
    }
  }

  Graph graph;
  Values values;
};

// Captures the operator's ref as a graph of primitives on the first arguments, and runs that graph on the
// second arguments. Returns NotImplemented if the ref cannot be captured.
nb::object replay_ref(const std::string& name, const nb::tuple& args, const nb::dict& kwargs,
                      const nb::tuple& other_args, const nb::dict& other_kwargs) {
  const Op& op = op_named(name);
  Values arguments = bind_call(op, args, kwargs);
  const Values others = bind_call(op, other_args, other_kwargs);
  GraphInputs inputs;
  for (size_t i = 0; i < arguments.size(); ++i) inputs.add(arguments[i], others[i]);
  Graph& graph = inputs.graph;
  if (!Capture(graph, graph.nodes, Capture::Depth::kernels).try_inline(op, arguments, graph.outputs))
    return nb::not_implemented();
  return to_python(Interpreter(graph).run(inputs.values));
}

// Captures one call as a graph, optimizes the graph, and runs it through a plan. The arguments from
// `first_weight` on become constants, unless the operator writes to them.
nb::object run_compiled(const std::string& name, const nb::tuple& args, const nb::dict& kwargs,
                        size_t first_weight) {
  const Op& op = op_named(name);
  Values arguments = bind_call(op, args, kwargs);
  const Device device = device_of(arguments);
  GraphInputs inputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Value given = arguments[i];
    for_tensors(arguments[i], [](Tensor& t) { t = DeviceCopier({})(t); });
    if (i < first_weight || op.parameters[i].written || op.has(Tag::updates_statistics))
      inputs.add(arguments[i], given);
  }
  Graph& graph = inputs.graph;
  try {
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    call(op, arguments, graph.outputs);
  } catch (const Error&) {
    return nb::not_implemented();  // The size of the result depends on the data.
  }
  optimize(graph, false, device);
  return to_python(Runner(graph, true, device).run(inputs.values));
}

// Writes an ONNX model of one call on the first arguments, and returns the model's inputs for the second
// arguments.
nb::object export_call(const std::string& name, const nb::tuple& args, const nb::dict& kwargs,
                       const nb::tuple& other_args, const nb::dict& other_kwargs, const std::string& path) {
  const Op& op = op_named(name);
  Values arguments = bind_call(op, args, kwargs);
  const Values others = bind_call(op, other_args, other_kwargs);
  GraphInputs inputs;
  for (size_t i = 0; i < arguments.size(); ++i) inputs.add(arguments[i], others[i]);
  Graph& graph = inputs.graph;
  Values results;
  try {
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    call(op, arguments, results);
  } catch (const std::exception&) {
    return nb::not_implemented();  // The number or the sizes of its results depend on more than the shapes.
  }
  for (const Value& result : results) {
    if (result.is<Scalar>()) graph.outputs.push_back(result);
    for_tensors(result, [&](const Tensor& t) { graph.outputs.emplace_back(t); });
  }
  Exported model;
  for (const Value& input : graph.inputs) model.signature.inputs.push_back({"input", input});
  model.signature.output_names.resize(graph.outputs.size(), "output");
  onnx::write_model(onnx::export_model(model, graph), path);
  return to_python(inputs.values);
}

}  // namespace

void bind_testing(nb::module_& module) {
  module.def("_run_compiled", run_compiled);
  module.def("_export_call", export_call);
  module.def("_replay_ref", replay_ref);
  module.def("_call_ref", [](const std::string& name, const nb::tuple& args, const nb::dict& kwargs) {
    Values results;
    const Values arguments = bind_call(op_named(name), args, kwargs);
    const DispatchGuard on_device(dispatch_state().on_device(device_of(arguments)));
    call_ref(op_named(name), arguments, results);
    return to_python(results);
  });
  module.def("_operator_table", [] {
    nb::dict table;
    for (const Op* op : all_ops()) {
      const bool has_ref = op->rules->has_ref || op->is_derived();
      table[to_str(op->name)] = nb::make_tuple(to_str(op->schema), op->rules->has_kernel, has_ref);
    }
    return table;
  });
  // The next save as .pt2 then writes the graph anew, as it does for a program that was changed.
  module.def("_forget_archive", [](const Program& program) {
    replace_model(program.session_(), editable_model(program.session_()));
  });
  module.def("_operators_run", [](const Program& program) {
    nb::list names;
    for (const auto& entry : program.session_().plan().entries)
      names.append(to_str(entry.fused_ops.empty() ? entry.op : entry.op + " " + entry.fused_ops));
    return names;
  });
}

}  // namespace taper::python
