#include "base/platform/kernel_files_linux.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/platform/file_descriptor_posix.h"

namespace taper::detail::platform {

std::string read_kernel_file(const std::string& path) {
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> buffer;
  // A file of one record fills the buffer unless it has ended, so a short read saves the monitor another
  // call.
  for (bool has_more = file.is_open(); has_more;) {
    const auto size =
        static_cast<size_t>(std::max<ssize_t>(read(file.get(), buffer.data(), buffer.size()), 0));
    text.append(buffer.data(), size);
    has_more = size == buffer.size();
  }
  return text;
}

int64_t leading_number(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n"), text.size()));
  int64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

}  // namespace taper::detail::platform
