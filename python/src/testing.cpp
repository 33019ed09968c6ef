// Private entry points through which the tests reach refs, capture and the optimized graph.
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "compiler/compiled.h"
#include "compiler/passes/passes.h"
#include "core/dispatch/bind.h"
#include "formats/onnx/export/export.h"
#include "formats/onnx/writer.h"
#include "graph/capture.h"
#include "graph/interpreter.h"
#include "runtime/session.h"

namespace taper::python {
namespace {

const Op& op_named(const std::string& name) {
  const Op* op = find_op(name);
  if (!op) fail("there is no operator {}", name);
  return *op;
}

Values bound(const Op& op, const nb::tuple& args, const nb::dict& kwargs) {
  std::vector<Argument> arguments;
  for (const nb::handle arg : args) arguments.push_back({"", to_value(arg)});
  for (const auto [name, arg] : kwargs) arguments.push_back({PyUnicode_AsUTF8(name.ptr()), to_value(arg)});
  return bind_arguments(op, arguments);
}

// Makes a graph input of every tensor, and of every size that differs between two calls.
struct Inputs {
  void add(Tensor& t, const Tensor& other) {
    if (!t.defined() || is_wrapped(t)) return;
    uint64_t dynamic = 0;
    for (int64_t d = 0; d < t.dim(); ++d) dynamic |= uint64_t{t.size(d) != other.size(d)} << d;
    graph.inputs.emplace_back(t = graph.add_tensor(t, dynamic));
    values.emplace_back(other);
  }
  Scalar add(const Scalar& number, const Scalar& other) {
    if (to_string(number) == to_string(other)) return number;
    values.emplace_back(other);
    return graph.inputs.emplace_back(graph.add_number(number)).get<Scalar>();
  }
  void add(Value& v, const Value& other) {
    if (v.is<Tensor>()) add(v.get<Tensor>(), other.get<Tensor>());
    if (v.is<Scalar>()) v = add(v.get<Scalar>(), other.get<Scalar>());
    for (size_t i = 0; v.is<TensorList>() && i < v.get<TensorList>().size(); ++i)
      add(v.get<TensorList>()[i], other.get<TensorList>().at(i));
    for (int64_t i = 0; v.is<SizeList>() && i < v.get<SizeList>().size(); ++i)
      v.get<SizeList>()[i] = as_size(add(Scalar(v.get<SizeList>()[i]), Scalar(other.get<SizeList>()[i])));
  }

  Graph graph;
  Values values;
};

// Captures the ref, down to primitives, on the first arguments, and runs that graph on the second.
nb::object replay(const std::string& name, const nb::tuple& args, const nb::dict& kwargs,
                  const nb::tuple& other_args, const nb::dict& other_kwargs) {
  const Op& op = op_named(name);
  Values arguments = bound(op, args, kwargs);
  const Values others = bound(op, other_args, other_kwargs);
  Inputs inputs;
  for (size_t i = 0; i < arguments.size(); ++i) inputs.add(arguments[i], others[i]);
  Graph& graph = inputs.graph;
  if (!Capture(graph, graph.nodes, Capture::Depth::kernels).try_inline(op, arguments, graph.outputs))
    return nb::not_implemented();
  return to_python(Interpreter(graph).run(inputs.values));
}

// Optimizes a graph of one call, and runs it by plans. Arguments from `first_weight` on are constants.
nb::object run_compiled(const std::string& name, const nb::tuple& args, const nb::dict& kwargs,
                        size_t first_weight) {
  const Op& op = op_named(name);
  Values arguments = bound(op, args, kwargs);
  const Device device = device_of(arguments);
  Inputs inputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Value given = arguments[i];
    for_tensors(arguments[i], [](Tensor& t) { t = Mover({})(t); });
    if (i < first_weight || op.parameters[i].written || op.has(Tag::updates_statistics))
      inputs.add(arguments[i], given);
  }
  Graph& graph = inputs.graph;
  try {
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    call(op, arguments, graph.outputs);
  } catch (const Error&) {
    return nb::not_implemented();  // Its result's size depends on data.
  }
  optimize(graph, false, device);
  return to_python(Runner(graph, true, device).run(inputs.values));
}

// Writes an ONNX model of one call on the first arguments. It returns that model's inputs for the second.
nb::object export_call(const std::string& name, const nb::tuple& args, const nb::dict& kwargs,
                       const nb::tuple& other_args, const nb::dict& other_kwargs, const std::string& path) {
  const Op& op = op_named(name);
  Values arguments = bound(op, args, kwargs);
  const Values others = bound(op, other_args, other_kwargs);
  Inputs inputs;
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
  module.def("_replay_ref", replay);
  module.def("_call_ref", [](const std::string& name, const nb::tuple& args, const nb::dict& kwargs) {
    Values results;
    const Values arguments = bound(op_named(name), args, kwargs);
    const DispatchGuard where(dispatch_state().on_device(device_of(arguments)));
    call_ref(op_named(name), arguments, results);
    return to_python(results);
  });
  module.def("_operator_table", [] {
    nb::dict table;
    for (const Op* op : all_ops())
      table[to_str(op->name)] =
          nb::make_tuple(to_str(op->schema), op->rules->has_kernel, op->rules->has_ref || op->is_derived());
    return table;
  });
  module.def("_operators_run", [](const Program& program) {
    nb::list names;
    for (const auto& entry : program.session_().plan().entries)
      names.append(to_str(entry.formula.empty() ? entry.op : entry.op + " " + entry.formula));
    return names;
  });
}

}  // namespace taper::python
