#include "profiler/event_info.h"

#include "compiler/plan/trace.h"

namespace taper::detail::profiling {
namespace {

using profiler::Origin;

template <class T>
void append_bytes(std::string& key, const T& plain) {
  key.append(reinterpret_cast<const char*>(&plain), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
}

// Calls body(tensor) for each tensor, including those in lists, and with an undefined tensor for any other
// value.
template <class Body>
void for_each_tensor(std::span<const Value> values, Body body) {
  for (const Value& value : values) {
    if (value.is<TensorList>()) {
      for (const Tensor& t : value.get<TensorList>()) body(t);
    } else if (value.is<Tensor>()) {
      body(value.get<Tensor>());
    } else {
      body(Tensor());
    }
  }
}

// An element that a stride of 0 repeats counts once.
int64_t bytes_touched(const Tensor& t) {
  if (!t.defined() || is_wrapped(t) || t.numel() == 0) return 0;
  int64_t count = 1;
  for (int64_t d = 0; d < t.dim(); ++d) count *= t.strides()[d] == 0 ? 1 : t.shape()[d];
  return count * itemsize(t.dtype());
}

ComputeType compute_type_of(const Op& op, std::span<const Value> arguments) {
  const DType dtype = arguments[0].is<Tensor>() ? arguments[0].get<Tensor>().dtype() : DType::float32;
  const auto is_set = [&](const char* flag) {
    return op.find(flag) >= 0 && arguments[op.find(flag)].as<bool>();
  };
  if (dtype == DType::bfloat16 || is_set("round_input") || is_set("may_round")) return ComputeType::bfloat16;
  if (dtype == DType::int8 || dtype == DType::uint8) return ComputeType::int8;
  return dtype == DType::float64 || dtype == DType::complex128 ? ComputeType::float64 : ComputeType::float32;
}

int64_t weight_bits_of(const Op& op, std::span<const Value> arguments, ComputeType compute_type) {
  if (op.find("packed") < 0) return 0;
  if (op.find("weight_dtype") < 0) return compute_type == ComputeType::int8 ? 8 : 32;
  const auto dtype = arguments[op.find("weight_dtype")].get<DType>();
  return dtype == DType::uint8 ? 4 : 8 * itemsize(dtype);  // A uint8 holds two 4-bit weights.
}

std::vector<std::string> stack_frames_of(const SourceInfo& source) {
  std::vector<std::string> lines;
  for (std::string_view rest = source.stack ? std::string_view(*source.stack) : ""; !rest.empty();) {
    lines.emplace_back(rest.substr(0, rest.find('\n')));
    rest.remove_prefix(std::min(lines.back().size() + 1, rest.size()));
  }
  return lines;
}

// Returns the frame that best tells a user where an operator came from. A line inside a PyTorch layer is the
// same wherever the layer is used, so this prefers the innermost frame of the user's own files, and then one
// of code with no file, such as "<stdin>".
std::string source_line_of(const SourceInfo& source) {
  const std::vector<std::string> frames = stack_frames_of(source);
  const auto own = std::ranges::find_if(frames, [](const std::string& frame) {
    // In a file that Taper wrote, a path starts at its package, with no separator before it.
    return ("/" + frame).find("/torch/") == std::string::npos &&
           ("\\" + frame).find("\\torch\\") == std::string::npos && !frame.starts_with('<');
  });
  if (own != frames.end()) return *own;
  const auto fileless =
      std::ranges::find_if(frames, [](const std::string& frame) { return frame.starts_with('<'); });
  if (fileless != frames.end()) return *fileless;
  return frames.empty() ? "" : frames[0];
}

// Whether the operator costs nothing in a fused kernel, as a view or an inactive dropout does.
bool is_view(const std::string& name) {
  const auto ops = all_ops();
  const auto found = std::ranges::lower_bound(ops, name, {}, &Op::name);
  if (found == ops.end() || (*found)->name.substr(0, (*found)->name.find('.')) != name) return false;
  const Parameter& first = (*found)->parameters[0];
  return (first.aliased && !first.written) || (*found)->has(Tag::may_alias | Tag::identity);
}

}  // namespace

void OpInvocation::add_key(std::string& key, bool with_shapes) const {
  append_bytes(key, std::array{static_cast<uintptr_t>(kind), reinterpret_cast<uintptr_t>(&op),
                               reinterpret_cast<uintptr_t>(sources.get())});
  if (cost.bytes > 0 || cost.flops > 0) {
    append_bytes(key,
                 std::array{cost.flops, cost.bytes, cost.cold_bytes, cost.plan_cold_bytes, cost.weight_bits});
    append_bytes(key, cost.compute_type);
  }
  for (size_t i = 0; kind == Kind::kernel && i < arguments.size(); ++i) {
    if (!arguments[i].is<FusedProgram>()) continue;
    const auto& program = arguments[i].get<FusedProgram>();
    append_bytes(key, program.size());
    for (const FusedProgram::Instruction& instruction : program.instructions()) {
      append_bytes(key, instruction.op);
      append_bytes(key, instruction.operands);
      append_bytes(key, std::array{instruction.p, instruction.q});
    }
  }
  if (!with_shapes) return;
  for (const std::span<const Value> values : {arguments, results}) {
    key += '|';
    for_each_tensor(values, [&](const Tensor& t) {
      key += t.defined() ? 't' : '-';
      if (!t.defined()) return;
      append_bytes(key, t.dtype());
      append_bytes(key, static_cast<uint8_t>(t.dim()));
      key.append(reinterpret_cast<const char*>(t.shape().data()), t.dim() * sizeof(int64_t));
    });
  }
}

EventInfo OpInvocation::info(bool with_shapes, bool with_stack) const {
  const size_t dot = std::min(op.name.find('.'), op.name.size());
  EventInfo info{{kind, std::string(op.name.substr(0, dot)),
                  std::string(op.name.substr(std::min(dot + 1, op.name.size())))}};
  if (kind == Kind::kernel) info.fused = fused_op_names(op, arguments);
  info.cost = cost;
  set_sources(info, sources, with_stack);
  if (!with_shapes) return info;
  for_each_tensor(arguments, [&](const Tensor& t) {
    info.input_shapes.push_back(t.defined() ? t.shape() : Shape());
    info.input_dtypes.push_back(t.defined() ? to_string(t.dtype()) : "");
  });
  for_each_tensor(results,
                  [&](const Tensor& t) { info.output_shapes.push_back(t.defined() ? t.shape() : Shape()); });
  return info;
}

bool is_counted(const Op& op, std::span<const Value> arguments) {
  if (op.is_derived()) return op.functional && op.functional->rules->map;
  const AnyRules& rules = *op.rules;
  if (op.custom || rules.view || (rules.is_direct && !rules.flops && !op.parameters[0].written)) return false;
  try {
    return rules.flops || (rules.has_kernel && has_kernel_for(op, arguments));
  } catch (const Error& error) {  // The call raises it again, with the operator's name.
    rethrow_if_interrupted(error);
    return false;
  }
}

OpCost cost_of(const Op& op, std::span<const Value> arguments, std::span<const Value> results,
               FunctionRef<bool(const Tensor&)> is_cold) {
  OpCost cost;
  if (op.name.find("empty") != std::string_view::npos || op.has(Tag::changes_shape)) return cost;
  if (op.rules->flops) {
    op.unbox(arguments.data(), [&](const AnyArgs& args) { cost.flops = op.rules->flops(args); });
    cost.compute_type = compute_type_of(op, arguments);
    cost.weight_bits = weight_bits_of(op, arguments, cost.compute_type);
  }
  int64_t largest = 0;
  const auto add = [&](const Tensor& t, int64_t max_bytes) {
    const int64_t bytes = std::min(bytes_touched(t), max_bytes);
    cost.bytes += bytes;
    largest = std::max(largest, bytes);
    if (bytes > 0 && is_cold(t)) cost.cold_bytes += bytes;
  };
  const auto add_whole = [&](const Tensor& t) { add(t, INT64_MAX); };
  // An operator that picks elements, such as a gather, touches no more of its first argument than its largest
  // other operand.
  const bool picks = op.has(Tag::picks);
  // These operators take only a shape from their first argument, or overwrite it, and so do not read it.
  const bool skips_first = op.name == "aten::full_like" || op.name == "aten::new_full" ||
                           op.name == "aten::copy_" || op.name.starts_with("aten::fill_");
  // The `out` arguments at the end are counted as results.
  size_t end = arguments.size();
  while (end > 0 && op.parameters[end - 1].keyword_only && op.parameters[end - 1].written) --end;
  for_each_tensor(arguments.first(end).subspan(picks || skips_first ? 1 : 0), add_whole);
  if (!picks || !op.parameters[0].written) for_each_tensor(results, add_whole);
  if (picks) add(arguments[0].get<Tensor>(), largest);
  if (op.name == "taper::winograd_convolution") {
    // Only the fallback to a direct convolution reads the untransformed weight.
    const auto& direct_weight = arguments[op.find("weight")].get<Tensor>();
    cost.bytes -= bytes_touched(direct_weight);
    cost.cold_bytes -= is_cold(direct_weight) ? bytes_touched(direct_weight) : 0;
  }
  return cost;
}

void set_sources(EventInfo& info, const SourceInfos& sources, bool with_stack) {
  info.sources = sources;
  if (!sources) return;
  // If a kernel has matmuls, they bear all of its time. The time is divided by the origins' numbers of
  // elements.
  const bool has_matmul =
      std::ranges::any_of(*sources, [](const auto& source) { return source->is_product; });
  double total = 0;
  for (const auto& source : *sources) {
    const double weight =
        has_matmul && !source->is_product ? 0 : static_cast<double>(std::max<int64_t>(source->elements, 1));
    info.origins.push_back({source->op, source->module, source_line_of(*source), weight});
    total += weight;
  }
  for (profiler::Origin& origin : info.origins) origin.share /= total;
  if (with_stack) info.stack = stack_frames_of(*(*sources)[costliest_origin(info) - info.origins.data()]);
}

const Origin* costliest_origin(const profiler::Description& description) {
  return description.origins.empty() ? nullptr
                                     : &*std::ranges::max_element(description.origins, {}, &Origin::share);
}

std::string fused_operators(const EventInfo& info) {
  if (info.kind != Kind::kernel) return "";
  if (info.origins.empty()) return info.fused;
  std::vector<std::string> names;
  // Views are named only if the kernel has nothing else.
  for (const bool with_views : {false, true}) {
    for (const Origin& origin : info.origins) {
      std::string name = origin.op.starts_with("aten::") ? origin.op.substr(6) : origin.op;
      if ((with_views || !is_view(origin.op)) && std::ranges::count(names, name) == 0)
        names.push_back(std::move(name));
    }
    if (!names.empty()) break;
  }
  return names.size() == 1 && "aten::" + names[0] == info.name ? "" : join(names, " ");
}

std::string shapes_of(const EventInfo& info) {
  std::vector<Shape> inputs;
  for (size_t i = 0; i < info.input_shapes.size(); ++i) {
    // A packed weight's shape says nothing to a reader.
    if (!info.input_dtypes[i].empty() && (i != 1 || info.cost.weight_bits == 0))
      inputs.push_back(info.input_shapes[i]);
  }
  return info.output_shapes.empty() ? join(inputs, " ")
                                    : join(inputs, " ") + " -> " + join(info.output_shapes, " ");
}

}  // namespace taper::detail::profiling
