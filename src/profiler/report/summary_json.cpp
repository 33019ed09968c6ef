// Writes and reads a summary as JSON, which users keep for later comparisons. Its times are in milliseconds.
#include "formats/containers/json.h"
#include "profiler/report/summary.h"

namespace taper::detail::profiling {
namespace {

constexpr std::string_view kFormat = "taper profile";

std::string row_json(const SummaryRow& row) {
  JsonObject json;
  json.add("name", row.name);
  if (!row.fused_ops.empty()) json.add("fuses", row.fused_ops);
  if (!row.modules.empty()) json.add("modules", row.modules);
  if (!row.source.empty()) json.add("source", row.source);
  if (!row.shapes.empty()) json.add("shapes", row.shapes);
  json.add("calls", row.calls).add("self_ms", row.self_time / 1e3).add("total_ms", row.total_time / 1e3);
  json.add("flops", row.flops).add("bytes", row.bytes).add("counted_ms", row.counted_time / 1e3);
  return json.add("share_of_limit", row.least_time > 0 ? row.least_time / row.counted_time : std::nan(""))
      .text();
}

JsonObject machine_json(const Roofline& roofline) {
  JsonObject peaks;
  constexpr std::array kTypeNames{"float32", "float64", "bfloat16", "int8"};
  for (size_t i = 0; i < kTypeNames.size(); ++i) peaks.add(kTypeNames[i], roofline.flops[i]);
  const auto level = [](const Roofline::Level& l) {
    return JsonObject().add("working_set_bytes", l.bytes).add("bytes_per_second", l.bandwidth).text();
  };
  return JsonObject()
      .add("threads", roofline.threads)
      .add("flops_per_second", peaks)
      .encoded("bandwidth", json_array(roofline.levels, level));
}

double read_time(const Json& json) {
  const double milliseconds = json.real();
  check(milliseconds >= 0 && milliseconds < 1e15, "'{}' is not a time: {}", json.name(), milliseconds);
  return milliseconds * 1e3;
}

std::vector<SummaryRow> read_rows(const Json& list) {
  std::vector<SummaryRow> rows;
  for (const Json& item : list.items()) {
    const std::optional<Json> fused_ops = item.find("fuses");
    rows.push_back({.name = std::string(item["name"].string()),
                    .fused_ops = std::string(fused_ops ? fused_ops->string() : ""),
                    .self_time = read_time(item["self_ms"])});
  }
  return rows;
}

std::string change_json(const Comparison::Change& change) {
  return JsonObject()
      .add("name", change.name)
      .add("before_ms", change.before / 1e3)
      .add("after_ms", change.after / 1e3)
      .text();
}

}  // namespace

JsonObject to_json(const Summary& summary) {
  JsonObject json;
  json.add("format", kFormat)
      .add("version", kSummaryVersion)
      .add("title", summary.title)
      .add("runs", summary.runs);
  json.add("wall_ms", summary.wall_time / 1e3).add("self_ms", summary.self_time / 1e3);
  double flops = 0;
  for (const SummaryRow& row : summary.operators) flops += row.flops;
  json.add("flops", std::round(flops));
  if (summary.on_gpu) json.add("on_gpu", true);
  if (summary.roofline) json.add("machine", machine_json(*summary.roofline));
  json.encoded("operators", json_array(summary.operators, row_json));
  json.encoded("modules", json_array(summary.modules, row_json));
  json.encoded("sources", json_array(summary.sources, row_json));
  json.encoded("kernels", json_array(summary.kernels, row_json));
  json.add("peak_bytes", summary.peak_bytes);
  json.encoded("alive_at_peak", json_array(summary.alive_at_peak, [](const LiveAllocations& h) {
                 return JsonObject()
                     .add("name", h.name)
                     .add("module", h.module)
                     .add("shapes", h.shapes)
                     .add("count", h.count)
                     .add("bytes", h.bytes)
                     .text();
               }));
  json.encoded("advice", json_array(summary.advice, [](const Advice& advice) {
                 return JsonObject().add("text", advice.text).add("saving_ms", advice.saving / 1e3).text();
               }));
  return json.add("dropped", summary.dropped);
}

Summary read_summary(std::string_view json) {
  const JsonDocument document(json);
  const bool is_object = document.root().is_object();
  const Json root = is_object ? document.root().find("taper").value_or(document.root()) : document.root();
  const std::optional<Json> name = root.is_object() ? root.find("format") : std::nullopt;
  check(name && name->is_string() && name->string() == kFormat,
        "this is not a profile of Taper's. Give one from `taper profile --json`, `--trace` or "
        "export_chrome_trace");
  check(root["version"].integer() == kSummaryVersion,
        "the profile has format version {}, and this Taper reads version {}. A newer one may read it",
        root["version"].integer(), kSummaryVersion);
  Summary summary;
  summary.title = root["title"].string();
  summary.wall_time = read_time(root["wall_ms"]);
  summary.operators = read_rows(root["operators"]);
  summary.modules = read_rows(root["modules"]);
  return summary;
}

JsonObject to_json(const Comparison& comparison) {
  JsonObject json;
  json.add("before", comparison.before_title).add("after", comparison.after_title);
  json.add("before_ms", comparison.whole.before / 1e3).add("after_ms", comparison.whole.after / 1e3);
  json.encoded("operators", json_array(comparison.operators, change_json));
  return json.encoded("modules", json_array(comparison.modules, change_json));
}

}  // namespace taper::detail::profiling
