// The second half of a project's translation: naming the outputs, changing the #includes to match, and
// writing.
#include "hipify/project/project.h"

#include <algorithm>
#include <map>

#include "base/check.h"
#include "hipify/project/files.h"
#include "hipify/project/include_graph.h"
#include "hipify/translate.h"

namespace taper::detail::hipify {
namespace {

// Whether the file's language has `//` comments, so that its output can begin with kGeneratedMarker.
bool can_have_marker(std::string_view path) {
  return is_among(path.substr(path.rfind('.') + 1), "cu cuh c cc cpp cxx h hh hpp hxx inl inc ipp tpp");
}

bool is_translated(const FileResult& file) {
  return file.status != FileResult::generated && file.status != FileResult::failed;
}

class ProjectWriter {
 public:
  ProjectWriter(const Job& job, SourceFiles files) : job_(job), files_(std::move(files)) {}

  ProjectResult run() {
    name_outputs();
    refuse_clashing_outputs();
    find_inputs();
    undo_failed_renames();
    // If a header cannot be written, the files that include it are written again, to include its source
    // instead.
    std::vector<size_t> pending = index_range(0, files_.size());
    while (!pending.empty()) {
      write_files(pending);
      pending = undo_failed_renames();
    }
    drop_warnings_about_own_names();
    for (SourceFile& file : files_) {
      if (is_translated(file))
        file.output = file.status == FileResult::unwritable ? file.source : output_path(file);
      result_.files.push_back(std::move(file));
    }
    return std::move(result_);
  }

 private:
  bool is_mirror() const { return job_.naming == Naming::mirror; }

  std::string hip_path(const SourceFile& file) const {
    return absolute_path(hip_file_path(relative_path(file.source, job_.root), job_.naming), job_.root);
  }

  // The file's new path, moved from below the root to below the output folder.
  std::string output_path(const SourceFile& file) const {
    if (job_.output == job_.root || !is_inside(file.new_path, job_.root)) return file.new_path;
    return absolute_path(relative_path(file.new_path, job_.root), job_.output);
  }

  // In an extension, a file needs an output only if it has changes, or if it includes a header that is
  // renamed.
  void name_outputs() {
    std::vector<size_t> renamed;
    for (size_t i = 0; i < files_.size(); ++i) {
      SourceFile& file = files_[i];
      if (file.status != FileResult::written) continue;
      const std::string path = hip_path(file);
      const bool may_stay =
          job_.naming == Naming::in_place ||
          (job_.naming == Naming::extension && parent_path(path) == parent_path(file.source));
      if (may_stay && file.changes.edits.empty()) {
        file.status = FileResult::unchanged;
      } else {
        file.new_path = path;
        if (file.is_renamed()) renamed.push_back(i);
      }
    }
    while (!renamed.empty()) {
      const SourceFile& header = files_[renamed.back()];
      renamed.pop_back();
      for (const size_t i : header.includers) {
        if (files_[i].status != FileResult::unchanged) continue;
        files_[i].status = FileResult::written;
        files_[i].new_path = hip_path(files_[i]);
        renamed.push_back(i);
      }
    }
  }

  // An output must replace neither a source nor another file's output.
  void refuse_clashing_outputs() {
    std::unordered_map<std::string_view, SourceFile*> by_source;
    if (!is_mirror()) {
      for (SourceFile& file : files_) by_source.emplace(file.source, &file);
    }
    std::unordered_map<std::string_view, const SourceFile*> by_new_path;
    for (SourceFile& file : files_) {
      if (file.status != FileResult::written) continue;
      const auto [earlier, is_first] = by_new_path.emplace(file.new_path, &file);
      const auto found = file.is_renamed() ? by_source.find(file.new_path) : by_source.end();
      SourceFile* const replaced = found == by_source.end() ? nullptr : found->second;
      // An output that cannot have the marker is known only by its name.
      if (replaced && !can_have_marker(file.source)) replaced->status = FileResult::generated;
      const bool replaces_source = replaced && is_translated(*replaced);
      if (is_first && !replaces_source) continue;
      file.status = FileResult::unwritable;
      file.error = format("{}: the translation of {} would replace {}. Rename or ignore one of the two",
                          output_path(file), file.source,
                          is_first ? "this source" : "that of " + earlier->second->source);
    }
  }

  // Through links, an output's path may lead to an input under another name. So inputs are known by their
  // FileId.
  void find_inputs() {
    const auto add = [&](const std::string& path) {
      if (const std::optional<FileId> id = file_id(path)) inputs_.emplace(*id, &path);
    };
    for (const std::string& path : job_.settings_files) add(path);
    for (const SourceFile& file : files_) {
      if (file.status != FileResult::generated) add(file.source);
    }
  }

