// The .taper format, which program.fbs describes.
#pragma once

#include "graph/exported.h"

namespace taper::detail {

inline constexpr uint32_t kPackedFileVersion = 2;

// An optimized graph, and the weights that need not be stored beside it.
struct OptimizedForFile {
  std::optional<Graph> graph;
  std::vector<Tiling> tilings;
  std::string fingerprint;  // Of the optimizer and the kernels that the graph is for.
};

inline bool is_packed_file(const Bytes& bytes) {
  return bytes.size >= 8 && bytes.text().substr(4, 4) == "TAPR";
}

// It takes the optimized graph only if that has this fingerprint.
Exported read_packed_file(const Bytes& bytes, const std::string& fingerprint);
void write_packed_file(const Exported& model, const OptimizedForFile& optimized, AtomicFile& file);

// Where the FlatBuffer ends and its checksum begins, if the file can tell.
std::optional<int64_t> packed_header_size(const Bytes& bytes);

}  // namespace taper::detail
