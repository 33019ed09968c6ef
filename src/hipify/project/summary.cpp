#include "hipify/project/summary.h"

#include <algorithm>

#include "base/check.h"
#include "hipify/project/paths.h"

namespace taper::detail::hipify {
namespace {

// A heading and a row for each count, largest first. It is empty if there are no counts.
template <class Counts>
std::string section(std::string_view heading, const Counts& counts) {
  std::vector<std::pair<std::string_view, size_t>> rows(counts.begin(), counts.end());
  std::ranges::stable_sort(rows, std::greater(), &std::pair<std::string_view, size_t>::second);
  std::string text = rows.empty() ? "" : format("\n{}\n", heading);
  for (const auto& [name, count] : rows) {
    text += format(" {:>7}  {}\n", count, name);
  }
  return text;
}

}  // namespace

Summary::Summary(const std::vector<FileResult>& files) {
  for (const FileResult& file : files) {
    const Changes& changes = file.changes;
    if (file.status != FileResult::generated) ++sources;
    if (!changes.edits.empty()) ++changed;
    if (!file.error.empty()) ++failed;
    renamings += changes.renamings.size();
    launches += changes.launches;
    warnings += changes.warnings.size();
    for (const Renaming& name : changes.renamings) {
      NameUses& uses = names.try_emplace(name.cuda, NameUses{name.hip, name.library}).first->second;
      ++uses.count;
      ++renamings_by_library[name.library];
    }
    for (const Warning& warning : changes.warnings) {
      ++warnings_by_kind[warning.kind];
      if (warning.kind == "unsupported") ++unsupported_by_name[warning.name];
    }
    if (!changes.warnings.empty()) warnings_by_file[shown_path(file.source)] = changes.warnings.size();
  }
}

std::string Summary::text() const {
  std::map<std::string, size_t> uses;
  for (const auto& [cuda, name] : names)
    uses[format("{} -> {}", cuda, name.hip.empty() ? "nothing" : name.hip)] = name.count;
  return format("Files: {}, with changes: {}, failed: {}\n", sources, changed, failed) +
         format("Names translated: {}\nKernel launches: {}\nWarnings: {}\n", renamings, launches, warnings) +
         section("Warnings by kind", warnings_by_kind) + section("Warnings by file", warnings_by_file) +
         section("Without a HIP equivalent", unsupported_by_name) +
         section("Translated, by library", renamings_by_library) + section("Translated, by name", uses);
}

std::string warning_lines(const FileResult& file) {
  const std::string path = file.changes.warnings.empty() ? "" : shown_path(file.source);
  std::string text;
  for (const Warning& warning : file.changes.warnings)
    text += format("{}:{}:{}: warning: {} [{}]\n", path, warning.line, warning.column, warning.message,
                   warning.kind);
  // The first backup of a source that is translated in place is what the user asked for, and needs no
  // warning.
  const bool is_expected_backup = file.output == file.source && file.backup.ends_with(".prehip");
  if (!file.backup.empty() && !is_expected_backup) text += backup_lines({{file.output, file.backup}});
  return text;
}

std::string backup_lines(const std::vector<Backup>& backups) {
  std::string text;
  for (const auto& [file, copy] : backups)
    text += format("{}: warning: this was not written by hipify, or was edited since, and is kept as {}\n",
                   shown_path(file), shown_path(copy));
  return text;
}

}  // namespace taper::detail::hipify
