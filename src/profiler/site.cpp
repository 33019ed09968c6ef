#include "profiler/site.h"

#include "compiler/plan/trace.h"

namespace taper::detail::profiling {
namespace {

using profiler::Origin;

template <class T>
void put(std::string& key, const T& plain) {
  key.append(reinterpret_cast<const char*>(&plain), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
}

// Calls body(tensor) for each tensor, and with an undefined one for any other value.
template <class Body>
void for_entries(std::span<const Value> values, Body body) {
  for (const Value& value : values) {
    if (!value.is<TensorList>()) {
      value.is<Tensor>() ? body(value.get<Tensor>()) : body(Tensor());
      continue;
    }
    for (const Tensor& t : value.get<TensorList>()) body(t);
  }
}

// An element that a stride of 0 repeats counts once.
int64_t bytes_touched(const Tensor& t) {
  if (!t.defined() || is_wrapped(t) || t.numel() == 0) return 0;
  int64_t count = 1;
  for (int64_t d = 0; d < t.dim(); ++d) count *= t.strides()[d] == 0 ? 1 : t.shape()[d];
  return count * itemsize(t.dtype());
}

Arithmetic arithmetic_of(const Op& op, std::span<const Value> arguments) {
  const DType dtype = arguments[0].is<Tensor>() ? arguments[0].get<Tensor>().dtype() : DType::float32;
  const auto is_set = [&](const char* flag) {
    return op.find(flag) >= 0 && arguments[op.find(flag)].as<bool>();
  };
  if (dtype == DType::bfloat16 || is_set("round_input") || is_set("may_round")) return Arithmetic::bfloat16;
  if (dtype == DType::int8 || dtype == DType::uint8) return Arithmetic::int8;
  return dtype == DType::float64 || dtype == DType::complex128 ? Arithmetic::float64 : Arithmetic::float32;
}

int64_t weight_bits_of(const Op& op, std::span<const Value> arguments, Arithmetic arithmetic) {
  if (op.find("packed") < 0) return 0;
  if (op.find("weight_dtype") < 0) return arithmetic == Arithmetic::int8 ? 8 : 32;
  const auto dtype = arguments[op.find("weight_dtype")].get<DType>();
  return dtype == DType::uint8 ? 4 : 8 * itemsize(dtype);  // A byte holds two nibbles.
}

std::vector<std::string> lines_of(const SourceInfo& place) {
  std::vector<std::string> lines;
  for (std::string_view rest = place.stack ? std::string_view(*place.stack) : ""; !rest.empty();) {
    lines.emplace_back(rest.substr(0, rest.find('\n')));
    rest.remove_prefix(std::min(lines.back().size() + 1, rest.size()));
  }
  return lines;
}

// A layer of PyTorch's has the same line wherever it is used, so its caller says more.
std::string source_of(const SourceInfo& place) {
  const std::vector<std::string> frames = lines_of(place);
  const auto own = std::ranges::find_if(frames, [](const std::string& frame) {
    // In a file that Taper wrote, a path starts at its package.
    return ("/" + frame).find("/torch/") == std::string::npos &&
           ("\\" + frame).find("\\torch\\") == std::string::npos && !frame.starts_with('<');
  });
  if (own != frames.end()) return *own;
  const auto typed =
      std::ranges::find_if(frames, [](const std::string& frame) { return frame.starts_with('<'); });
  return typed != frames.end() ? *typed : frames.empty() ? "" : frames[0];
}

// Views, and such operators as an idle dropout, are fused into their neighbours and cost nothing.
bool is_view(const std::string& name) {
  const auto ops = all_ops();
  const auto found = std::ranges::lower_bound(ops, name, {}, &Op::name);
  if (found == ops.end() || (*found)->name.substr(0, (*found)->name.find('.')) != name) return false;
  const Parameter& first = (*found)->parameters[0];
  return (first.aliased && !first.written) || (*found)->has(Tag::may_alias | Tag::identity);
}

}  // namespace

void Invocation::add_key(std::string& key, bool with_shapes) const {
  put(key, std::array{static_cast<uintptr_t>(kind), reinterpret_cast<uintptr_t>(&op),
                      reinterpret_cast<uintptr_t>(places.get())});
  if (work.bytes > 0 || work.flops > 0) {
    put(key, std::array{work.flops, work.bytes, work.cold_bytes, work.cold_in_all, work.weight_bits});
    put(key, work.arithmetic);
  }
  for (size_t i = 0; kind == Kind::kernel && i < arguments.size(); ++i) {
    if (!arguments[i].is<FusedProgram>()) continue;
    const auto& program = arguments[i].get<FusedProgram>();
    put(key, program.size());
    for (const FusedProgram::Instruction& instruction : program.instructions()) {
      put(key, instruction.op);
      put(key, instruction.operands);
      put(key, std::array{instruction.p, instruction.q});
    }
  }
  if (!with_shapes) return;
  for (const std::span<const Value> values : {arguments, results}) {
    key += '|';
    for_entries(values, [&](const Tensor& t) {
      key += t.defined() ? 't' : '-';
      if (!t.defined()) return;
      put(key, t.dtype());
      put(key, static_cast<uint8_t>(t.dim()));
      key.append(reinterpret_cast<const char*>(t.shape().data()), t.dim() * sizeof(int64_t));
    });
  }
}

Site Invocation::site(bool with_shapes, bool with_stack) const {
  const size_t dot = std::min(op.name.find('.'), op.name.size());
  Site site{{kind, std::string(op.name.substr(0, dot)),
             std::string(op.name.substr(std::min(dot + 1, op.name.size())))}};
  if (kind == Kind::kernel) site.fused = formula_of(op, arguments);
  site.work = work;
  set_sources(site, places, with_stack);
  if (!with_shapes) return site;
  for_entries(arguments, [&](const Tensor& t) {
    site.input_shapes.push_back(t.defined() ? t.shape() : Shape());
    site.input_dtypes.push_back(t.defined() ? to_string(t.dtype()) : "");
  });
  for_entries(results,
              [&](const Tensor& t) { site.output_shapes.push_back(t.defined() ? t.shape() : Shape()); });
  return site;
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

Work work_of(const Op& op, std::span<const Value> arguments, std::span<const Value> results,
             FunctionRef<bool(const Tensor&)> is_cold) {
  Work work;
  if (op.name.find("empty") != std::string_view::npos || op.has(Tag::changes_shape)) return work;
  if (op.rules->flops) {
    op.unbox(arguments.data(), [&](const AnyArgs& args) { work.flops = op.rules->flops(args); });
    work.arithmetic = arithmetic_of(op, arguments);
    work.weight_bits = weight_bits_of(op, arguments, work.arithmetic);
  }
  int64_t largest = 0;
  const auto add = [&](const Tensor& t, int64_t most) {
    const int64_t bytes = std::min(bytes_touched(t), most);
    work.bytes += bytes;
    largest = std::max(largest, bytes);
    if (bytes > 0 && is_cold(t)) work.cold_bytes += bytes;
  };
  const auto add_whole = [&](const Tensor& t) { add(t, INT64_MAX); };
  const bool picks = op.has(Tag::picks);
  // What only gives the result its shape, or is overwritten, is not read.
  const bool skips_first = op.name == "aten::full_like" || op.name == "aten::new_full" ||
                           op.name == "aten::copy_" || op.name.starts_with("aten::fill_");
  size_t end = arguments.size();
  while (end > 0 && op.parameters[end - 1].keyword_only && op.parameters[end - 1].written) --end;
  for_entries(arguments.first(end).subspan(picks || skips_first ? 1 : 0), add_whole);
  if (!picks || !op.parameters[0].written) for_entries(results, add_whole);
  if (picks) add(arguments[0].get<Tensor>(), largest);
  if (op.name == "taper::winograd_convolution") {
    const auto& spare = arguments[op.find("weight")].get<Tensor>();  // Only the plain method reads it.
    work.bytes -= bytes_touched(spare);
    work.cold_bytes -= is_cold(spare) ? bytes_touched(spare) : 0;
  }
  return work;
}

void set_sources(Site& site, const SourceInfos& places, bool with_stack) {
  site.places = places;
  if (!places) return;
  const bool has_product = std::ranges::any_of(*places, [](const auto& place) { return place->is_product; });
  double total = 0;
  for (const auto& place : *places) {
    const double weight =
        has_product && !place->is_product ? 0 : static_cast<double>(std::max<int64_t>(place->elements, 1));
    site.origins.push_back({place->op, place->module, source_of(*place), weight});
    total += weight;
  }
  for (profiler::Origin& origin : site.origins) origin.share /= total;
  if (with_stack) site.stack = lines_of(*(*places)[costliest_origin(site) - site.origins.data()]);
}

const Origin* costliest_origin(const profiler::Description& what) {
  return what.origins.empty() ? nullptr : &*std::ranges::max_element(what.origins, {}, &Origin::share);
}

std::string fused_operators(const Site& site) {
  if (site.kind != Kind::kernel) return "";
  if (site.origins.empty()) return site.fused;
  std::vector<std::string> names;
  for (const bool with_views : {false, true}) {
    for (const Origin& origin : site.origins) {
      std::string name = origin.op.starts_with("aten::") ? origin.op.substr(6) : origin.op;
      if ((with_views || !is_view(origin.op)) && std::ranges::count(names, name) == 0)
        names.push_back(std::move(name));
    }
    if (!names.empty()) break;
  }
  return names.size() == 1 && "aten::" + names[0] == site.name ? "" : join(names, " ");
}

std::string shapes_of(const Site& site) {
  std::vector<Shape> inputs;
  for (size_t i = 0; i < site.input_shapes.size(); ++i) {
    // A packed weight's shape says nothing to a reader.
    if (!site.input_dtypes[i].empty() && (i != 1 || site.work.weight_bits == 0))
      inputs.push_back(site.input_shapes[i]);
  }
  return site.output_shapes.empty() ? join(inputs, " ")
                                    : join(inputs, " ") + " -> " + join(site.output_shapes, " ");
}

}  // namespace taper::detail::profiling
