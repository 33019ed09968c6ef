#include "hipify/project/include_graph.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>

#include "base/cancel.h"
#include "base/context.h"
#include "base/text.h"
#include "hipify/project/files.h"
#include "hipify/translate.h"

namespace taper::detail::hipify {
namespace {

// The three replacements that PyTorch's hipify makes in a CMakeLists.txt that was asked for by name.
Changes cmake_changes(std::string_view text) {
  Changes changes;
  for (uint32_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    if (rest.starts_with("CUDA")) changes.edits.push_back({{at, at + 4}, "HIP"});
    if (rest.starts_with("THC") && !rest.starts_with("THCUDA"))
      changes.edits.push_back({{at, at + 3}, "THH"});
    if (rest.starts_with(".cu") && (rest.size() == 3 || !is_word_byte(rest[3])))
      changes.edits.push_back({{at, at + 3}, ".hip"});
  }
  return changes;
}

class ProjectReader {
 public:
  ProjectReader(const Job& job, const Selection& selection)
      : job_(job), selection_(selection), names_(job.options) {}

  SourceFiles run() {
    for (const std::string& path : selection_.sources()) add_file(path);
    // The search is breadth-first, so that a chain of #includes of any length needs no recursion.
    for (size_t done = 0; done < files_.size();) {
      const std::vector<size_t> batch = index_range(done, files_.size());
      done = files_.size();
      for_each_file(files_, batch, [&](SourceFile& file) {
        record_error(file, FileResult::failed, file.source, [&] { scan(file); });
      });
      for (const size_t i : batch) follow_includes(i);
    }
    inherit_ported_names();
    return std::move(files_);
  }

 private:
  // A file's folder and its name in that folder. Paths that differ only by links to folders have the same
  // one.
  using FolderEntry = std::pair<std::optional<FileId>, std::string>;

  static FolderEntry folder_entry(const std::string& path) {
    return {file_id(parent_path(path)), file_name(path)};
  }

  size_t add_file(const std::string& path) {
    const size_t index = files_.size();
    SourceFile& file = files_.emplace_back();
    file.source = path;
    file.new_path = path;
    by_path_.emplace(path, index);
    return index;
  }

  // Reads the file, and finds its changes and its #includes of the project's headers.
  void scan(SourceFile& file) const {
    file.text = read_source(file.source);
    if (without_byte_order_mark(file.text).starts_with(kGeneratedMarker)) {
      file.status = FileResult::generated;
      return;
    }
    if (file.source.ends_with("CMakeLists.txt")) {
      file.changes = cmake_changes(file.text);
      return;
    }
    const auto is_local = [&](Span path, bool is_quoted) {
      const std::string_view name = std::string_view(file.text).substr(path.begin, path.end - path.begin);
      std::optional<ResolvedHeader> header = selection_.resolve(name, is_quoted, file.source);
      if (!header) return false;
      // A project's copy of one of CUDA's headers is of no use to HIP unless it is translated too.
      if (!selection_.selects(header->path) && names_.map_header(name)) return false;
      file.includes.push_back({path, *std::move(header)});
      return true;
    };
    Changes changes = find_changes(file.text, file.source, names_, is_local);
    if (file.is_only_copied) {
      file.changes.ported = std::move(changes.ported);
    } else {
      file.changes = std::move(changes);
    }
  }

  void follow_includes(size_t includer) {
    for (Include& include : files_[includer].includes) {
      include.file = find_or_add_header(include.header.path);
      if (include.file != Include::kNoFile) files_[include.file].includers.push_back(includer);
    }
  }

  size_t find_or_add_header(const std::string& path) {
    if (const auto known = by_path_.find(path); known != by_path_.end()) return known->second;
    const bool is_selected = selection_.selects(path);
    const bool is_needed_by_mirror = job_.naming == Naming::mirror && is_inside(path, job_.root);
    if (!is_selected && !is_needed_by_mirror) return Include::kNoFile;
    // Through a link to its own folder, a header has endlessly many paths. They must all count as one file.
    for (; files_with_entries_ < files_.size(); ++files_with_entries_)
      by_folder_entry_.emplace(folder_entry(files_[files_with_entries_].source), files_with_entries_);
    if (const auto alias = by_folder_entry_.find(folder_entry(path)); alias != by_folder_entry_.end())
      return alias->second;
    const size_t index = add_file(path);
    files_[index].is_only_copied = !is_selected;
    return index;
  }

  // The files that include the header, directly or through other headers.
  std::unordered_set<size_t> all_includers(const SourceFile& header) const {
    std::unordered_set<size_t> found;
    std::vector<size_t> pending = header.includers;
    while (!pending.empty()) {
      const size_t i = pending.back();
      pending.pop_back();
      if (found.insert(i).second)
        pending.insert(pending.end(), files_[i].includers.begin(), files_[i].includers.end());
    }
    return found;
  }

  // A header that defines CUDA's names for HIP does so for every file that includes it. Those files are
  // translated again, so that they keep such names.
  void inherit_ported_names() {
    std::set<size_t> affected;
    for (const SourceFile& header : files_) {
      const NameSet& ported = header.changes.ported;
      if (ported.empty()) continue;
      for (const size_t i : all_includers(header)) {
        files_[i].inherited_ported.insert(ported.begin(), ported.end());
        if (!files_[i].is_only_copied) affected.insert(i);
      }
    }
    for_each_file(files_, {affected.begin(), affected.end()}, [&](SourceFile& file) {
      const auto is_local = [&](Span path, bool /*is_quoted*/) {
        return std::ranges::binary_search(file.includes, path.begin, {},
                                          [](const Include& include) { return include.path.begin; });
      };
      file.changes = find_changes(file.text, file.source, names_, is_local, file.inherited_ported);
    });
  }

  const Job& job_;
  const Selection& selection_;
  const NameMap names_;
  SourceFiles files_;
  std::unordered_map<std::string, size_t> by_path_;
  // This map is filled on demand, since each entry costs a system call. It has the first
  // `files_with_entries_`.
  std::map<FolderEntry, size_t> by_folder_entry_;
  size_t files_with_entries_ = 0;
};

}  // namespace

SourceFiles read_project(const Job& job, const Selection& selection) {
  return ProjectReader(job, selection).run();
}

// Files differ greatly in size, and parallel_for() would cut the list evenly. So each thread takes the next
// file that is free instead.
void for_each_file(SourceFiles& files, const std::vector<size_t>& indices,
                   FunctionRef<void(SourceFile&)> body) {
  constexpr size_t kMinFilesPerThread = 4;
  const Context context;
  const auto useful_threads =
      static_cast<int64_t>((indices.size() + kMinFilesPerThread - 1) / kMinFilesPerThread);
  const int64_t threads = std::min<int64_t>(context.threads(), useful_threads);
  std::atomic<size_t> next = 0;
  context.parallel_for(threads, Context::kGrain * 64, [&](int64_t /*begin*/, int64_t /*end*/) {
    try {
      for (size_t i = next++; i < indices.size(); i = next++) {
        stop_if_cancelled();
        body(files[indices[i]]);
      }
    } catch (...) {
      next = indices.size();  // This stops the other threads.
      throw;
    }
  });
}

std::vector<size_t> index_range(size_t first, size_t end) {
  std::vector<size_t> indices(end - first);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

}  // namespace taper::detail::hipify