  // A file whose output cannot be written keeps its old name. Returns the files that include such a file.
  std::vector<size_t> undo_failed_renames() {
    if (is_mirror()) return {};
    std::set<size_t> includers;
    for (SourceFile& file : files_) {
      if (file.status != FileResult::unwritable || !file.is_renamed()) continue;
      file.new_path = file.source;
      includers.insert(file.includers.begin(), file.includers.end());
    }
    return {includers.begin(), includers.end()};
  }

  void write_files(std::vector<size_t> indices) {
    const auto has_no_output = [&](size_t i) {
      return files_[i].status != FileResult::written && files_[i].status != FileResult::current;
    };
    std::erase_if(indices, has_no_output);
    if (job_.writes) make_folders(indices);
    std::erase_if(indices, has_no_output);  // A folder may have failed.
    for_each_file(files_, indices, [&](SourceFile& file) {
      const std::string output = output_path(file);
      record_error(file, FileResult::unwritable, output, [&] { write_file(file, output); });
    });
  }

  void make_folders(const std::vector<size_t>& indices) {
    std::unordered_set<std::string> existing;
    for (const size_t i : indices) {
      const std::string output = output_path(files_[i]);
      const std::string folder = parent_path(output);
      if (existing.contains(folder)) continue;
      record_error(files_[i], FileResult::unwritable, output, [&] {
        make_folder(folder, result_.new_folders);
        existing.insert(folder);
      });
    }
  }

  // The path that an #include must name in the file's output. `written` is the path that it names in the
  // source.
  std::string include_path(const SourceFile& file, const Include& include, std::string_view written) const {
    const SourceFile* header = include.file == Include::kNoFile ? nullptr : &files_[include.file];
    if (job_.naming == Naming::in_place || (job_.naming == Naming::pytorch && !header))
      return std::string(written);
    const auto location = [&](const SourceFile& of) { return is_mirror() ? output_path(of) : of.new_path; };
    const std::string target = header ? location(*header) : include.header.path;
    const bool is_header_renamed = header && header->is_renamed();

    // The folder from which the compiler will look for the header.
    std::string folder = include.header.folder;
    if (folder.empty()) {
      folder = parent_path(location(file));
      if (!is_mirror() && is_header_renamed) {
        // PyTorch writes the path from the source's folder. That is used wherever it leads to the right file.
        std::string as_pytorch = relative_path(target, parent_path(file.source));
        if (absolute_path(as_pytorch, folder) == target) return as_pytorch;
      }
    } else if (is_mirror() && header && is_inside(folder, job_.root)) {
      folder = absolute_path(hip_folder_path(relative_path(folder, job_.root)), job_.output);
    }
    const bool neither_moves =
        !is_mirror() && !is_header_renamed && parent_path(file.new_path) == parent_path(file.source);
    if (neither_moves || absolute_path(with_slashes(without_splices(written)), folder) == target)
      return std::string(written);
    return relative_path(target, folder);
  }

  // The marker, the translator's edits, and the new paths of the project's headers.
  std::vector<Edit> all_edits(const SourceFile& file) const {
    std::vector<Edit> edits;
    if (!is_mirror() && file.is_renamed() && can_have_marker(file.source)) {
      const uint32_t start = text_start(file.text);
      edits.push_back({{start, start}, std::string(kGeneratedMarker) + std::string(line_ending(file.text))});
    }
    edits.insert(edits.end(), file.changes.edits.begin(), file.changes.edits.end());
    for (const Include& include : file.includes) {
      const std::string_view written =
          std::string_view(file.text).substr(include.path.begin, include.path.end - include.path.begin);
      std::string path = include_path(file, include, written);
      if (path == written) continue;
      check(path.find_first_of("\"<>\r\n") == std::string::npos, "an #include cannot name {}", path);
      edits.push_back({include.path, std::move(path)});
    }
    sort_edits(edits);
    return edits;
  }

  void write_file(SourceFile& file, const std::string& output) const {
    const std::vector<Edit> edits = all_edits(file);
    const std::string text = apply_edits(file.text, edits);
    if (job_.diffs) file.diff = unified_diff(file.text, edits, shown_path(file.source), shown_path(output));

    const bool is_in_place = output == file.source;
    const std::optional<FileId> existing = file_id(output);
    const auto input = existing && !is_in_place ? inputs_.find(*existing) : inputs_.end();
    const bool is_other_input = input != inputs_.end();
    if (existing && has_contents(output, text)) {
      file.status = FileResult::current;
      if (job_.writes && !is_other_input && !is_in_place) adopt_output(output, text);
      return;
    }
    if (is_other_input) fail_output_replaces_input(*input->second);
    file.status = FileResult::written;
    file.is_new |= !existing;
    if (!job_.writes) return;

    std::string backup;
    if (is_in_place) {
      backup =
          replace_source(output, text, job_.naming == Naming::in_place || author_of(output) == Author::user);
    } else {
      backup = write_output(output, text);
    }
    // A file may be written twice, and the second time must not forget the first backup.
    if (!backup.empty()) file.backup = std::move(backup);
  }

