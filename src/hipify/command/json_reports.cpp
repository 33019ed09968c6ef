#include "hipify/command/json_reports.h"

#include "base/check.h"
#include "formats/containers/json_writer.h"
#include "hipify/project/paths.h"
#include "hipify/project/summary.h"

namespace taper::detail::hipify {
namespace {

constexpr int kReportVersion = 1;

std::string string_or_null(const std::string& text) { return text.empty() ? json_null() : json_string(text); }

template <class Counts>
JsonObject counts_json(const Counts& counts) {
  JsonObject json;
  for (const auto& [name, count] : counts) json.add(name, count);
  return json;
}

std::string warning_json(const Warning& warning) {
  return JsonObject()
      .add("line", warning.line)
      .add("column", warning.column)
      .add("kind", warning.kind)
      .add("name", warning.name)
      .add("message", warning.message)
      .text();
}

std::string file_json(const FileResult& file) {
  constexpr const char* kStatuses[] = {"written",   "current",    "unchanged",
                                       "generated", "unwritable", "failed"};
  return JsonObject()
      .add("source", file.source)
      .add("original", file.original)
      .encoded("output", string_or_null(file.output))
      .add("status", kStatuses[file.status])
      .encoded("error", string_or_null(file.error))
      .add("translated", file.changes.renamings.size())
      .add("launches", file.changes.launches)
      .encoded("warnings", json_array(file.changes.warnings, warning_json))
      .text();
}

}  // namespace

std::string report_json(const std::vector<FileResult>& files) {
  const Summary summary(files);
  JsonObject totals;
  totals.add("files", summary.sources)
      .add("changed", summary.changed)
      .add("failed", summary.failed)
      .add("translated", summary.renamings)
      .add("launches", summary.launches)
      .add("warnings", summary.warnings);
  JsonObject names;
  for (const auto& [cuda, uses] : summary.names)
    names.add(cuda, JsonObject().add("hip", uses.hip).add("library", uses.library).add("count", uses.count));
  return JsonObject()
      .add("version", kReportVersion)
      .add("totals", totals)
      .add("warnings_by_kind", counts_json(summary.warnings_by_kind))
      .add("unsupported", counts_json(summary.unsupported_by_name))
      .add("libraries", counts_json(summary.renamings_by_library))
      .add("names", names)
      .encoded("files", json_array(files, file_json))
      .text();
}

std::vector<Backup> write_dump_file(const std::string& path, const Job& job,
                                    const std::vector<FileResult>& files) {
  JsonObject json;
  for (const FileResult& file : files) {
    JsonObject entry;
    entry.encoded("hipified_path", string_or_null(file.output)).add("status", to_string(file.status));
    json.add(file.source, entry);
  }
  const std::string dump = absolute_path(path);
  const std::string backup = with_error_context(path, [&] {
    check_is_no_input(dump, job, files);
    return write_output(dump, json.text() + "\n");
  });
  if (backup.empty()) return {};
  return {Backup{dump, backup}};
}

}  // namespace taper::detail::hipify
