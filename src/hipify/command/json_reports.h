// The two JSON documents that `taper hipify` writes.
#pragma once

#include "hipify/project/job.h"

namespace taper::detail::hipify {

// The porting report that --json prints.
std::string report_json(const std::vector<FileResult>& files);

// Writes the output and the status of each source to `path`, in the form of hipify_torch's dump file. Returns
// the backup of the file that was there, if that needed one.
std::vector<Backup> write_dump_file(const std::string& path, const Job& job,
                                    const std::vector<FileResult>& files);

}  // namespace taper::detail::hipify
