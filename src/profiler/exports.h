// Writes a profile as a Chrome trace or as an HTML page. Each file is written atomically.
#pragma once

#include "base/file.h"
#include "profiler/report/summary.h"
#include "profiler/session.h"

namespace taper::detail::profiling {

// Writes the latest cycle in Kineto's JSON format, with the summary under the key "taper". A file whose name
// ends in .gz is compressed.
void write_trace(Session& session, const Summary& summary, AtomicFile& file);
// Whether the trace itself uses this top-level key, so that metadata may not.
bool is_reserved_key(std::string_view key);

// Writes a self-contained HTML page. `comparison` may be null.
void write_page(const Timeline& timeline, const Summary& summary, const Comparison* comparison,
                AtomicFile& file);

// Like write_trace() and write_page(), but these make the summary and open the file themselves.
void export_trace(Session& session, const std::string& path);
void export_page(Session& session, const std::string& path);

}  // namespace taper::detail::profiling
