#include "backends/gpu/codegen/kernel_files.h"

#include <zlib.h>

#include <filesystem>

#include "backends/gpu/codegen/prelude.h"
#include "backends/gpu/device.h"
#include "core/dispatch/profiler_hooks.h"

namespace taper::detail::gpu {
namespace {

std::string checksum(std::string_view bytes) {
  const auto* first = reinterpret_cast<const Bytef*>(bytes.data());
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%08lx%08lx", crc32_z(0, first, bytes.size()),
                adler32_z(1, first, bytes.size()));
  return digits.data();
}

std::string binary_path(const std::string& directory, Device::Type dialect, const Source& source) {
  return format("{}/{}.{}", directory, stem_of(source),
                dialect == Device::Type::cuda  ? "cubin"
                : dialect == Device::Type::hip ? "hsaco"
                                               : "bin");
}

std::string source_file(const Source& source, std::string_view binary) {
  return format("{}// Taper kernel, format 1, binary {}\n", source.text, checksum(binary));
}

}  // namespace

Device::Type dialect_of(const std::string& architecture) {
  check(architecture.starts_with("sm_") || architecture.starts_with("gfx"),
        "the architecture must be like 'sm_90' or 'gfx942', not '{}'", architecture);
  return architecture.starts_with("sm_") ? Device::Type::cuda : Device::Type::hip;
}

std::string compile_for(const Source& source, const std::string& architecture) {
  return (dialect_of(architecture) == Device::Type::cuda ? compile_cuda : compile_hip)(source, architecture);
}

std::optional<std::string> read_kernel(const std::string& directory, Device::Type dialect,
                                       const Source& source) {
  if (directory.empty()) return std::nullopt;
  try {
    std::string binary(read_file(binary_path(directory, dialect, source), false).text());
    if (read_file(source_path(directory, dialect, source), false).text() == source_file(source, binary))
      return binary;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
  }
  return std::nullopt;
}

std::string stem_of(const Source& source) { return source.name + "-" + checksum(source.text); }

std::string source_path(const std::string& directory, Device::Type dialect, const Source& source) {
  return format("{}/{}.{}", directory, stem_of(source),
                dialect == Device::Type::cuda  ? "cu"
                : dialect == Device::Type::hip ? "hip"
                                               : "cl");
}

void write_kernel(const std::string& directory, Device::Type dialect, const Source& source,
                  const std::string& binary) {
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  check(!error, "cannot make the directory {}: {}", directory, error.message());
  write_file_atomically(binary_path(directory, dialect, source), binary);
  write_file_atomically(source_path(directory, dialect, source), source_file(source, binary));
}

Handle obtain_function(Driver& driver, Device::Type dialect, const std::string& name, const std::string& body,
                       const Settings& settings) {
  const Span span(profiler::Kind::compilation, "taper::compile_kernel");
  const Properties& device = driver.properties();
  Source source{name, prelude(dialect) + body, ""};
  const std::string cache =
      settings.cache_directory.empty() || device.compiler.empty()
          ? ""
          : format("{}/{}{}", settings.cache_directory,
                   checksum(join(std::array{device.name, device.architecture, device.compiler}, "\n")),
                   settings.debug ? "-debug" : "");
  if (settings.debug) source.debug_path = source_path(cache.empty() ? "." : cache, dialect, source);
  for (const std::string& directory : {settings.debug ? "" : settings.kernel_directory, cache}) {
    const std::optional<std::string> kept = read_kernel(directory, dialect, source);
    if (Handle function = kept ? driver.load(name, *kept) : nullptr) {
      ++counters.kernels_read;
      return function;
    }
  }
  std::string binary;
  Handle function = driver.build(source, cache.empty() ? nullptr : &binary);
  ++counters.kernels_compiled;
  try {
    if (!cache.empty()) write_kernel(cache, dialect, source, binary);
  } catch (const Error& error) {  // A cache that cannot be written only costs time.
    rethrow_if_interrupted(error);
  }
  return function;
}

}  // namespace taper::detail::gpu
