// Opening a shared library while the process runs.
#pragma once

namespace taper::detail {

// What dlopen() gives. In an executable from taper_add_executable(), always null.
void* open_shared_library(const char* name);

}  // namespace taper::detail
