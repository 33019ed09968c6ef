// Translates the files of a project, and keeps their includes of each other right.
#pragma once

#include "hipify/editor.h"
#include "hipify/files.h"
#include "hipify/paths.h"

namespace taper::detail::hipify {

struct Job {
  Options options;
  Naming naming = Naming::extension;
  // Outputs have the place below `output` that their sources have below `root`. Unless they make a mirror,
  // the tree is first copied there, and translated beside the copies.
  std::string root, output;
  // Whether to find sources as PyTorch does, which passes over build/ and third_party/.
  bool as_pytorch = false;

  std::vector<std::string> folders;  // To search. These and the next two may be relative to the root.
  std::vector<std::string> files;    // To translate, whatever the globs say.
  std::vector<std::string> include_folders;
  bool only_files = false;  // Others are translated only if an #include leads to them.
  std::vector<std::string> includes{"*"}, ignores;
  std::vector<std::string> extensions{".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".in", ".hpp"};
  std::vector<std::string> header_extensions{".cuh", ".h", ".hpp"};  // For the include folders.

  std::vector<std::string> settings_files;  // The custom map and the like, which no output may replace.
  bool writes = true, diffs = false;
};

struct FileResult {
  enum Status : uint8_t {
    written,     // Or would be, if the job does not write.
    current,     // The output was there already.
    unchanged,   // It needs no output.
    generated,   // It is itself an output.
    unwritable,  // This and the next have an error.
    failed,
  };
  Status status = written;
  std::string source, output;  // The second is what to compile, and is empty if there is no such thing.
  std::string original;        // What the source is a copy of, or else the source.
  std::string error;
  std::string backup;   // Where the file that the output replaced was kept.
  bool is_new = false;  // Whether the output's path was free.
  Changes changes;
  std::string diff;
};

// As PyTorch words it.
std::string_view to_string(FileResult::Status status);

struct ProjectResult {
  std::vector<FileResult> files;
  std::vector<std::string> new_folders;  // Outermost first.
  std::vector<Backup> backups;           // Of the files that the copy of the project replaced.
};

// What is wrong with one file goes into its result, and the others are still translated.
ProjectResult translate_project(Job job);
// An Error if the path leads to one of the files that the job has read, or to a translation.
void check_is_no_input(const std::string& path, const Job& job, const std::vector<FileResult>& files);
// The files that it would begin with.
std::vector<std::string> list_sources(Job job);

// One source, whose includes of the user's headers stay as they are. Without a job's `output`, the text goes
// to `text`, and the status says whether it differs from the source.
FileResult translate_alone(const Job& job, const std::string& path, std::string_view source,
                           std::string& text);

}  // namespace taper::detail::hipify
