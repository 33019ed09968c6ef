#include "compiler/plan/trace.h"

#include <algorithm>
#include <utility>

#include "core/fused/fused_program.h"
#include "graph/aliases.h"

namespace taper::detail {
namespace {

bool holds_tensors(const Value& value) {
  bool found = false;
  for_tensors(value, [&](const Tensor&) { found = true; });
  return found;
}

// A traced tensor has a region, so this finds only what is really on the meta device.
bool is_on_meta_device(const Value& value) {
  bool found = value.is<Device>() && value.get<Device>().is_meta();
  for_tensors(value, [&](const Tensor& t) { found = found || is_meta(t); });
  return found;
}

// The message is never shown: the plan ends here, and the interpreter runs the node.
void require_plannable(bool can_plan) { check(can_plan, "cannot be planned"); }

}  // namespace

void Call::run(const Context& context, Values& ignored) const {
  on_behalf_of(*node, [&] {
    if (!results.empty()) return call_kernel(context, *op, arguments, results);
    call(*op, arguments, ignored);
    ignored.clear();
  });
}

std::string fused_op_names(const Op& op, std::span<const Value> arguments) {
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
    const auto add_use = [&](const Tensor& t, bool writes) {
      if (Region* region = region_of(t)) region->uses.push_back({i, t, writes});
    };
    for (size_t j = 0; j < calls[i].arguments.size(); ++j)
      for_tensors(calls[i].arguments[j],
                  [&](const Tensor& t) { add_use(t, calls[i].op->parameters[j].written); });
    for (const Tensor& t : calls[i].results) add_use(t, true);
  }
}

void Trace::forget_uses() {
  for (const auto& region : regions) region->uses = std::vector<Region::Use>();
}

void Recorder::handle(const Op& op, std::span<const Value> arguments, Values& results) {
  const Region* self_region =
      !arguments.empty() && arguments[0].is<Tensor>() ? region_of(arguments[0].get<Tensor>()) : nullptr;
  // A traced input has the strides of the real one, but not its offset or the rest of its storage.
  const bool reads_input_storage =
      op.has(Tag::reads_strides) && self_region && self_region->kind == Region::Kind::input;
  require_plannable(!op.has(Tag::data_dependent | Tag::changes_shape) && !reads_input_storage &&
                    std::ranges::none_of(arguments, is_on_meta_device));

  if (!has_kernel_for(op, arguments)) return decompose(op, arguments, results);
  // Views, sizes and checks of numbers touch no data, so they are done now and leave no call.
  const bool checks_numbers =
      op.returns == Returns::nothing && std::ranges::none_of(arguments, holds_tensors);
  if (op.rules->view || op.returns == Returns::scalar || checks_numbers) return call(op, arguments, results);

  const size_t first_result = results.size();
  Call recorded{&op, {arguments.begin(), arguments.end()}, {}, node};
  if (op.rules->is_direct) {
    // A direct rule allocates its own results, so it can be planned only if it writes in place or just
    // checks. One that may return a view, such as reshape, is traced through the operators that it calls.
    const bool writes_self = op.parameters[0].written;
    if (!writes_self && may_alias(op)) return look_inside(op, arguments, results);
    require_plannable((writes_self && self_region) || op.returns == Returns::nothing);
    // The calls inside the rule would take traced tensors for ones with data, so it gets meta tensors.
    call_meta(op, examples_of(arguments), results);
    if (writes_self && results.size() > first_result) results[first_result] = arguments[0];
  } else {
    call_meta(op, arguments, results);
    for (const Value& result : std::span(results).subspan(first_result))
      recorded.results.push_back(trace_.place(result.get<Tensor>(), Region::Kind::inner));
    const auto is_empty = [](const Tensor& t) { return t.numel() == 0; };
    if (std::ranges::all_of(recorded.results, is_empty)) return;
  }
  trace_.calls.push_back(std::move(recorded));
}

}  // namespace taper::detail
