// How the loader of a plug-in learns what that defines.
#pragma once

#include <string>
#include <vector>

namespace taper::detail {

// While it is set, library::define() adds each operator's name to it.
std::vector<std::string>*& names_defined();

}  // namespace taper::detail
