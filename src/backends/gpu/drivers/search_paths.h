// The folders in which the vendors' libraries are looked for.
#pragma once

#include <string>
#include <vector>

namespace taper::detail::gpu {

struct SearchPaths {
  // These were asked for, so a library in one that does not open is not passed over.
  std::vector<std::string> named = {};
  // Where else it may be. The empty name stands for all that the system's loader knows.
  std::vector<std::string> usual = {""};
};

SearchPaths cuda_places();
SearchPaths rocm_places();

// Python's sys.path and sys.prefix, under which pip and conda put CUDA.
void set_python_folders(std::vector<std::string> path, std::string prefix);

}  // namespace taper::detail::gpu
