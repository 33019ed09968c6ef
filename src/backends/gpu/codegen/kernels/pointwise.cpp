// Kernels for pointwise operators, for fused programs, and for the fused steps of the optimizers.
#include <cmath>

#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

std::span<const Tensor* const> operands_of(const Map& map) {
  return std::span(map.operands).first(arity(map.step));
}

// The type to which a pointwise operator's operands are promoted. The condition of `where` takes no part.
DType common_type(const Map& map) {
  const DType common = result_type(operands_of(map).subspan(map.promotion == Promotion::condition ? 1 : 0));
  return map.promotion == Promotion::to_float ? float_type(common) : common;
}

DType program_compute_type(DType result) { return result == DType::float64 ? result : DType::float32; }

// Runs a fused program that has reductions over the last dimension of `shape`.
//
// A value is either per row, such as a reduction's result, or per column. Per-row statements run once.
// Per-column values are not stored: each reduction, and the final store, is a loop over the columns that
// repeats all the per-column statements so far. The GPU's compiler removes those that a loop does not need.
void run_fused_rows(const op_fused::Args& a, const Tensor& out, const Shape& shape) {
  const int64_t last = shape.size() - 1;
  Kernel kernel("fused_rows", out.device(), program_compute_type(a.dtype), product(shape));
  Space rows{without_dim(shape, last)};
  Space columns{{shape[last]}};
  const auto add_operand = [&](const std::string& name, const Tensor& t) {
    const Shape strides = broadcast_strides(t, shape);
    rows.with(name, without_dim(strides, last));
    columns.with(name, Shape{strides[last]});
  };
  std::vector<std::string> values;
  std::vector<bool> is_per_column;
  std::string row_code;
  std::string column_code;
  for (const Tensor& t : a.inputs) {
    const std::string name = text("in", values.size());
    kernel.reads(name, t);
    add_operand(name, t);
    const bool varies = t.dim() > 0 && t.size(-1) != 1;
    is_per_column.push_back(varies);
    values.push_back(kernel.fresh_name());
    std::string& code = varies ? column_code : row_code;
    code += text("  const T ", values.back(), " = ", name, "(", name, "_row",
                 varies ? text(" + ", name, "_column") : "", ");\n");
  }
  kernel.writes("out", out);
  add_operand("out", out);
  for (const FusedProgram::Instruction& instruction : a.program.instructions()) {
    const auto operands = std::span(instruction.operands).first(arity(instruction.op));
    is_per_column.push_back(
        !is_reduction(instruction.op) &&
        std::ranges::any_of(operands, [&](int16_t j) -> bool { return is_per_column[j]; }));
    if (!is_reduction(instruction.op)) {
      std::string& code = is_per_column.back() ? column_code : row_code;
      code += print_instruction(kernel, instruction, values);
      continue;
    }
    const PointwiseOp combiner = combiner_of(instruction.op);
    const std::string total = kernel.fresh_name();
    kernel.define(text(total, "_of(a, b)"), print_op(kernel, combiner, {"a", "b"}));
    row_code += text("  T ", total, " = ", identity_element(combiner, kernel.compute()),
                     ";\n  FOR_COLUMNS { COLUMN(column)\n", column_code, "  ", total, " = ", total, "_of(",
                     total, ", ", values[operands[0]], ");\n  }\n  FOLD(", total, ", ", total, "_of)\n");
    values.push_back(total);
  }
  if (is_per_column.back()) {
    row_code += text("  FOR_COLUMNS { COLUMN(column)\n", column_code, "  set_out(out_row + out_column, ",
                     values.back(), ");\n  }");
  } else {
    row_code += text("  if (is_active && lane == 0) set_out(out_row, ", values.back(), ");");
  }
  RowSchedule(rows, columns).launch(kernel, row_code);
}

void run_fused(const op_fused::Args& a, const Tensor& out) {
  Shape shape = out.shape();
  for (const Tensor& t : a.inputs) shape = broadcast_shapes(shape, t.shape());
  if (a.program.has_reduction()) return run_fused_rows(a, out, shape);
  Kernel kernel("fused", out.device(), program_compute_type(a.dtype), out.numel());
  Space space = Space{out.shape()}.with("out", out);
  kernel.writes("out", out);
  std::vector<std::string> values;
  for (const Tensor& t : a.inputs) {
    const std::string name = text("in", values.size());
    kernel.reads(name, t);
    space.with(name, t);
    values.push_back(text(name, "(", name, "_at)"));
  }
  const std::string statements = print_program(kernel, a.program, values);
  kernel.for_each(space.sorted_by(), text(statements, "  set_out(out_at, ", values.back(), ");"));
}

// Starts the kernel that updates parameter i. The gradient and the state have the parameter's layout, so one
// index serves them all. A state whose list is empty is left undefined, which the body tests with #ifdef.
template <class Args>
Kernel optimizer_kernel(const char* name, const Args& a, size_t i,
                        std::initializer_list<std::pair<const char*, const TensorList*>> state) {
  Kernel kernel(name, a.params[i].device(), DType::float32, INT64_MAX);
  kernel.writes("parameter", a.params[i])
      .reads("gradient", a.grads[i])
      .number("direction", a.maximize ? -1 : 1);
  for (const auto& [state_name, list] : state) {
    if (!list->empty()) kernel.writes(state_name, (*list)[i]);
  }
  return kernel;
}

