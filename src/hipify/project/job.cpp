#include "hipify/project/job.h"

#include "base/check.h"
#include "hipify/project/files.h"
#include "hipify/project/paths.h"

namespace taper::detail::hipify {

std::string_view to_string(FileResult::Status status) {
  constexpr std::string_view kWords[] = {"[ok]",
                                         "[skipped, already hipified]",
                                         "[skipped, no changes]",
                                         "[ignored, input is hipified output]",
                                         "[skipped, no permissions]",
                                         "[failed]"};
  return kWords[status];
}

void record_error(FileResult& file, FileResult::Status status_on_error, const std::string& subject,
                  FunctionRef<void()> body) {
  try {
    with_error_context(subject, body);
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
    file.status = status_on_error;
    file.error = error.what();
  }
}

void fail_output_replaces_input(const std::string& input) {
  fail("this output would replace the input {}. Choose another output", shown_path(input));
}

void check_is_no_input(const std::string& path, const Job& job, const std::vector<FileResult>& files) {
  const std::optional<FileId> output = file_id(path);
  if (!output) return;
  const auto check_differs = [&](const std::string& input) {
    if (file_id(input) == output) fail_output_replaces_input(input);
  };
  for (const std::string& input : job.settings_files) check_differs(input);
  for (const FileResult& file : files) {
    check_differs(file.original);
    check_differs(file.source);
    check_differs(file.output);
  }
}

}  // namespace taper::detail::hipify
