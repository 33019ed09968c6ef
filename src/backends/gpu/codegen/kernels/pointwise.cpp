// Pointwise primitives, fused formulas, and the optimizers' updates.
#include <cmath>

#include "backends/gpu/codegen/kernels/pointwise_ops.h"
#include "backends/gpu/codegen/kernels/rows.h"
#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

std::span<const Tensor* const> operands_of(const Map& map) {
  return std::span(map.operands).first(arity(map.step));
}

DType common_type(const Map& map) {
  const DType common = result_type(operands_of(map).subspan(map.promotion == Promotion::condition ? 1 : 0));
  return map.promotion == Promotion::to_float ? float_type(common) : common;
}

DType formula_type(DType result) { return result == DType::float64 ? result : DType::float32; }

// Each reduction is a pass over the row, which computes again whatever it needs. The compiler drops the rest.
void fuse_rows(const op_fused::Args& a, const Tensor& out, const Shape& shape) {
  const int64_t last = shape.size() - 1;
  Kernel kernel("fused_rows", out.device(), formula_type(a.dtype), product(shape));
  Space rows{without(shape, last)};
  Space columns{{shape[last]}};
  const auto add = [&](const std::string& name, const Tensor& t) {
    const Shape strides = broadcast_strides(t, shape);
    rows.with(name, without(strides, last));
    columns.with(name, Shape{strides[last]});
  };
  std::vector<std::string> values;
  std::vector<bool> is_wide;
  std::string for_row;
  std::string for_column;
  for (const Tensor& t : a.inputs) {
    const std::string name = text("in", values.size());
    kernel.reads(name, t);
    add(name, t);
    is_wide.push_back(t.dim() > 0 && t.size(-1) != 1);
    (is_wide.back() ? for_column : for_row) +=
        text("  const T ", values.emplace_back(kernel.fresh_name()), " = ", name, "(", name, "_row",
             is_wide.back() ? text(" + ", name, "_column") : "", ");\n");
  }
  kernel.writes("out", out);
  add("out", out);
  for (const FusedProgram::Instruction& instruction : a.program.instructions()) {
    const auto operands = std::span(instruction.operands).first(arity(instruction.op));
    is_wide.push_back(!is_reduction(instruction.op) &&
                      std::ranges::any_of(operands, [&](int16_t j) -> bool { return is_wide[j]; }));
    if (!is_reduction(instruction.op)) {
      (is_wide.back() ? for_column : for_row) += print_instruction(kernel, instruction, values);
      continue;
    }
    const PointwiseOp step = combiner_of(instruction.op);
    const std::string total = kernel.fresh_name();
    kernel.define(text(total, "_of(a, b)"), print_step(kernel, step, {"a", "b"}));
    for_row += text("  T ", total, " = ", neutral_of(step, kernel.compute()),
                    ";\n  FOR_COLUMNS { COLUMN(column)\n", for_column, "  ", total, " = ", total, "_of(",
                    total, ", ", values[operands[0]], ");\n  }\n  FOLD(", total, ", ", total, "_of)\n");
    values.push_back(total);
  }
  Rows(rows, columns)
      .launch(kernel, is_wide.back() ? text(for_row, "  FOR_COLUMNS { COLUMN(column)\n", for_column,
                                            "  set_out(out_row + out_column, ", values.back(), ");\n  }")
                                     : text(for_row, "  if (is_active && lane == 0) set_out(out_row, ",
                                            values.back(), ");"));
}

void fuse(const op_fused::Args& a, const Tensor& out) {
  Shape shape = out.shape();
  for (const Tensor& t : a.inputs) shape = broadcast_shapes(shape, t.shape());
  if (a.program.has_reduction()) return fuse_rows(a, out, shape);
  Kernel kernel("fused", out.device(), formula_type(a.dtype), out.numel());
  Space space = Space{out.shape()}.with("out", out);
  kernel.writes("out", out);
  std::vector<std::string> values;
  for (const Tensor& t : a.inputs) {
    const std::string name = text("in", values.size());
    kernel.reads(name, t);
    space.with(name, t);
    values.push_back(text(name, "(", name, "_at)"));
  }
  const std::string statements = print_formula(kernel, a.program, values);
  kernel.for_each(space.sorted_by(), text(statements, "  set_out(out_at, ", values.back(), ");"));
}

// For one parameter. All that belongs to it lies as it does, and a list that is empty is left out.
template <class Args>
Kernel update_kernel(const char* name, const Args& a, size_t i,
                     std::initializer_list<std::pair<const char*, const TensorList*>> state) {
  Kernel kernel(name, a.params[i].device(), DType::float32, INT64_MAX);
  kernel.writes("parameter", a.params[i])
      .reads("gradient", a.grads[i])
      .number("direction", a.maximize ? -1 : 1);
  for (const auto& [kept, list] : state) {
    if (!list->empty()) kernel.writes(kept, (*list)[i]);
  }
  return kernel;
}

void step_adam(const op_adam_step_::Args& a) {
  check(a.params.empty() || (a.steps.size() == a.params.size() && !a.grads.empty() && !a.averages.empty() &&
                             !a.squares.empty()),
        "each parameter needs a step count, a gradient and two averages");
  for (size_t i = 0; i < a.params.size(); ++i) {
    update_kernel("adam", a, i, {{"average", &a.averages}, {"square", &a.squares}, {"highest", &a.maxima}})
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
    update_kernel("sgd", a, i, {{"velocity", &a.velocities}})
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

template <class Args>
bool is_on_one_device(const Args& a) {
  return std::ranges::all_of(a.params, [](const Tensor& t) { return t.device() == dispatch_state().device; });
}

}  // namespace

bool takes_map(const Map& map) {
  return !map.p.is_complex() && has_step(map.step, compute_type(common_type(map)), map.p.to<double>());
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
    // As on the CPU: operands are first rounded to the common type, but in 16-bit arithmetic a number is not.
    const bool is_exact = t->dtype() == common || t->dtype() == DType::bool_ ||
                          (is_wrapped(*t) && is_half(common) && out.dtype() == common);
    const std::string element = text(name, "(", name, "_at)");
    operands.push_back(is_exact ? element : rounded(element, common));
  }
  const auto whole = [](const Scalar& s) { return s.is_floating_point() ? 0 : s.to<int64_t>(); };
  const std::string value = print_step(
      kernel, map.step, operands, {{map.p.to<double>(), map.q.to<double>()}, {whole(map.p), whole(map.q)}});
  kernel.for_each(space.sorted_by(), text("  set_out(out_at, ", value, ");"));
}

void add_pointwise(KernelTable& table) {
  table.add<op_fused>([](const auto& a, const Tensor& out) { fuse(a, out); },
                      [](const auto& a) { return has_steps(a.program, formula_type(a.dtype)); });
  table.add<op_adam_step_>([](const auto& a) { step_adam(a); },
                           [](const auto& a) { return is_on_one_device(a); });
  table.add<op_sgd_step_>([](const auto& a) { step_sgd(a); },
                          [](const auto& a) { return is_on_one_device(a); });
}

}  // namespace taper::detail::gpu
