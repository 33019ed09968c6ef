// How this library was built, beyond its version.
#pragma once

namespace taper::detail {

const char* compiler();

}  // namespace taper::detail
