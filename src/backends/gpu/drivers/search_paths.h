// The folders in which Taper looks for the vendors' libraries.
#pragma once

#include <string>
#include <vector>

namespace taper::detail::gpu {

struct SearchPaths {
  // Folders that were asked for, as with CUDA_HOME. If one holds a library that fails to load, the search
  // reports that error and does not go on to the defaults.
  std::vector<std::string> requested = {};
  // The other folders to try. An empty string stands for the system loader's own search.
  std::vector<std::string> defaults = {""};
};

SearchPaths cuda_search_paths();
SearchPaths rocm_search_paths();

// Records Python's sys.path and sys.prefix, under which pip and conda install CUDA's libraries.
void set_python_folders(std::vector<std::string> path, std::string prefix);

}  // namespace taper::detail::gpu
