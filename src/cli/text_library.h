// Calling the text library from a command, in a build that may leave that library out.
#pragma once

#include <taper/text.h>

#include "base/optional_parts.h"

namespace taper::cli {

// Runs `body`, which may call the text library. In a build without that library it throws, and nothing refers
// to the functions that `body` calls. That holds only for the lambda itself and for inline functions.
template <class Body>
auto with_text_library(Body body) {
  return detail::if_built<TAPER_HAS_TEXT>("the text library. Build it with -DTAPER_TEXT=ON", body);
}

}  // namespace taper::cli
