#include "runtime/modules/retrace.h"

#include <taper/ops.h>

#include "graph/node_builder.h"
#include "runtime/modules/call_graph.h"

namespace taper::detail {
namespace {

constexpr uint64_t kAllDims = ~uint64_t{0};

// The tensors of the values, with lists spread out.
TensorList tensors_among(const Values& values) {
  TensorList tensors;
  for (const Value& value : values) for_tensors(value, [&](const Tensor& t) { tensors.push_back(t); });
  return tensors;
}

bool have_same_example(const Value& a, const Value& b) {
  if (a.is<Scalar>()) return to_string(example_of(a)) == to_string(example_of(b));
  if (a.is<SizeList>()) return examples(a.get<SizeList>()) == examples(b.get<SizeList>());
  return std::ranges::equal(tensors_among({a}), tensors_among({b}), [](const Tensor& x, const Tensor& y) {
    return x.dtype() == y.dtype() && x.shape() == y.shape() &&
           x.impl_().dynamic_dims == y.impl_().dynamic_dims;
  });
}

// Whether the sizes of the results vary where they did before.
bool keeps_dynamic_dims(const Values& before, const Values& after) {
  return std::ranges::equal(
      tensors_among(before), tensors_among(after), [](const Tensor& x, const Tensor& y) {
        return x.dim() == y.dim() && (y.impl_().dynamic_dims & ~x.impl_().dynamic_dims) == 0;
      });
}

// The results of the node's operator on the examples of `arguments`.
Values results_on(const Node& node, const Values& arguments) {
  const Op& op = calls<nodes::view>(node) ? nodes::reshape::kOp : *node.op;
  Values examples = examples_of(arguments);
  for (Value& example : examples) {
    if (example.is<Device>()) example = Device("meta");
  }
  Values results;
  if (!node.autocast) {
    call_meta(op, examples, results);
    return results;
  }
  const DispatchGuard guard(
      dispatch_state().for_kernel().with_shapes_only(true).with_autocast_type(node.autocast));
  call(op, examples, results);
  return results;
}

bool has_shape_function(const Node& node) {
  if (node.op->has(Tag::data_dependent) && node.op->returns == Returns::scalar) return false;
  try {
    results_on(node, node.inputs);
    return true;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    return false;
  }
}

// The results of a node whose shapes depend on data. Only their dtypes can follow a change.
Values results_with_new_dtypes(const Node& node, const Values& arguments) {
  Values results = examples_of(node.outputs);
  const TensorList before = tensors_among(node.inputs);
  const TensorList after = tensors_among(arguments);
  for (size_t i = 0; i < before.size(); ++i) {
    check(node.op->returns == Returns::scalar || after[i].shape() == before[i].shape(),
          "the shape of its result depends on data, and cannot be inferred for an argument of shape {}",
          after[i].shape());
  }
  for (Value& result : results) {
    for_tensors(result, [&](Tensor& t) {
      if (!before.empty() && t.dtype() == before[0].dtype() && !is_integral(t.dtype()))
        t = allocate({t.shape(), after[0].dtype(), t.strides()}, true);
    });
  }
  return results;
}

bool has_new_fixed_size(const Tensor& before, const Tensor& after, int64_t dim) {
  return !is_dynamic_dim(before, dim) && before.size(dim) != after.size(dim);
}

int64_t product_of(const Shape& shape, int64_t begin, int64_t end) {
  int64_t total = 1;
  for (int64_t d = begin; d < end; ++d) total *= shape[d];
  return total;
}

// An export writes `x.view(-1, x.size(1))` with the size as a constant. When that size changes, the -1 would
// absorb the change without an error.
void check_reshape(const Tensor& before, const Tensor& after, const Shape& sizes) {
  const int64_t free = std::ranges::find(sizes, -1) - sizes.begin();
  if (free == sizes.size()) return;
  const int64_t leading = product_of(sizes, 0, free);
  const int64_t trailing = product_of(sizes, free + 1, sizes.size());
  bool fits = true;
  if (before.dim() == after.dim()) {
    for (int64_t d = 0; d < before.dim(); ++d) {
      if (!has_new_fixed_size(before, after, d)) continue;
      fits = fits && (free == 0 || product_of(before.shape(), 0, d + 1) > leading) &&
             (free + 1 == sizes.size() || product_of(before.shape(), d, before.dim()) > trailing);
    }
  } else {
    bool has_leading = false;
    bool has_trailing = false;
    for (int64_t d = 0; d <= after.dim(); ++d) {
      has_leading = has_leading || product_of(after.shape(), 0, d) == leading;
      has_trailing = has_trailing || product_of(after.shape(), d, after.dim()) == trailing;
    }
    fits = has_leading && has_trailing;
  }
  check(fits, "it reshapes to {}, which was chosen for shape {} and not for {}", sizes, before.shape(),
        after.shape());
}

// Refuses a node whose constants may have been computed from a size that has changed, and which would run
// all the same.
void check_fixed_sizes(const Node& node, const Values& arguments) {
  if (node.inputs.empty() || !self_of(node).is<Tensor>()) return;
  const Tensor& before = self_tensor(node);
  const auto& after = arguments.front().get<Tensor>();
  if (before.shape() == after.shape()) return;
  const auto argument = [&](const char* name) -> const Value& { return arguments[node.op->find(name)]; };
  if (calls<nodes::view, nodes::_unsafe_view>(node) || calls<nodes::reshape>(node))
    return check_reshape(before, after,
                         examples(argument(calls<nodes::reshape>(node) ? "shape" : "size").get<SizeList>()));

  bool has_fixed_bounds = calls<nodes::split_Tensor, nodes::narrow>(node);
  if (calls<nodes::slice_Tensor>(node)) {
    const auto bound = [&](const char* name) {
      return argument(name).is_none() || !is_constant(argument(name)) ? 0 : argument(name).as<int64_t>();
    };
    // The first and the last element are dropped by literals, as a class token is.
    has_fixed_bounds = std::abs(bound("start")) > 1 ||
                       (std::abs(bound("end")) > 1 && bound("end") != std::numeric_limits<int64_t>::max());
  }
  if (!has_fixed_bounds || before.dim() != after.dim()) return;
  const int64_t dim = wrap_dim(example_of(argument("dim")).as<int64_t>(), before.dim());
  check(!has_new_fixed_size(before, after, dim),
        "it cuts dimension {} at positions that were chosen for a size of {}, which is now {}", dim,
        before.size(dim), after.size(dim));
}

}  // namespace

Tensor with_example(const Tensor& old, const Tensor& example, uint64_t dynamic_dims) {
  Tensor value = allocate({example.shape(), example.dtype(), example.strides()}, true);
  value.impl_().symbol = symbol_of(old);
  value.impl_().dynamic_dims = dynamic_dims;
  return value;
}

bool conforms_to(const Tensor& given, const Tensor& declared) {
  if (given.dtype() != declared.dtype() || given.dim() != declared.dim()) return false;
  for (int64_t d = 0; d < given.dim(); ++d) {
    if (has_new_fixed_size(declared, given, d)) return false;
  }
  return true;
}

void Retracer::replace(const Value& old, const Value& replacement) {
  const Symbol symbol = symbol_of(old);
  if (symbol >= std::ssize(table_)) table_.resize(symbol + 1);
  table_[symbol] = replacement;
}

Values Retracer::present(const Values& old) const {
  Values values = old;
  substitute_all(values, table_);
  return values;
}

bool Retracer::update(Node& node, bool is_edited) {
  Values arguments = present(node.inputs);
  const bool is_changed = is_edited || !std::ranges::equal(node.inputs, arguments, have_same_example);
  if (!is_changed || (node.op && node.op->returns == Returns::nothing)) {
    node.inputs = std::move(arguments);
    return !is_changed || !calls<nodes::_assert_tensor_metadata>(node);
  }

  Node updated = node;
  updated.inputs = arguments;
  Values results;
  on_behalf_of(node, [&] {
    if (!node.op) {
      results = results_of_blocks(updated);
    } else if (!is_edited && !has_shape_function(node)) {
      results = results_with_new_dtypes(node, arguments);
    } else {
      results = results_on(node, arguments);
      check_fixed_sizes(node, arguments);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!node.outputs[i].is<TensorList>()) continue;
      check(node.outputs[i].get<TensorList>().size() == results[i].get<TensorList>().size(),
            "it gives {} tensors where the model takes {}", results[i].get<TensorList>().size(),
            node.outputs[i].get<TensorList>().size());
    }
  });

