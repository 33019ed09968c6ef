// Translates the files of a project, and keeps their #includes of each other right when files are renamed.
#pragma once

#include "hipify/project/job.h"

namespace taper::detail::hipify {

// A problem with one file goes into that file's result, and the other files are still translated.
ProjectResult translate_project(Job job);

// The files that translate_project() would begin with.
std::vector<std::string> list_sources(Job job);

// Translates one source without following its #includes. `job.output` is a file and not a folder. If it is
// empty, nothing is written and the status says whether the translation differs from the source. In either
// case, `translation` receives the text.
FileResult translate_single_file(const Job& job, const std::string& path, std::string_view source,
                                 std::string& translation);

}  // namespace taper::detail::hipify
