// The files that a profile becomes. Each appears whole or not at all.
#pragma once

#include "base/file.h"
#include "profiler/session.h"
#include "profiler/summary.h"

namespace taper::detail::profiling {

// Kineto's JSON, of the latest cycle, with the summary under the key "taper". A name that ends in .gz is
// compressed.
void write_trace(Session& session, const Summary& summary, AtomicFile& file);
// Whether the trace has such an entry of its own.
bool is_own_key(std::string_view key);

void write_page(const Timeline& timeline, const Summary& summary, const Comparison* comparison,
                AtomicFile& file);

// The same with their summaries made here.
void export_trace(Session& session, const std::string& path);
void export_page(Session& session, const std::string& path);

}  // namespace taper::detail::profiling
