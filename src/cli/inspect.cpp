// `taper inspect`, `taper ops` and `taper config`.
#include <taper/settings.h>

#include "base/machine.h"
#include "base/optional_parts.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "graph/cost.h"
#include "runtime/build_info.h"
#include "runtime/loading.h"
#include "runtime/session.h"

namespace taper::cli {
namespace {

using namespace detail;

// Outputs show a size that may vary as "?", and in JSON as null.
std::string output_shape(const Tensor& t, const char* varies) {
  std::vector<std::string> sizes;
  for (int64_t d = 0; d < t.dim(); ++d)
    sizes.push_back((t.impl_().dynamic_dims >> d & 1) != 0 ? varies : std::to_string(t.size(d)));
  return json_list(sizes);
}

std::string json_entry(const std::string& name, const Value& example, const std::string& description) {
  Report entry;
  entry.add("name", name).add("description", description);
  if (example.is<Tensor>())
    entry.add("dtype", to_string(example.get<Tensor>().dtype()))
        .add("shape", output_shape(example.get<Tensor>(), "null"), {});
  return entry.json();
}

void add_signature(const Exported& model, Report& report) {
  std::vector<std::string> json;
  std::vector<std::string> text;
  const auto add = [&](const std::string& name, const Value& example, const std::string& description) {
    json.push_back(json_entry(name, example, description));
    text.push_back(name + ": " + description);
  };
  for (const Signature::Input& input : model.signature.inputs)
    add(input.name, input.example, model.signature.describe(input));
  report.add("inputs", json_list(std::exchange(json, {})), std::exchange(text, {}));
  for (size_t i = 0; i < model.graph.outputs.size(); ++i) {
    const Value& output = model.graph.outputs[i];
    const bool is_tensor = output.is<Tensor>();
    add(model.signature.output_names[i], output,
        is_tensor ? format("{} {}", output.get<Tensor>().dtype(), output_shape(output.get<Tensor>(), "?"))
                  : output.kind());
  }
  report.add("outputs", json_list(json), text).add("shape_limits", model.signature.describe_conditions());
}

void add_weights(const Exported& model, Report& report) {
  std::set<const std::byte*> counted;
  std::set<const Storage*> stored;
  double parameters = 0;
  double bytes = 0;
  for (const auto& [name, kind, t] : model.weights) {
    if (kind == Weight::Kind::parameter && counted.insert(pointer(t)).second)
      parameters += static_cast<double>(t.numel());
    if (stored.insert(storage_of(t)).second) bytes += static_cast<double>(storage_of(t)->size);
  }
  report.add("parameters", parameters).add("weight_bytes", bytes, "MB", 1e-6);
}

void add_plan(const PlanSummary& plan, Report& report) {
  std::vector<std::string> json;
  std::vector<std::string> text;
  for (const auto& [op, formula, result, module, planned] : plan.entries) {
    Report entry;
    entry.add("operator", op).add("fused", formula).add("result", result).add("module", module);
    json.push_back(entry.add("planned", planned ? "true" : "false", {}).json());
    text.push_back(format("{}{}{} -> {}{}", op, formula.empty() ? "" : " (" + formula + ")",
                          planned ? "" : ", interpreted", result, module.empty() ? "" : "  " + module));
  }
  report.add("arena_bytes", static_cast<double>(plan.arena_bytes), "MB at the example's sizes", 1e-6);
  report.add("plan", json_list(json), text);
}

std::vector<std::string> as_list(const std::set<std::string>& names) { return {names.begin(), names.end()}; }

std::vector<std::string> optional_parts() {
  std::vector<std::string> parts;
  for (const auto& [name, is_built] : {std::pair("all-operators", !is_selective()),
                                       {"training", kHasTraining},
                                       {"gpu", TAPER_HAS_GPU},
                                       {"rare-math", kHasRareMath},
                                       {"pt2", kLoadsPt2},
                                       {"taper", kLoadsTaper},
                                       {"pt", kLoadsPt},
                                       {"safetensors", kLoadsSafetensors},
                                       {"npy", kLoadsNpy}}) {
    if (is_built) parts.emplace_back(name);
  }
  for (const char* backend : std::initializer_list<const char*>{TAPER_BACKENDS}) parts.emplace_back(backend);
  return parts;
}

}  // namespace

int inspect(const Options& options) {
  const Exported model =
      read_exported(options.path, {.model = options.load.model, .mmap = options.load.mmap, .verify = true});
  const Cost cost = estimate_cost(model.graph);
  std::vector<std::string> extra_files;
  for (const auto& [name, content] : model.extra_files) extra_files.push_back(name);
  Report report;
  report.add("torch_version", model.torch_version);
  add_signature(model, report);
  add_weights(model, report);
  report.add("checksums", model.lacks_checksums ? "absent" : "verified");
  report.add("flops", cost.flops, "GFLOP at the example's sizes", 1e-9)
      .add("activation_bytes", static_cast<double>(cost.peak_bytes), "MB at the example's sizes", 1e-6);
  report.add("nodes", static_cast<double>(model.graph.nodes.size())).add("extra_files", extra_files);
  report.add("training", model.training_refusal.empty() ? "possible" : "refused: " + model.training_refusal);
  report.add("missing_operators", as_list(model.missing_operators)).add("warnings", model.warnings);
  if (options.plan)
    add_plan(about(options.path, [&] { return make_program(model, options.path, {}); }).session_().plan(),
             report);
  report.print(options.json);
  return 0;
}

int list_operators(const Options& options) {
  std::set<std::string> operators;
  std::set<std::string> missing;
  for (const std::string& path : options.paths) {
    Exported model = read_exported(path, options.load);
    operators.merge(model.operators);
    missing.merge(model.missing_operators);
  }
  for (const Op* op : all_ops()) {
    if (options.paths.empty() && op->name.starts_with("aten::")) operators.emplace(op->name);
  }
  if (options.json) {
    Report().add("operators", as_list(operators)).add("missing_operators", as_list(missing)).print(true);
    return 0;
  }
  for (const std::string& name : operators)
    print_line(stdout, missing.contains(name) ? name + " (missing)" : name);
  return 0;
}

int config(const Options& options) {
  std::vector<std::string> isas;
  for (const Isa isa : available_isas()) isas.push_back(to_string(isa));
  Report report;
  report.add("version", version())
      .add("compiler", compiler())
      .add("instruction_sets", isas)
      .add("instruction_set", to_string(active_isa()));
  Report limits;
  std::vector<std::string> lines;
  for (int i = 0; i < kLimitCount; ++i) {
    const auto limit = static_cast<Limit>(i);
    limits.add(to_string(limit), std::to_string(get_limit(limit)), {});
    lines.push_back(format("{}={}", limit, get_limit(limit)));
  }
  report.add("threads", get_num_threads())
      .add("limits", limits.json(), lines)
      .add("optional_parts", optional_parts())
      .print(options.json);
  return 0;
}

}  // namespace taper::cli
