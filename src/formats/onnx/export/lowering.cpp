#include "formats/onnx/export/lowering.h"

#include "core/dispatch/autocast.h"
#include "graph/aliases.h"

namespace taper::detail::onnx {
namespace {

// A larger constant is left for the runtime to compute, which keeps the file small and tied weights shared.
constexpr int64_t kMaxFoldedElements = 1024;
// Reading or writing a view recurses to its base, so the depth is limited.
constexpr int64_t kMaxViewDepth = 1000;

constinit thread_local Lowering* active_lowering = nullptr;

// Returns whether `body` ran to its end. It stops where it needs a value that only a run has, or something
// that ONNX lacks.
bool succeeds(FunctionRef<void()> body) {
  try {
    body();
    return true;
  } catch (const Undecided&) {
    return false;
  } catch (const std::out_of_range&) {  // A damaged graph's lists may not match.
    return false;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;
  }
}

bool has_complex(std::span<const Value> values) {
  bool found = false;
  for (const Value& value : values) {
    found = found || (value.is<Scalar>() && value.get<Scalar>().is_complex());
    for_tensors(value, [&](const Tensor& t) { found = found || is_complex(t.dtype()); });
  }
  return found;
}

bool gives_view(const Op& op, std::span<const Value> arguments) {
  Values ignored;
  return op.rules->view || (&op == &op_reshape::op &&
                            succeeds([&] { call_meta(op_view::op, examples_of(arguments), ignored); }));
}

// Whether the operator is the in-place variant of a functional operator with the same arguments.
bool is_update(const Op& op) {
  return op.functional && op.is_derived() && op.parameters[0].written && op.returns == Returns::tensor &&
         op.parameters.size() == op.functional->parameters.size();
}

// Lowers chunk and split to slices. Their refs would count the pieces from the size, which may be dynamic,
// but the export has fixed that count.
std::optional<TensorList> cut_into_pieces(const Node& node, const Values& arguments) {
  if (node.op != &op_chunk::op && node.op != &op_split_Tensor::op) return std::nullopt;
  const auto& whole = arguments[0].get<Tensor>();
  const auto given = arguments[1].as<Size>();
  const auto dim = arguments[2].as<int64_t>();
  const Size length = node.op == &op_chunk::op ? (size_of(whole, dim) + given - 1) / given : given;
  TensorList pieces(node.outputs.at(0).get<TensorList>().size());
  for (int64_t i = 0; Tensor & piece : pieces) {
    piece = whole.slice(dim, length * i, length * (i + 1));
    ++i;
  }
  return pieces;
}

}  // namespace

DType dtype_of(const Value& value) {
  if (value.is<Tensor>()) return value.get<Tensor>().dtype();
  const auto& number = value.get<Scalar>();
  if (number.is_bool()) return DType::bool_;
  return number.is_integer() ? DType::int64 : DType::float64;
}

Lowering::Lowering() {
  for (const auto table : {pointwise_mappings(), shape_mappings(), indexing_mappings(), layer_mappings(),
                           image_mappings(), resampling_mappings(), quantization_mappings()}) {
    for (const Mapping& mapping : table) mappings_[mapping.op] = &mapping;
  }
  active_lowering = this;
}

Lowering::~Lowering() { active_lowering = nullptr; }

Lowering& Lowering::active() { return *active_lowering; }

Value Lowering::define(const Value& example, const OnnxValue& name) {
  const OnnxValue value = cast(name, held_type(dtype_of(example)));
  Value made;
  if (example.is<Tensor>()) {
    made = symbols_.add_tensor(example.get<Tensor>(), example.get<Tensor>().impl_().dynamic_dims);
  } else if (const Tensor known = builder.value_of(value); known.defined()) {
    const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
    return known.item();
  } else {
    if (numbers_.contains(value.text)) return numbers_[value.text];
    made = symbols_.add_number(example.get<Scalar>().example_());
    numbers_[value.text] = made.get<Scalar>();
  }
  values_.push_back(std::make_shared<SymbolValue>(SymbolValue{value}));
  return made;
}

Value Lowering::declare(const Value& declared, const Value& value) {
  if (declared.is<Scalar>() && value.is<Scalar>() && !is_constant(value))
    return declared.get<Scalar>().with_id_(symbol_of(value));
  if (!declared.is<Tensor>() || !value.is<Tensor>()) return value;
  if (is_constant(value)) return define(declared, onnx_value(value));
  values_.push_back(values_[symbol_of(value)]);
  return symbols_.add_tensor(declared.get<Tensor>(), declared.get<Tensor>().impl_().dynamic_dims);
}

OnnxValue Lowering::onnx_value(const Value& value) {
  if (is_constant(value)) {
    const Tensor t = value.is<Tensor>() ? value.get<Tensor>() : wrap(value.get<Scalar>());
    require(!is_meta(t));
    return cast(builder.constant(t), held_type(t.dtype()));
  }
  const std::shared_ptr<SymbolValue> cell = values_[symbol_of(value)];
  if (!cell->view) return cell->name;
  if (const std::string source = onnx_value(cell->arguments[0]).text; source != cell->source) {
    const std::optional<OnnxValues> names = compute(*cell->view, cell->arguments, {cell->example});
    cell->name = names ? cast(names->at(0), held_type(cell->example.dtype())) : refuse(cell->example);
    cell->source = source;
  }
  return cell->name;
}

bool Lowering::is_base(const Tensor& t) const {
  return symbol_of(t) != kNoSymbol && !values_[symbol_of(t)]->view && is_dense(t) && t.storage_offset() == 0;
}

void Lowering::assign(const Tensor& target, const OnnxValue& value) {
  require(symbol_of(target) != kNoSymbol);
  const std::shared_ptr<SymbolValue> cell = values_[symbol_of(target)];
  cell->name = cast(cast(value, target.dtype()), held_type(target.dtype()));
  if (!cell->view) return;
  const Op& op = *cell->view;
  const Tensor source = cell->arguments[0].get<Tensor>();
  const bool shows_all = op.rules->inverse && &op != &op_slice_Tensor::op && &op != &op_select_int::op &&
                         &op != &op_diagonal::op;
  OnnxValue whole;
  if (shows_all) {
    const Value updated = define(cell->example, cell->name);
    op.unbox(cell->arguments.data(),
             [&](const AnyArgs& a) { whole = op.rules->inverse(a, updated.get<Tensor>()); });
  } else {
    // Taking the same view of the elements' flat indices shows where the new values go.
    require(&op != &op_as_strided::op || source.is_contiguous());
    Values arguments = cell->arguments;
    arguments[0] = arange(numel_of(source)).view(sizes_of(source));
    if (&op == &op_as_strided::op) arguments[0] = arguments[0].get<Tensor>().clone();
    Values positions;
    call(op, arguments, positions);
    const auto flat = [](const OnnxValue& name) { return reshaped(name, Shape{-1}); };
    whole =
        reshaped(emit("ScatterElements", {flat(source), flat(positions[0].get<Tensor>()), flat(cell->name)}),
                 shape_of(source));
  }
  assign(source, whole);
  cell->source = onnx_value(source).text;
}

OnnxValue Lowering::refuse(const Value& example, std::string_view reason) {
  const std::string_view name = node_->op ? node_->op->name : "control flow";
  const bool is_about_types = has_complex(node_->inputs) || has_complex(node_->outputs);
  return builder.refuse(held_type(dtype_of(example)),
                        format("{}{}", name, is_about_types ? " on complex numbers" : reason));
}

std::optional<OnnxValues> Lowering::fold(const Op& op, std::span<const Value> arguments) {
  if (op.has(Tag::random | Tag::reads_strides) && &op != &op_view_as_complex::op) return std::nullopt;
  Values known(arguments.begin(), arguments.end());
  bool is_known = !op.custom && std::ranges::none_of(op.parameters, &Parameter::written);
  for (Value& value : known) {
    for_tensors(value, [&](Tensor& t) {
      if (symbol_of(t) == kNoSymbol || !is_known) return;
      const Tensor constant = builder.value_of(onnx_value(t));
      is_known = constant.defined() && constant.dtype() == t.dtype();
      if (is_known) t = constant;
    });
    if (!is_known || !is_constant(value)) return std::nullopt;
  }
  const DispatchGuard no_mode(dispatch_state().with_mode(nullptr));
  Values results;
  if (!succeeds([&] { call(&op == &op_view::op ? op_reshape::op : op, known, results); }))
    return std::nullopt;
  OnnxValues names;
  for (const Value& result : results) {
    const Tensor t = result.is<Tensor>() ? result.get<Tensor>() : wrap(result.get<Scalar>());
    // The uninitialized memory of `empty` must not reach the file.
    names.push_back(builder.constant(op.name.find("empty") == std::string::npos ? t : zeros_like(t)));
  }
  return names;
}

std::optional<OnnxValues> Lowering::compute(const Op& op, std::span<const Value> arguments,
                                            const Values& examples) {
  const DispatchGuard lowering(dispatch_state().with_mode(this));
  const auto is_small = [](const Value& v) {
    return !v.is<Tensor>() || v.get<Tensor>().numel() <= kMaxFoldedElements;
  };
  const auto mapping = mappings_.find(&op);
  const bool is_mapped = mapping != mappings_.end() && !has_complex(arguments) && !has_complex(examples);
  std::optional<OnnxValues> names;
  // A dequantization is never folded, as it tells a runtime that the weight is integers.
  const bool marks_integers = &op == &op_dequantize_bytes::op || &op == &op_dequantize_int4::op;
  if (!is_mapped || (std::ranges::all_of(examples, is_small) && !marks_integers)) names = fold(op, arguments);
  if (names || !is_mapped) return names;
  const Tensor out = examples[0].is<Tensor>() ? examples[0].get<Tensor>() : Tensor();
  const bool is_lowered = succeeds(
      [&] { op.unbox(arguments.data(), [&](const AnyArgs& a) { names = mapping->second->lower(a, out); }); });
  return is_lowered ? names : fold(op, arguments);
}

// Returns meta tensors or numbers like the call's results. A size that depends on data gets the example 2.
Values Lowering::examples_for(const Op& op, std::span<const Value> arguments) const {
  Values results;
  if (&op == &op__local_scalar_dense::op) {
    const DType dtype = dtype_of(arguments[0]);
    if (dtype == DType::bool_) return {Scalar(true)};
    return {is_integral(dtype) ? Scalar(2) : Scalar(2.0)};
  }
  if (&op == &op_nonzero::op || &op == &op_nms::op) {
    const Tensor found = allocate(
        {&op == &op_nms::op ? Shape{2} : Shape{2, arguments[0].get<Tensor>().dim()}, DType::int64}, true);
    found.impl_().dynamic_dims = 1;
    return {found};
  }
  if (op.parameters[0].written && op.returns == Returns::tensor) return {arguments[0]};
  try {
    call_meta(op, examples_of(arguments), results);
  } catch (const Error& error) {
    // The examples of sizes that depend on data need not agree with each other.
    rethrow_if_interrupted(error);
    if (&op != node_->op || op.rules->has_ref) throw;
    return node_->outputs;
  }
  mark_varying_sizes(op, arguments, results);
  return results;
}

void Lowering::lower(const Op& op, std::span<const Value> arguments, Values& results) {
  if (op.returns == Returns::nothing && std::ranges::none_of(op.parameters, &Parameter::written))
    return;  // ONNX has no assertions.
  if (&op == &op_contiguous::op) return look_inside(op, arguments, results);
  if (op.has(Tag::changes_shape)) {  // An in-place view, such as unsqueeze_. Later nodes read its result, so
                                     // the plain view will do.
    std::string name(op.name);
    name.erase(name.rfind('_', name.find('.')), 1);
    const Op* view = &op == &op_transpose_::op ? &op_transpose_int::op : find_op(name);
    require(view && view->parameters.size() == arguments.size() && may_alias(*view));
    return call(*view, arguments, results);
  }
  if (is_update(op)) {
    Values made;
    call(*op.functional, arguments, made);
    assign(arguments[0].get<Tensor>(), made[0].get<Tensor>());
    return results.push_back(arguments[0]);
  }
  // An operator with a kernel may have a ref that only normalizes the arguments and calls the operator again.
  // The count of callers ends that recursion.
  const bool has_ref = (op.rules->has_ref || op.is_derived()) &&
                       (!op.rules->has_kernel || std::ranges::count(callers_, &op) <= 3);
  Values examples;
  if (has_ref) {
    const bool can_map = mappings_.contains(&op) && succeeds([&] { examples = examples_for(op, arguments); });
    if (!can_map) return decompose(op, arguments, results);
  } else {
    examples = examples_for(op, arguments);
  }
  if (gives_view(op, arguments)) {
    const int64_t depth = is_constant(arguments[0]) ? 1 : values_[symbol_of(arguments[0])]->depth + 1;
    require(depth <= kMaxViewDepth);
    results.push_back(define(examples[0], OnnxValue("", held_type(dtype_of(examples[0])))));
    *values_.back() = {.view = &op,
                       .arguments = {arguments.begin(), arguments.end()},
                       .example = examples[0].get<Tensor>(),
                       .depth = depth};
    onnx_value(results.back());  // The view is computed now, so that a placeholder names this node.
    return;
  }
  const std::optional<OnnxValues> names = compute(op, arguments, examples);
  if (!names && has_ref) return decompose(op, arguments, results);
  require(names || !op.parameters[0].written);
  if (op.parameters[0].written) {
    assign(arguments[0].get<Tensor>(), names->at(0));
    return results.push_back(arguments[0]);
  }
  for (size_t i = 0; i < examples.size(); ++i) {
    Value& example = examples[i];
    // Where a data-dependent result was folded, its real shape replaces the guessed one.
    if (const Tensor known = names ? builder.value_of(names->at(i)) : Tensor();
        known.defined() && op.has(Tag::data_dependent) && example.is<Tensor>())
      example = allocate({known.shape(), known.dtype()}, true);
    results.push_back(define(example, names ? names->at(i) : refuse(example)));
  }
}

void Lowering::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  const DispatchGuard lowering(dispatch_state().with_mode(this));
  std::vector<const Op*> with_this = callers_;
  with_this.push_back(&op);
  const Scoped inside(callers_, with_this);
  lower(op, arguments, results);
}

