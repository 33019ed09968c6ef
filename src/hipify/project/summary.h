// The totals of a porting report, and the messages about a job's files.
#pragma once

#include <map>

#include "hipify/project/job.h"

namespace taper::detail::hipify {

struct Summary {
  // What one CUDA name became, and how often.
  struct NameUses {
    std::string hip;
    std::string_view library;
    size_t count = 0;
  };

  explicit Summary(const std::vector<FileResult>& files);
  // The report for a person to read.
  std::string text() const;

  // Numbers of files.
  size_t sources = 0;
  size_t changed = 0;
  size_t failed = 0;
  // Totals over all files.
  size_t renamings = 0;
  size_t launches = 0;
  size_t warnings = 0;

  std::map<std::string, NameUses> names;  // By CUDA name.
  std::map<std::string_view, size_t> renamings_by_library;
  std::map<std::string, size_t> warnings_by_kind;
  std::map<std::string, size_t> warnings_by_file;
  std::map<std::string, size_t> unsupported_by_name;
};

// These give warnings in the form in which a compiler prints them. Each line ends with a line break.
std::string warning_lines(const FileResult& file);
std::string backup_lines(const std::vector<Backup>& backups);

}  // namespace taper::detail::hipify
