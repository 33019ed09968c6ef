// Keeping the C library's heap near the size of what is in use, in a process that runs for long. Only the
// command has this part, since the heap's settings belong to the host of a library.
#pragma once

namespace taper::detail::platform {

// By default, each of the heap's arenas comes to keep as much free memory as the largest block that any
// thread has freed. After this call, it keeps little.
void limit_free_heap();

// Gives the free pages between the heap's blocks back to the system.
void trim_heap();

}  // namespace taper::detail::platform
