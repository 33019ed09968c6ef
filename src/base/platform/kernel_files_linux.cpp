#include "base/platform/kernel_files_linux.h"

#include <cstdio>
#include <cstdlib>
#include <memory>

namespace taper::detail::platform {

std::string read_kernel_file(const std::string& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
  std::string text;
  if (!file) return text;
  for (int c = std::fgetc(file.get()); c != EOF; c = std::fgetc(file.get())) text += static_cast<char>(c);
  return text;
}

int64_t leading_number(std::string_view text) { return std::strtoll(std::string(text).c_str(), nullptr, 10); }

}  // namespace taper::detail::platform
