// The fuzz targets that load and then run: whole graphs, and single operators with any arguments.
#include <taper/autograd.h>
#include <taper/ops.h>

#include "compiler/compiled.h"
#include "core/dispatch/bind.h"
#include "formats/onnx/export/export.h"
#include "formats/pt2/json_readers.h"
#include "graph/capture.h"
#include "graph/cost.h"
#include "runtime/files/loading.h"
#include "runtime/session.h"
#include "targets.h"

namespace taper::detail::fuzz {
namespace {

// Reads every result, and differentiates those that it can.
void use_results(const Values& results) {
  TensorList tracked;
  TensorList seeds;
  for (const Tensor& t : as_tensors(results)) {
    if (!t.defined()) continue;
    const Tensor copy = t.detach().clone();
    if (t.requires_grad()) {
      tracked.push_back(t);
      seeds.push_back(copy);
    }
  }
  if (!tracked.empty()) autograd::backward(tracked, {seeds});
}

template <class Enum>
Enum one_of(const Json& code, int count) {
  check(code.integer() >= 0 && code.integer() < count, "there are {} kinds", count);
  return static_cast<Enum>(code.integer());
}

Shape integers_in(const Json& list) {
  Shape integers;
  for (const Json& item : list.items()) integers.push_back(item.integer());
  return integers;
}

// The orders are row-major, column-major, with gaps, and one element expanded.
Tensor tensor_from(const Json& json) {
  const Shape shape = integers_in(json["shape"]);
  const auto dtype = one_of<DType>(json["dtype"], kDTypeCount);
  const int order = one_of<int>(json["order"], 4);
  const std::vector<Json> items = json["values"].items();
  check(!items.empty(), "there are no values");
  const bool is_whole = std::ranges::all_of(items, &Json::is_integer);
  Tensor flat = empty({order == 3 ? 1 : allocate({shape, dtype}, true).numel()},
                      is_whole ? DType::int64 : DType::float64);
  check(flat.numel() <= 1 << 16, "it is too large");
  for (int64_t i = 0; i < flat.numel(); ++i) {
    const Json& item = items[i % items.size()];
    if (is_whole)
      pointer<int64_t>(flat)[i] = item.integer();
    else
      pointer<double>(flat)[i] = item.real();
  }
  flat = flat.to(dtype);
  Shape strides = dense_strides(shape);
  if (order == 3) return make_tensor(flat.impl_().storage, {shape, dtype, Shape::filled(shape.size(), 0)});
  Shape dims = row_major_order(shape.size());
  if (order == 1) {
    std::ranges::reverse(dims);
    strides = dense_strides(shape, dims);
  }
  for (int64_t& stride : strides) stride *= order == 2 ? 2 : 1;
  return allocate({shape, dtype, strides}).copy_(flat.view(shape));
}

Value argument_from(const Json& json, Type type) {
  if (json.is_null()) return {};
  if (json.is_object()) return tensor_from(json);
  if (json.is_string()) return json.string();
  if (json.is_boolean()) return json.boolean();
  if (type == Type::dtype) return one_of<DType>(json, kDTypeCount);
  if (type == Type::layout) return Layout::strided;
  if (type == Type::memory_format) return one_of<MemoryFormat>(json, 4);
  if (!json.is_list()) return json.is_integer() ? Value(json.integer()) : Value(json.real());
  if (type != Type::tensors && type != Type::floats) return integers_in(json);
  TensorList tensors;
  Floats floats;
  for (const Json& item : json.items()) {
    if (type == Type::floats)
      floats.push_back(item.real());
    else
      tensors.push_back(item.is_null() ? Tensor() : tensor_from(item));
  }
  return type == Type::floats ? Value(floats) : Value(tensors);
}

// A refusal must not end the trial.
void try_onnx(const Exported& model, const Graph& graph) {
  try {
    const NoGrad no_grad;
    onnx::export_model(model, graph);
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
  }
}

// As a graph of one node, whose other tensors are weights.
Values run_compiled(const Op& op, Values arguments, bool all_are_inputs) {
  Graph graph;
  Values inputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_tensors(arguments[i], [&](Tensor& t) {
      if (is_wrapped(t) || (i > 0 && !all_are_inputs && !op.parameters[i].written)) return;
      inputs.emplace_back(t);
      graph.inputs.emplace_back(t = graph.add_tensor(t, 0));
    });
  }
  {
    const Capture capture(graph, graph.nodes, Capture::Depth::whole);
    call(op, arguments, graph.outputs);
  }
  Exported model;
  for (const Value& input : graph.inputs) model.signature.inputs.push_back({"input", input});
  model.signature.output_names.resize(graph.outputs.size());
  try_onnx(model, graph);
  return Compiled(std::move(graph), true, {}).run(inputs);
}

// Small whole numbers, which serve as indices too.
Tensor made_up(const Spec& spec) {
  const Tensor t = allocate(spec);
  const int64_t count = storage_of(t)->size / itemsize(spec.dtype);
  make_tensor(t.impl_().storage, {{count}, spec.dtype}).copy_(arange(count).remainder(2));
  return t;
}

}  // namespace

