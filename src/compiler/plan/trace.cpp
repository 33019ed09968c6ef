#include "compiler/plan/trace.h"

#include "core/fused/fused_program.h"
#include "graph/aliases.h"

namespace taper::detail {

void Call::run(const Context& context, Values& ignored) const {
  on_behalf_of(*node, [&] {
    if (!results.empty()) return call_kernel(context, *op, arguments, results);
    call(*op, arguments, ignored);
    ignored.clear();
  });
}

std::string formula_of(const Op& op, std::span<const Value> arguments) {
  std::vector<std::string_view> names;
  for (const char* parameter : {"expansion_epilogue", "epilogue", "program"}) {
    if (op.find(parameter) < 0) continue;
    const auto& program = arguments[op.find(parameter)].get<FusedProgram>();
    for (const FusedProgram::Instruction& instruction : program.instructions()) {
      if (instruction.op != PointwiseOp::constant) names.push_back(name_of(instruction.op));
    }
  }
  return join(names, " ");
}

Tensor Trace::place(Tensor t, Region::Kind kind) {
  const int64_t bytes = checked_mul(extent(t.shape(), t.strides()), itemsize(t.dtype()));
  t.impl_().storage = regions.emplace_back(std::make_shared<Region>(bytes, kind));
  return t;
}

void Trace::find_uses() {
  for (size_t i = 0; i < calls.size(); ++i) {
    const auto note = [&](const Tensor& t, bool writes) {
      if (Region* region = region_of(t)) region->uses.push_back({i, t, writes});
    };
    for (size_t j = 0; j < calls[i].arguments.size(); ++j)
      for_tensors(calls[i].arguments[j],
                  [&](const Tensor& t) { note(t, calls[i].op->parameters[j].written); });
    for (const Tensor& t : calls[i].results) note(t, true);
  }
}

void Trace::forget_uses() {
  for (const auto& region : regions) region->uses = std::vector<Region::Use>();
}

void Recorder::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  // An input's stand-in has its strides, but not its place in a storage.
  const Region* first =
      !arguments.empty() && arguments[0].is<Tensor>() ? region_of(arguments[0].get<Tensor>()) : nullptr;
  const bool sees_storage = op.has(Tag::reads_strides) && first && first->kind == Region::Kind::input;
  bool has_tensors = false;
  bool is_on_meta = false;
  for (const Value& argument : arguments) {
    is_on_meta = is_on_meta || (argument.is<Device>() && argument.get<Device>().is_meta());
    for_tensors(argument, [&](const Tensor& t) {
      has_tensors = true;
      is_on_meta = is_on_meta || is_meta(t);
    });
  }
  check(!op.has(Tag::data_dependent | Tag::changes_shape) && !sees_storage && !is_on_meta,
        "cannot be planned");

  if (!has_kernel_for(op, arguments)) return decompose(op, arguments, results);
  const bool is_direct = op.rules->is_direct;
  if (op.rules->view || op.returns == Returns::scalar || (op.returns == Returns::nothing && !has_tensors))
    return call(op, arguments, results);
  const bool writes = is_direct && op.parameters[0].written;
  if (is_direct && !writes && may_alias(op)) return look_inside(op, arguments, results);
  check(!is_direct || (writes && first) || op.returns == Returns::nothing, "cannot be planned");

  const size_t start = results.size();
  // The calls inside a direct rule would take these stand-ins for tensors with data.
  is_direct ? call_meta(op, examples_of(arguments), results) : call_meta(op, arguments, results);
  if (writes && results.size() > start) results[start] = arguments[0];
  Call recorded{&op, {arguments.begin(), arguments.end()}, {}, node};
  bool has_elements = is_direct;
  for (size_t i = start; !is_direct && i < results.size(); ++i) {
    recorded.results.push_back(trace_.place(results[i].get<Tensor>(), Region::Kind::inner));
    has_elements = has_elements || recorded.results.back().numel() > 0;
  }
  if (has_elements) trace_.calls.push_back(std::move(recorded));
}

}  // namespace taper::detail
