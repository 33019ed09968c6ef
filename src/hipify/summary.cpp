#include "hipify/summary.h"

#include <algorithm>

#include "base/check.h"

namespace taper::detail::hipify {
namespace {

// The largest first.
template <class Counts>
std::string section(std::string_view heading, const Counts& counts) {
  std::vector<std::pair<std::string_view, size_t>> rows(counts.begin(), counts.end());
  std::ranges::stable_sort(rows, std::greater(), &std::pair<std::string_view, size_t>::second);
  std::string text = rows.empty() ? "" : format("\n{}\n", heading);
  for (const auto& [name, count] : rows) {
    const std::string number = std::to_string(count);
    text += format("{}{}  {}\n", std::string(8 - std::min<size_t>(number.size(), 7), ' '), number, name);
  }
  return text;
}

}  // namespace

Summary::Summary(const std::vector<FileResult>& files) {
  for (const FileResult& file : files) {
    const Changes& changes = file.changes;
    sources += file.status != FileResult::generated;
    changed += !changes.edits.empty();
    failed += !file.error.empty();
    renamings += changes.renamings.size();
    launches += changes.launches;
    warnings += changes.warnings.size();
    for (const Renaming& name : changes.renamings) {
      ++names.try_emplace(name.cuda, Uses{name.hip, name.library}).first->second.count;
      ++libraries[name.library];
    }
    for (const Warning& warning : changes.warnings) {
      ++kinds[warning.kind];
      if (warning.kind == "unsupported") ++unsupported[warning.name];
    }
    if (!changes.warnings.empty()) to_review[shown_path(file.source)] = changes.warnings.size();
  }
}

std::string Summary::text() const {
  std::map<std::string, size_t> uses;
  for (const auto& [cuda, name] : names)
    uses[format("{} -> {}", cuda, name.hip.empty() ? "nothing" : name.hip)] = name.count;
  return format("Files: {}, with changes: {}, failed: {}\n", sources, changed, failed) +
         format("Names translated: {}\nKernel launches: {}\nWarnings: {}\n", renamings, launches, warnings) +
         section("Warnings by kind", kinds) + section("Warnings by file", to_review) +
         section("Without a HIP equivalent", unsupported) + section("Translated, by library", libraries) +
         section("Translated, by name", uses);
}

std::string warning_lines(const FileResult& file) {
  const std::string path = file.changes.warnings.empty() ? "" : shown_path(file.source);
  std::string text;
  for (const Warning& warning : file.changes.warnings)
    text += format("{}:{}:{}: warning: {} [{}]\n", path, warning.line, warning.column, warning.message,
                   warning.kind);
  // A source's first backup is what was asked for, and needs no word.
  if (!file.backup.empty() && (file.output != file.source || !file.backup.ends_with(".prehip")))
    text += backup_lines({{file.output, file.backup}});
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
