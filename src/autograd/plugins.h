// How library::load() learns which operators a plug-in defines.
#pragma once

#include <string>
#include <vector>

namespace taper::detail {

// While this thread's pointer is set, library::define() appends each operator's name to the list.
std::vector<std::string>*& names_defined();

}  // namespace taper::detail
