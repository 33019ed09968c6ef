// Limits on what a file or a graph may ask for. They hold for the whole process.
#pragma once

#include <cstdint>

namespace taper {

enum class Limit : uint8_t {
  entries,           // In a zip archive.
  unpacked_bytes,    // Of all the compressed entries of one archive.
  json_depth,        // Of lists and objects.
  nesting,           // Of graphs, of arguments and results, and of a .pt file's containers.
  pickle_objects,    // In one pickle.
  pickle_values,     // The same, with a shared object counted each time that it appears.
  rank,              // Dimensions of a tensor.
  allocation_bytes,  // Of one tensor or arena.
  memory_bytes,      // Of all that are alive, without mapped files and the caller's buffers.
};

// The defaults may be changed by the environment: TAPER_LIMITS=entries=1000,memory_bytes=2000000000
int64_t get_limit(Limit limit);
void set_limit(Limit limit, int64_t value);

}  // namespace taper
