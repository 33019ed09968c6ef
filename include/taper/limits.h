// Limits on what a file or a graph may ask for. They hold for the whole process.
#pragma once

#include <cstdint>

namespace taper {

// The limits that can be changed.
enum class Limit : uint8_t {
  entries,           // The entries in a zip archive.
  unpacked_bytes,    // The unpacked size of all compressed entries of one archive.
  json_depth,        // The nesting of JSON lists and objects.
  nesting,           // The nesting of graphs, of arguments and results, and of a .pt file's containers.
  pickle_objects,    // The objects in one pickle.
  pickle_values,     // The objects in one pickle, counting a shared object each time that it appears.
  rank,              // The dimensions of a tensor.
  allocation_bytes,  // The size of one tensor or arena.
  memory_bytes,      // The size of all live allocations, without mapped files and the caller's buffers.
};

// Returns a limit. The environment can change the defaults, as in
// `TAPER_LIMITS=entries=1000,memory_bytes=2000000000`.
int64_t get_limit(Limit limit);

// Changes a limit.
void set_limit(Limit limit, int64_t value);

}  // namespace taper
