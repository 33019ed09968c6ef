// The description of a translation of many files, and its results.
#pragma once

#include "base/function_ref.h"
#include "hipify/names/file_names.h"
#include "hipify/project/outputs.h"
#include "hipify/rules/editor.h"

namespace taper::detail::hipify {

struct Job {
  Options options;
  Naming naming = Naming::extension;
  // An output lies at the same place below `output` as its source does below `root`. Unless the naming is
  // `mirror`, the whole tree is first copied to `output`, and the copies are translated there.
  std::string root;
  std::string output;
  // Whether to find sources as PyTorch does, which skips build/ and third_party/.
  bool as_pytorch = false;

  // The paths in the next three may be relative to the root.
  std::vector<std::string> folders;  // These are searched for sources.
  std::vector<std::string> files;    // These are translated whatever the globs say.
  std::vector<std::string> include_folders;
  // With this, no folder is searched. Other files are still translated if an #include leads to them.
  bool only_files = false;
  // Globs. A file must match one of `includes` and none of `ignores`.
  std::vector<std::string> includes{"*"};
  std::vector<std::string> ignores;
  std::vector<std::string> extensions{".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".in", ".hpp"};
  std::vector<std::string> header_extensions{".cuh", ".h", ".hpp"};  // These apply in the include folders.

  // The files that the job was read from, such as the custom map. No output may replace one.
  std::vector<std::string> settings_files;
  bool writes = true;  // Without this, the job only finds out what it would write.
  bool diffs = false;  // Whether to fill in FileResult::diff.
};

struct FileResult {
  enum Status : uint8_t {
    written,     // The output was written, or would be if the job wrote.
    current,     // The output was already up to date.
    unchanged,   // The source needs no output.
    generated,   // The source is itself an output of an earlier run.
    unwritable,  // The output could not be written. `error` says why.
    failed,      // The source could not be read or translated. `error` says why.
  };
  Status status = written;
  std::string source;
  std::string output;    // The file to compile. It is empty if there is none.
  std::string original;  // The file that the source was copied from, or else the source.
  std::string error;
  std::string backup;   // Where the file that the output replaced is kept, if anywhere.
  bool is_new = false;  // Whether no file was at the output's path before.
  Changes changes;
  std::string diff;
};

// The status in the words of PyTorch's hipify, such as "[ok]".
std::string_view to_string(FileResult::Status status);

struct ProjectResult {
  std::vector<FileResult> files;
  std::vector<std::string> new_folders;  // Outermost first.
  std::vector<Backup> backups;           // Of the files that the copy of the tree replaced.
};

// Runs `body`. If that throws an Error, the file gets `status_on_error` and the message, after "subject: ".
void record_error(FileResult& file, FileResult::Status status_on_error, const std::string& subject,
                  FunctionRef<void()> body);

[[noreturn]] void fail_output_replaces_input(const std::string& input);
// Throws if the path leads to a file that the job has read, or to one of its translations.
void check_is_no_input(const std::string& path, const Job& job, const std::vector<FileResult>& files);

}  // namespace taper::detail::hipify