  const bool keeps_dims = keeps_dynamic_dims(node.inputs, arguments);
  const uint64_t otherwise = std::ranges::any_of(arguments, varies) ? kAllDims : 0;
  const auto follow = [&](Tensor& t, const Tensor& example) {
    const bool is_alike = keeps_dims && example.dim() == t.dim();
    const uint64_t own_dims = example.dim() < 64 ? (uint64_t{1} << example.dim()) - 1 : kAllDims;
    t = with_example(t, example, is_alike ? t.impl_().dynamic_dims : otherwise & own_dims);
  };
  for (size_t i = 0; i < updated.outputs.size(); ++i) {
    Value& output = updated.outputs[i];
    if (output.is<Scalar>() && !is_constant(output))
      output = results[i].get<Scalar>().example_().with_id_(symbol_of(output));
    const TensorList examples = tensors_among({results[i]});
    size_t next = 0;
    for_tensors(output, [&](Tensor& t) {
      if (next < examples.size()) follow(t, examples[next++]);
    });
  }
  for_definitions(updated.outputs, [&](const Value& output) { replace(output, output); });
  node = std::move(updated);
  return true;
}

void Retracer::update(Graph& graph) {
  graph.inputs = present(graph.inputs);
  std::vector<Node> old = std::exchange(graph.nodes, {});
  for (Node& node : old) {
    if (update(node)) graph.nodes.push_back(std::move(node));
  }
  graph.outputs = present(graph.outputs);
}