  // A name that one file uses and another file declares is the project's own, and not an unknown one of
  // CUDA's.
  void drop_warnings_about_own_names() {
    std::unordered_set<std::string_view> declared;
    for (const SourceFile& file : files_)
      declared.insert(file.changes.declared.begin(), file.changes.declared.end());
    for (SourceFile& file : files_) {
      std::erase_if(file.changes.warnings, [&](const Warning& warning) {
        return is_among(warning.kind, "unknown unsupported") && declared.contains(warning.name);
      });
    }
  }

  const Job& job_;
  SourceFiles files_;
  std::map<FileId, const std::string*> inputs_;  // The path of each file that the job reads.
  ProjectResult result_;
};

// Makes the job's paths absolute. If the tree is to be translated in a copy, this makes the copy and moves
// the job's root there. It returns the root's alias, which is whichever of the tree and the output is not the
// root now.
std::string prepare_job(Job& job, std::vector<Backup>& backups) {
  const std::string tree = absolute_path(job.root);
  check(is_folder(tree), "{}: there is no such folder", tree);
  job.root = tree;
  job.output = job.output.empty() ? tree : absolute_path(job.output);
  const bool is_output_the_tree = file_id(job.output) == file_id(tree);
  if (is_output_the_tree && job.naming == Naming::mirror) {
    job.naming = Naming::extension;
    job.output = tree;
  }
  if (job.output != tree && job.naming != Naming::mirror && job.writes) {
    if (!is_output_the_tree) backups = copy_tree(tree, job.output);
    job.root = job.output;
  }
  for (std::vector<std::string>* paths : {&job.folders, &job.files, &job.include_folders}) {
    for (std::string& path : *paths) {
      // A backslash is a separator, unless a file really has one in its name.
      const std::string as_written = absolute_path(path, job.root);
      path = file_id(as_written) ? as_written : absolute_path(with_slashes(path), job.root);
    }
  }
  return job.root == tree ? job.output : tree;
}

void write_single_output(const Job& job, FileResult& file, std::string_view text) {
  const std::optional<FileId> existing = file_id(file.output);
  check(!existing || existing != file_id(file.source),
        "this is the source itself. To replace it and keep a backup, pass --inplace");
  check_is_no_input(file.output, job, {});
  if (has_contents(file.output, text)) {
    file.status = FileResult::current;
    if (job.writes) adopt_output(file.output, text);
    return;
  }
  if (!job.writes) return;
  std::vector<std::string> created;
  make_folder(parent_path(file.output), created);
  file.backup = write_output(file.output, text);
}

}  // namespace

ProjectResult translate_project(Job job) {
  const std::string tree = absolute_path(job.root);
  std::vector<Backup> backups;
  const std::string alias = prepare_job(job, backups);
  const Selection selection(job, alias);
  ProjectResult result = ProjectWriter(job, read_project(job, selection)).run();
  result.backups = std::move(backups);
  for (FileResult& file : result.files) {
    file.original = file.source;
    if (job.root == tree || !is_inside(file.source, job.root)) continue;
    const std::string original = absolute_path(relative_path(file.source, job.root), tree);
    if (is_file(original)) file.original = original;
  }
  return result;
}

std::vector<std::string> list_sources(Job job) {
  job.writes = false;
  std::vector<Backup> no_backups;
  const std::string alias = prepare_job(job, no_backups);
  return Selection(job, alias).sources();
}

FileResult translate_single_file(const Job& job, const std::string& path, std::string_view source,
                                 std::string& translation) {
  FileResult file;
  file.source = absolute_path(path);
  file.original = file.source;
  if (!job.output.empty()) file.output = absolute_path(job.output);
  // A header that lies beside the source is the user's own, even if one of CUDA's has the same name.
  const auto is_local = [&](Span header, bool is_quoted) {
    const std::string_view name = source.substr(header.begin, header.end - header.begin);
    return is_quoted && is_file(format("{}/{}", parent_path(file.source), name));
  };
  const NameMap names(job.options);
  file.changes = with_error_context(path, [&] { return find_changes(source, path, names, is_local); });
  translation = apply_edits(source, file.changes.edits);
  if (job.diffs) {
    file.diff = unified_diff(source, file.changes.edits, shown_path(file.source),
                             shown_path(file.output.empty() ? file.source : file.output));
  }
  if (file.output.empty()) {
    file.status = translation == source ? FileResult::unchanged : FileResult::written;
  } else {
    record_error(file, FileResult::unwritable, job.output,
                 [&] { write_single_output(job, file, translation); });
  }
  return file;
}

}  // namespace taper::detail::hipify