// In the body, `rate` is the learning rate with the first moment's bias correction, `scale` is the second
// moment's correction, rest1 and rest2 are 1 - beta, `kept` is AdamW's decay factor, and `highest` is
// AMSGrad's maximum.
void step_adam(const op_adam_step_::Args& a) {
  check(a.params.empty() || (a.steps.size() == a.params.size() && !a.grads.empty() && !a.averages.empty() &&
                             !a.squares.empty()),
        "each parameter needs a step count, a gradient and two averages");
  for (size_t i = 0; i < a.params.size(); ++i) {
    optimizer_kernel("adam", a, i, {{"average", &a.averages}, {"square", &a.squares}, {"highest", &a.maxima}})
        .number("rate", a.lr / (1 - std::pow(a.beta1, a.steps[i])))
        .number("scale", 1 / std::sqrt(1 - std::pow(a.beta2, a.steps[i])))
        .number("rest1", 1 - a.beta1)
        .number("beta2", a.beta2)
        .number("rest2", 1 - a.beta2)
        .number("epsilon", a.eps)
        .number("decay", a.decoupled ? 0 : a.weight_decay)
        .number("kept", a.decoupled ? 1 - a.lr * a.weight_decay : 1)
        .for_each({{a.params[i].numel()}}, R"(
  T g = direction * gradient(index);
  if (decay != 0) g += decay * parameter(index);
  const T mean = set_average(index, average(index) + rest1 * (g - average(index)));
  T spread = set_square(index, beta2 * square(index) + rest2 * g * g);
#ifdef highest
  spread = set_highest(index, highest(index) > spread || highest(index) != highest(index) ? highest(index) : spread);
#endif
  set_parameter(index, kept * parameter(index) - rate * (mean / (sqrt(spread) * scale + epsilon)));)");
  }
}

void step_sgd(const op_sgd_step_::Args& a) {
  for (size_t i = 0; i < a.grads.size(); ++i) {
    optimizer_kernel("sgd", a, i, {{"velocity", &a.velocities}})
        .number("rate", a.lr)
        .number("momentum", a.momentum)
        .number("taken", 1 - a.dampening)
        .number("decay", a.weight_decay)
        .size("nesterov", a.nesterov ? 1 : 0)
        .for_each({{a.params[i].numel()}}, R"(
  T g = direction * gradient(index);
  if (decay != 0) g += decay * parameter(index);
#ifdef velocity
  const T speed = set_velocity(index, momentum * velocity(index) + taken * g);
  g = nesterov ? g + momentum * speed : speed;
#endif
  set_parameter(index, parameter(index) - rate * g);)");
  }
}

// The tensors of a set have one layout, so one index serves them all.
void run_fused_update(const op_fused_update_::Args& a) {
  const int64_t written = a.results.size();
  const int64_t read = a.program.input_count() - written;
  for (int64_t set = 0; set * written < std::ssize(a.written); ++set) {
    const Tensor& first = a.written[set * written];
    Kernel kernel("fused_update", first.device(), program_compute_type(first.dtype()), INT64_MAX);
    std::vector<std::string> values;
    std::string code;
    for (int64_t input = 0; input < written + read; ++input) {
      const std::string name = text("in", input);
      if (input < written)
        kernel.writes(name, a.written[set * written + input]);
      else
        kernel.reads(name, a.read[set * read + input - written]);
      values.push_back(text(name, "(index)"));
    }
    code += print_program(kernel, a.program, values);
    for (int64_t k = 0; k < written; ++k)
      code += text("  set_in", k, "(index, ", values[a.results[k]], ");\n");
    kernel.for_each({{first.numel()}}, code);
  }
}

bool is_on_one_device(const TensorList& params) {
  return std::ranges::all_of(params, [](const Tensor& t) { return t.device() == dispatch_state().device; });
}

}  // namespace

bool supports_map(const Map& map) {
  return !map.p.is_complex() && supports_op(map.step, compute_type(common_type(map)), map.p.to<double>());
}

void fill_map(const Map& map, const Tensor& out) {
  const DType common = common_type(map);
  Kernel kernel(name_of(map.step), out.device(), compute_type(common), out.numel());
  Space space = Space{out.shape()}.with("out", out);
  kernel.writes("out", out);
  std::vector<std::string> operands;
  for (const Tensor* t : operands_of(map)) {
    const std::string name = text("in", operands.size());
    kernel.reads(name, *t);
    space.with(name, *t);
    // As on the CPU, operands are first rounded to the common type. The exception is a Python number in
    // 16-bit arithmetic, which keeps its float32 precision.
    const bool is_exact = t->dtype() == common || t->dtype() == DType::bool_ ||
                          (is_wrapped(*t) && is_half(common) && out.dtype() == common);
    const std::string element = text(name, "(", name, "_at)");
    operands.push_back(is_exact ? element : rounded(element, common));
  }
  const auto as_integer = [](const Scalar& s) { return s.is_floating_point() ? 0 : s.to<int64_t>(); };
  const std::string value =
      print_op(kernel, map.step, operands,
               {{map.p.to<double>(), map.q.to<double>()}, {as_integer(map.p), as_integer(map.q)}});
  kernel.for_each(space.sorted_by(), text("  set_out(out_at, ", value, ");"));
}

void add_pointwise(KernelTable& table) {
  table.add<op_fused>(
      [](const auto& a, const Tensor& out) { run_fused(a, out); },
      [](const auto& a) { return supports_program(a.program, program_compute_type(a.dtype)); });
  table.add<op_adam_step_>([](const auto& a) { step_adam(a); },
                           [](const auto& a) { return is_on_one_device(a.params); });
  table.add<op_sgd_step_>([](const auto& a) { step_sgd(a); },
                          [](const auto& a) { return is_on_one_device(a.params); });
  table.add<op_fused_update_>([](const auto& a) { run_fused_update(a); },
                              [](const auto& a) {
                                return !a.written.empty() && is_on_one_device(a.written) &&
                                       supports_program(a.program,
                                                        program_compute_type(a.written[0].dtype()));
                              });
}

}  // namespace taper::detail::gpu