// A block's inputs are the last operands of its node. Of a scanned tensor, a block takes one row.
Values Retracer::results_of_blocks(Node& node) const {
  for (Graph& block : node.blocks) {
    Retracer inner;
    inner.update_block = update_block;
    const int64_t first = std::ssize(node.inputs) - std::ssize(block.inputs);
    for (int64_t i = 0; i < std::ssize(block.inputs); ++i) {
      const Value& old = block.inputs[i];
      const Value& operand = node.inputs[first + i];
      if (old.is<Scalar>() && operand.is<Scalar>() && !is_constant(old))
        inner.replace(old, operand.get<Scalar>().example_().with_id_(symbol_of(old)));
      if (!old.is<Tensor>() || !operand.is<Tensor>()) continue;
      const bool is_row = i >= node.carried && i < node.carried + node.scanned;
      const Tensor example = example_of(operand).get<Tensor>();
      const uint64_t dynamic_dims = operand.get<Tensor>().impl_().dynamic_dims >> (is_row ? 1 : 0);
      inner.replace(old,
                    with_example(old.get<Tensor>(), is_row ? example.select(0, 0) : example, dynamic_dims));
    }
    if (update_block)
      update_block(inner, block);
    else
      inner.update(block);
  }
  Values results = examples_of(node.blocks.back().outputs);
  for (int64_t i = node.carried; node.control == Control::scan && i < std::ssize(results); ++i) {
    const Tensor row = results[i].get<Tensor>();
    Shape shape = row.shape();
    shape.insert(0, node.inputs[node.carried].get<Tensor>().size(0));
    results[i] = allocate({shape, row.dtype()}, true);
  }
  return results;
}

}  // namespace taper::detail
