// How this library was built, beyond its version.
#pragma once

namespace taper::detail {

// Returns the name and version of the C++ compiler.
const char* compiler();

}  // namespace taper::detail