// Bit 0 of "how" asks for gradients, and bit 1 for the compiler.
void feed_operator(std::string_view text) {
  const JsonDocument document(text);
  const Json root = document.root();
  const Op* op = find_op(root["op"].string());
  check(op != nullptr, "there is no such operator");
  // Taper's own come from a file only in an optimized graph, which is neither rewritten nor differentiated.
  const int how = op->name.starts_with("taper::") ? 0 : one_of<int>(root["how"], 4);
  std::vector<Argument> given;
  for (const Json& item : root["args"].items()) {
    if (given.size() == op->parameters.size()) break;
    const Parameter& parameter = op->parameters[given.size()];
    given.push_back({parameter.name, argument_from(item, parameter.type)});
    for_tensors(given.back().value, [&](const Tensor& t) {
      t.requires_grad_(how % 2 == 1 && is_floating_point(t.dtype()) && !parameter.written);
    });
  }
  const Values arguments = bind_arguments(*op, given);
  Values results;
  if (how < 2)
    call(*op, arguments, results);
  else
    results = run_compiled(*op, arguments, how == 3);
  use_results(results);
}

void feed_graph(std::string_view text) {
  const JsonDocument document(text);
  const Json module = document.root()["graph_module"];
  const std::vector<Json> specs = module["signature"]["input_specs"].items();
  Exported model;
  auto next = specs.begin();
  read_program(
      document.root(),
      [&](const std::string&) {
        const Json spec = (next = std::find_if(next, specs.end(), [](const Json& s) {
                             return s.find("parameter") || s.find("buffer") || s.find("tensor_constant");
                           }))++->choice();
        return made_up(read_spec(module["graph"]["tensor_values"][spec["arg"]["name"].string()]));
      },
      model);
  estimate_cost(model.graph);
  for (const Signature::Input& input : model.signature.inputs) model.signature.describe(input);

  // The text's length picks among the ways to run it.
  const size_t way = text.size();
  const Program program = make_program(model, "fuzzed", LoadOptions{.optimize = way % 4 != 0});
  if (way % 2 == 0) try_onnx(model, model.graph);
  if (way % 3 == 0) program.requires_grad_();
  if (way % 7 == 0) program.session_().set_training(!program.training());
  for (const int64_t growth : {0, 1}) {
    Values leaves;
    for (const auto& [name, example, is_constant, sizes] : model.signature.inputs) {
      leaves.push_back(is_constant ? example : example_of(example));
      if (is_constant || !example.is<Tensor>()) continue;
      Shape shape = example.get<Tensor>().shape();
      for (int64_t d = 0; d < shape.size(); ++d) shape[d] += sizes[d] ? growth : 0;
      leaves.back() = made_up({shape, example.get<Tensor>().dtype()});
    }
    use_results(program.session_().run(leaves));
  }
}

}  // namespace taper::detail::fuzz
