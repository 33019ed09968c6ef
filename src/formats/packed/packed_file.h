// The .taper format, which program.fbs describes.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

inline constexpr uint32_t kPackedFileVersion = 2;
inline constexpr int64_t kPackedDataAlignment = 4096;  // The data starts on a page, so that it can be mapped.
inline constexpr int64_t kPackedBlobAlignment = 64;

// An optimized graph, and the weights that it holds in packed form, which the file need not store a second
// time.
struct OptimizedForFile {
  std::optional<Graph> graph;
  std::vector<Tiling> tilings;
  std::string fingerprint;  // Of the optimizer and the kernels that the graph is for.
};

inline bool is_packed_file(const Bytes& bytes) {
  return bytes.size >= 8 && bytes.text().substr(4, 4) == "TAPR";
}

// The file's optimized graph is read only if the file has this fingerprint.
Exported read_packed_file(const Bytes& bytes, const std::string& fingerprint);
void write_packed_file(const Exported& model, const OptimizedForFile& optimized, AtomicFile& file);

// Returns the size of the FlatBuffer, which its checksum follows. Returns nothing if the tables are damaged.
std::optional<int64_t> packed_header_size(const Bytes& bytes);

}  // namespace taper::detail
