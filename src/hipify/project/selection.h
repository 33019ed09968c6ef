// Decides which files belong to a job, and which file an #include means.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "hipify/project/job.h"
#include "hipify/project/paths.h"

namespace taper::detail::hipify {

struct ResolvedHeader {
  std::string path;
  // The include folder in which the header was found. It is empty if that was the including file's own
  // folder.
  std::string folder;
};

// Many threads may read a Selection at once.
class Selection {
 public:
  // The job's paths must be absolute, and the job must outlive this object. The job's globs may begin with
  // `alias` instead of the root.
  Selection(const Job& job, std::string_view alias);

  // The files that the job begins with, in order.
  const std::vector<std::string>& sources() const { return sources_; }
  // Whether the file is translated if an #include leads to it.
  bool selects(const std::string& path) const;
  // Searches as a compiler would for the header that the file `includer` names as `written`. Returns nothing
  // for a system header, and for a header that is not found.
  std::optional<ResolvedHeader> resolve(std::string_view written, bool is_quoted,
                                        const std::string& includer) const;

 private:
  void find_system_folders();
  void find_sources();
  void add_sources_below(const std::string& folder, const std::vector<std::string>& extensions,
                         FunctionRef<bool(const std::string&)> enters);
  bool passes_globs(const std::string& path) const { return includes_.match(path) && !ignores_.match(path); }
  bool is_skipped(std::string_view path) const;
  bool is_system(const std::string& path) const;
  std::optional<ResolvedHeader> resolve_by_ending(const std::string& name) const;

  const Job& job_;
  Globs includes_;
  Globs ignores_;
  std::vector<std::string> system_folders_;
  std::vector<std::string> sources_;
  // These two point into `sources_`. The second is filled only for a mirror.
  std::unordered_set<std::string_view> source_set_;
  std::unordered_multimap<std::string, const std::string*> sources_by_file_name_;
};

}  // namespace taper::detail::hipify
