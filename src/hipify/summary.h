// The totals of a porting report.
#pragma once

#include <map>

#include "hipify/project.h"

namespace taper::detail::hipify {

struct Uses {
  std::string hip;
  std::string_view library;
  size_t count = 0;
};

struct Summary {
  explicit Summary(const std::vector<FileResult>& files);
  // For a person.
  std::string text() const;

  size_t sources = 0, changed = 0, failed = 0, renamings = 0, launches = 0, warnings = 0;
  std::map<std::string, Uses> names;
  std::map<std::string_view, size_t> libraries;
  std::map<std::string, size_t> kinds;        // Of warnings.
  std::map<std::string, size_t> unsupported;  // By name.
  std::map<std::string, size_t> to_review;    // The warnings of each file that has some.
};

// As a compiler prints them, with the end of each line.
std::string warning_lines(const FileResult& file);
std::string backup_lines(const std::vector<Backup>& backups);

}  // namespace taper::detail::hipify
