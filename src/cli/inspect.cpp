// `taper inspect`, `taper ops` and `taper config`.
#include <taper/settings.h>

#include <cstdio>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/machine.h"
#include "base/optional_parts.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "graph/cost.h"
#include "graph/model_text.h"
#include "runtime/build_info.h"
#include "runtime/files/loading.h"
#include "runtime/session.h"

namespace taper::cli {
namespace {

using namespace detail;

// `unknown` stands for each size that may vary.
std::vector<std::string> sizes_as_text(const Tensor& t, const std::string& unknown) {
  std::vector<std::string> sizes;
  for (int64_t d = 0; d < t.dim(); ++d)
    sizes.push_back(is_dynamic_dim(t, d) ? unknown : std::to_string(t.size(d)));
  return sizes;
}

// A list of a model's inputs or outputs, in both of a report's forms.
struct ValueList {
  void add(const std::string& name, const Value& example, const std::string& description) {
    JsonObject entry;
    entry.add("name", name).add("description", description);
    if (example.is<Tensor>()) {
      const auto& t = example.get<Tensor>();
      entry.add("dtype", to_string(t.dtype())).encoded("shape", json_list(sizes_as_text(t, json_null())));
    }
    json.push_back(entry.text());
    text.push_back(name + ": " + description);
  }

  std::vector<std::string> json;
  std::vector<std::string> text;
};

std::string describe_output(const Value& output) {
  if (!output.is<Tensor>()) return output.kind();
  const auto& t = output.get<Tensor>();
  return format("{} [{}]", t.dtype(), join(sizes_as_text(t, "?")));
}

void add_signature(const Exported& model, Report& report) {
  const Signature& signature = model.signature;
  ValueList inputs;
  for (const Signature::Input& input : signature.inputs)
    inputs.add(input.name, input.example, signature.describe(input));
  ValueList outputs;
  for (size_t i = 0; i < model.graph.outputs.size(); ++i) {
    const Value& output = model.graph.outputs[i];
    outputs.add(signature.output_names[i], output, describe_output(output));
  }
  report.add("inputs", json_list(inputs.json), inputs.text);
  report.add("outputs", json_list(outputs.json), outputs.text);
  report.add("shape_limits", signature.describe_conditions());
}

// Tied weights are counted once.
void add_weights(const Exported& model, Report& report) {
  std::set<const std::byte*> counted;
  std::set<const Storage*> stored;
  double parameters = 0;
  double bytes = 0;
  for (const auto& [name, kind, t, is_frozen] : model.weights) {
    if (kind == Weight::Kind::parameter && counted.insert(pointer(t)).second)
      parameters += static_cast<double>(t.numel());
    if (stored.insert(storage_of(t)).second) bytes += static_cast<double>(storage_of(t)->size);
  }
  report.add("parameters", parameters).add("weight_bytes", bytes, "MB", 1e-6);
}

void add_plan(const PlanSummary& plan, Report& report) {
  std::vector<std::string> json;
  std::vector<std::string> text;
  for (const auto& [op, fused_ops, result, module, planned, chain] : plan.entries) {
    JsonObject entry;
    entry.add("operator", op).add("fused", fused_ops).add("result", result).add("module", module);
    json.push_back(entry.add("planned", planned).add("chain", chain).text());
    std::string line = op;
    if (!fused_ops.empty()) line += " (" + fused_ops + ")";
    if (!planned) line += ", interpreted";
    if (chain != 0) line += format(", in chain {}", chain);
    line += " -> " + result;
    if (!module.empty()) line += "  " + module;
    text.push_back(line);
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
                                       {"text", TAPER_HAS_TEXT},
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

Report describe_model(const Exported& model) {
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
  return report;
}

PlanSummary plan_of(const Exported& model, const std::string& path) {
  const Program program = with_error_context(path, [&] { return make_program(model, path, {}); });
  return program.session_().plan();
}

// Loading a program optimizes it, so the log sees every pass.
std::vector<PassLog::Entry> log_passes(Exported model, const std::string& path) {
  model.optimized.reset();  // No pass would run on the graph that a .taper file caches.
  PassLog log(model);       // NOLINT(misc-const-correctness): the passes change it.
  with_error_context(path, [&] { make_program(std::move(model), path, {}); });
  return log.entries();
}

std::string pass_as_json(const PassLog::Entry& entry) {
  return JsonObject().add("name", entry.pass).add("graph", entry.graph).text();
}

}  // namespace

int inspect(const Options& options) {
  LoadOptions load = options.load;
  load.verify = true;
  const Exported model = read_exported(options.path, load);
  Report report = describe_model(model);
  if (options.plan) add_plan(plan_of(model, options.path), report);

  std::vector<std::string> sections;  // Each ends in a line break.
  if (options.graph) {
    const std::string graph = print_exported_graph(model);
    report.add("graph", json_string(graph), {});
    sections.push_back(graph);
  }
  if (options.passes) {
    // A program releases the weights that it packs, so the one made for the plan has used up `model`.
    Exported fresh = options.plan ? read_exported(options.path, load) : model;
    const std::vector<PassLog::Entry> passes = log_passes(std::move(fresh), options.path);
    report.add("passes", json_array(passes, pass_as_json), {});
    for (const auto& [pass, graph] : passes) sections.push_back(format("# After {}\n{}", pass, graph));
  }

  // As text, graphs take the place of the description, so that they can be piped to other tools.
  const bool prints_report = options.json || options.plan || !(options.graph || options.passes);
  if (prints_report) report.print(options.json);
  if (options.json) return 0;
  if (prints_report) sections.insert(sections.begin(), "");  // For an empty line after the report.
  std::fputs(join(sections, "\n").c_str(), stdout);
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
  JsonObject limits;
  std::vector<std::string> lines;
  for (int i = 0; i < kLimitCount; ++i) {
    const auto limit = static_cast<Limit>(i);
    limits.add(to_string(limit), get_limit(limit));
    lines.push_back(format("{}={}", limit, get_limit(limit)));
  }
  report.add("threads", get_num_threads())
      .add("fastest_kernels", low_precision_kernels())
      .add("limits", limits.text(), lines)
      .add("optional_parts", optional_parts())
      .print(options.json);
  return 0;
}

}  // namespace taper::cli
