// Formats a summary for a terminal.
#include "profiler/report/summary.h"
#include "profiler/report/text.h"

namespace taper::detail::profiling {
namespace {

constexpr int64_t kMaxNameWidth = 72;

std::string show_calls(double calls) {
  return show_fixed(calls, std::abs(calls - std::round(calls)) < 1e-6 ? 0 : 1);
}

// Returns a row's cells: its time, and then the rates of the work done in that time.
std::vector<std::string> cells_of(std::string name, const SummaryRow& row, double time, double whole) {
  const auto rate = [&](double amount) {
    return amount > 0 ? show_fixed(amount / row.counted_time / 1e3, 1) : "";
  };
  return {std::move(name),
          show_time(time, "ms"),
          show_percent(time / whole),
          show_calls(row.calls),
          rate(row.flops),
          rate(row.bytes),
          row.least_time > 0 ? show_percent(row.least_time / row.counted_time, 0) : ""};
}

std::vector<TextTable::Column> columns_for(const char* name, const char* time) {
  return {{name, true, kMaxNameWidth}, {time}, {"Share"}, {"Calls"}, {"GFLOP/s"}, {"GB/s"}, {"Of limit"}};
}

std::string with_remainder(const TextTable& table, size_t shown, size_t all) {
  return "\n" + table.text() + (shown < all ? format("and {} more\n", all - shown) : "");
}

std::string plain_table(const char* title, const std::vector<SummaryRow>& rows, size_t max_rows, double whole,
                        std::string (*name)(const SummaryRow&)) {
  if (rows.empty()) return "";
  TextTable table(columns_for(title, "Self"));
  for (const SummaryRow& row : std::span(rows).first(std::min(max_rows, rows.size())))
    table.add(cells_of(name(row), row, row.self_time, whole));
  return with_remainder(table, max_rows, rows.size());
}

// Shows the costliest modules in the model's order. A module's total includes its submodules, so its
// ancestors are shown too.
std::string module_table(const std::vector<SummaryRow>& rows, size_t max_rows, double whole) {
  if (rows.empty()) return "";
  std::vector<const SummaryRow*> shown;
  for (const SummaryRow& row : rows) shown.push_back(&row);
  std::ranges::stable_sort(shown, std::greater(), &SummaryRow::total_time);
  shown.resize(std::min(max_rows, shown.size()));
  std::ranges::sort(shown);
  TextTable table(columns_for("Module", "Total"));
  for (const SummaryRow* row : shown) table.add(cells_of(row->name, *row, row->total_time, whole));
  return with_remainder(table, max_rows, rows.size());
}

// Lists modules with their common prefix written once, such as "layer.{query key value}".
std::string show_modules(std::vector<std::string> modules) {
  std::string shared = modules[0].substr(0, modules[0].rfind('.') + 1);
  const auto is_shared = [&](const std::string& module) { return module.starts_with(shared); };
  while (!std::ranges::all_of(modules, is_shared))
    shared.resize(shared.size() < 2 ? 0 : shared.rfind('.', shared.size() - 2) + 1);
  if (modules.size() == 1 || shared.empty()) return join(modules, " ");
  for (std::string& module : modules) module.erase(0, shared.size());
  return shared + "{" + join(modules, " ") + "}";
}

std::string kernel_table(const std::vector<SummaryRow>& rows, size_t max_rows, double whole) {
  if (rows.empty()) return "";
  TextTable table(columns_for("Kernel, its modules and shapes", "Time"));
  for (const SummaryRow& row : std::span(rows).first(std::min(max_rows, rows.size()))) {
    table.add(cells_of(row.label(), row, row.total_time, whole));
    if (!row.modules.empty()) table.add({"  " + show_modules(row.modules)});
    if (!row.shapes.empty()) table.add({"  " + row.shapes});
  }
  return with_remainder(table, max_rows, rows.size());
}

std::string show_ratio(const Comparison::Change& change) {
  if (change.before == 0 || change.after == 0) return change.before == 0 ? "new" : "gone";
  return show_fixed(change.after / change.before, 2) + "x";
}

std::string change_table(const char* title, const std::vector<Comparison::Change>& changes, size_t max_rows) {
  if (changes.empty()) return "";
  TextTable table({{title, true, kMaxNameWidth}, {"Before"}, {"After"}, {"Change"}, {"Ratio"}});
  for (const auto& c : std::span(changes).first(std::min(max_rows, changes.size()))) {
    table.add({c.name, show_time(c.before, "ms"), show_time(c.after, "ms"),
               (c.after > c.before ? "+" : "") + show_time(c.after - c.before, "ms"), show_ratio(c)});
  }
  return with_remainder(table, max_rows, changes.size());
}

}  // namespace

std::string to_text(const Summary& summary, size_t rows) {
  const double whole = summary.wall_time;
  std::string text = format("{}: {} a run, the mean of {}. {} times add up to {} of that.\n", summary.title,
                            show_time(whole), summary.runs, summary.on_gpu ? "The GPU's" : "Self",
                            show_percent(summary.self_time / whole));
  if (const auto& machine = summary.roofline) {
    text +=
        format("The machine's limits on {} thread{}: {} in float32, and {} from memory.\n", machine->threads,
               machine->threads == 1 ? "" : "s", show_amount(machine->peak(ComputeType::float32), "FLOP/s"),
               show_amount(machine->levels.back().bandwidth, "B/s"));
  }
  const auto is_winograd = [](const SummaryRow& row) {
    return row.name.find("winograd") != std::string::npos;
  };
  if (summary.roofline && std::ranges::any_of(summary.operators, is_winograd))
    text += "Winograd's method is counted as the direct one, so its share of the limit can pass 100%.\n";
  if (summary.peak_bytes > 0)
    text += format("Peak memory is {}, not counting the weights.\n",
                   show_amount(static_cast<double>(summary.peak_bytes), "B"));
  if (!summary.dropped.empty()) text += summary.dropped + "\n";
  const size_t half_rows = rows / 2 + rows % 2;
  text += plain_table("Operator", summary.operators, rows, whole,
                      [](const SummaryRow& row) { return row.label(); });
  text += module_table(summary.modules, rows, whole);
  text += plain_table("Source line", summary.sources, half_rows, whole,
                      [](const SummaryRow& row) { return show_source(row.name); });
  text += kernel_table(summary.kernels, half_rows / 2 + half_rows % 2, whole);
  if (!summary.advice.empty()) text += "\nWhat may help:\n";
  for (const auto& [advice, saving] : summary.advice)
    text += format("- {} (Saves up to {}.)\n", advice, show_percent(saving / whole, 0));
  return text;
}

std::string to_text(const Comparison& comparison, size_t rows) {
  return format("Before: {}, {} a run.\nAfter:  {}, {} a run ({}).\n", comparison.before_title,
                show_time(comparison.whole.before), comparison.after_title, show_time(comparison.whole.after),
                show_ratio(comparison.whole)) +
         change_table("Operator", comparison.operators, rows) +
         change_table("Module", comparison.modules, rows);
}

}  // namespace taper::detail::profiling
