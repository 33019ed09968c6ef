// Which files belong to a job, and which file an #include means.
#pragma once

#include <unordered_set>

#include "hipify/project.h"

namespace taper::detail::hipify {

struct Found {
  std::string path;
  std::string folder;  // The include folder that it was found in. Empty for the including file's own.
};

// The job's paths must be absolute, and the job must outlive this. Many threads may read it.
class Selection {
 public:
  // Globs may also begin with `alias` in place of the root.
  Selection(const Job& job, std::string_view alias);

  // What the job begins with, in order.
  const std::vector<std::string>& sources() const { return sources_; }
  // Whether it is translated when an #include leads to it.
  bool selects(const std::string& path) const;
  // Nothing for a system header, or one that is not there.
  std::optional<Found> resolve(std::string_view written, bool quoted, const std::string& from) const;

 private:
  bool passes_globs(const std::string& path) const { return includes_.match(path) && !ignores_.match(path); }
  bool is_passed_over(std::string_view path) const;
  bool is_system(const std::string& path) const;
  std::optional<Found> by_ending(const std::string& path) const;

  const Job& job_;
  Globs includes_, ignores_;
  std::vector<std::string> sources_, system_folders_;
  std::unordered_set<std::string_view> listed_;
  std::unordered_multimap<std::string_view, const std::string*> by_name_;
};

}  // namespace taper::detail::hipify