void Lowering::run_node(const Node& node, const Values& arguments, Values& results) {
  const Scoped present(node_, &node);
  builder.module = node.module;
  const bool is_lowered = succeeds([&] {
    if (!node.op) {
      for (size_t i = 0; const OnnxValue& name : lower_control(node, arguments))
        results.push_back(define(node.outputs.at(i++), name));
      return;
    }
    require(!node.op->custom);
    const DispatchGuard autocast(dispatch_state().with_autocast_type(node.autocast));
    if (const auto pieces = cut_into_pieces(node, arguments)) return results.push_back(*pieces);
    call(*node.op, arguments, results);
    for (const Value& result :
         results) {  // PyTorch rounds each operator's bfloat16 result, and assign() does the same.
      for_tensors(result, [&](const Tensor& t) {
        if (t.dtype() == DType::bfloat16 && !may_alias(*node.op) && is_base(t)) assign(t, t);
      });
    }
  });
  if (is_lowered && results.size() >= node.outputs.size()) return;
  // ONNX cannot compute the node, so its results become placeholders.
  const std::string_view reason = std::ranges::any_of(arguments, varies) && node.op && node.op->rules->has_ref
                                      ? " with sizes that vary"
                                      : "";
  results = node.outputs;
  for (Value& result : results) {
    if (result.is<Scalar>()) result = define(result, refuse(result, reason));
    for_tensors(result, [&](Tensor& t) { t = define(t, refuse(t, reason)).get<Tensor>(); });
  }
  if (!writes(node)) return;
  // The node might have written any of its arguments, so their bases become placeholders too.
  for (const Value& argument : arguments) {
    for_tensors(argument, [&](const Tensor& t) {
      SymbolValue* cell = symbol_of(t) == kNoSymbol ? nullptr : values_[symbol_of(t)].get();
      while (cell && cell->view)
        cell = is_constant(cell->arguments[0]) ? nullptr : values_[symbol_of(cell->arguments[0])].get();
      if (cell) cell->name = refuse(t, reason);
    });
  }
}

Values Lowering::run(const Graph& graph, const Values& inputs) {
  Values slots(graph.symbol_count());
  const auto store = [&](const Value& declared, const Value& value) {
    if (symbol_of(declared) != kNoSymbol) slots[symbol_of(declared)] = declare(declared, value);
  };
  for (size_t i = 0; i < graph.inputs.size(); ++i) store(graph.inputs[i], inputs.at(i));
  for (const Node& node : graph.nodes) {
    Values arguments = node.inputs;
    substitute_all(arguments, slots);
    Values results;
    run_node(node, arguments, results);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      store(node.outputs[i], results[i]);
      if (!node.outputs[i].is<TensorList>()) continue;
      const auto& list = results[i].get<TensorList>();
      check(list.size() == node.outputs[i].get<TensorList>().size(),
            "a list of results has the wrong length");
      for (size_t j = 0; j < list.size(); ++j) store(node.outputs[i].get<TensorList>()[j], list[j]);
    }
  }
  Values outputs = graph.outputs;
  substitute_all(outputs, slots);
  return outputs;
}

}  // namespace taper::detail::onnx
