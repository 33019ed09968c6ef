// Reading the small text files that Linux offers under /proc and /sys.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace taper::detail::platform {

// Reads a file that the kernel formats as one record, such as /proc/self/status. It returns an empty string
// if the file cannot be read. These files report a size of 0, so read_file() cannot read them.
std::string read_kernel_file(const std::string& path);

// The integer that `text` starts with, after any white space. A word such as "max" gives 0.
int64_t leading_number(std::string_view text);

}  // namespace taper::detail::platform
