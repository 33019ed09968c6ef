#include "backends/gpu/codegen/kernel_files.h"

#include <zlib.h>

#include <filesystem>

#include "backends/gpu/codegen/prelude.h"
#include "backends/gpu/device.h"
#include "core/dispatch/profiler_hooks.h"

namespace taper::detail::gpu {
namespace {

// The CRC-32 and the Adler-32 of the bytes, as 16 hexadecimal digits.
std::string checksum(std::string_view bytes) {
  const auto* first = reinterpret_cast<const Bytef*>(bytes.data());
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%08lx%08lx", crc32_z(0, first, bytes.size()),
                adler32_z(1, first, bytes.size()));
  return digits.data();
}

struct KernelExtensions {
  const char* source;
  const char* binary;
};

KernelExtensions extensions_of(Device::Type dialect) {
  if (dialect == Device::Type::cuda) return {"cu", "cubin"};
  if (dialect == Device::Type::hip) return {"hip", "hsaco"};
  return {"cl", "bin"};
}

std::string binary_path(const std::string& directory, Device::Type dialect, const Source& source) {
  return format("{}/{}.{}", directory, stem_of(source), extensions_of(dialect).binary);
}

std::string source_file_text(const Source& source, std::string_view binary) {
  return format("{}// Taper kernel, format 1, binary {}\n", source.text, checksum(binary));
}

// The cache's subdirectory for one kind of device and one compiler, or an empty string if nothing is cached.
std::string cache_directory_for(const Properties& device, const Settings& settings) {
  if (settings.cache_directory.empty() || device.compiler.empty()) return "";
  const std::string identity = join(std::array{device.name, device.architecture, device.compiler}, "\n");
  return format("{}/{}{}", settings.cache_directory, checksum(identity), settings.debug ? "-debug" : "");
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
    if (read_file(source_path(directory, dialect, source), false).text() == source_file_text(source, binary))
      return binary;
  } catch (const Error& error) {
    rethrow_if_interrupted(error);
  }
  return std::nullopt;
}

std::string stem_of(const Source& source) { return source.name + "-" + checksum(source.text); }

std::string source_path(const std::string& directory, Device::Type dialect, const Source& source) {
  return format("{}/{}.{}", directory, stem_of(source), extensions_of(dialect).source);
}

void write_kernel(const std::string& directory, Device::Type dialect, const Source& source,
                  const std::string& binary) {
  std::error_code error;
  std::filesystem::create_directories(directory, error);
  check(!error, "cannot make the directory {}: {}", directory, error.message());
  write_file_atomically(binary_path(directory, dialect, source), binary);
  write_file_atomically(source_path(directory, dialect, source), source_file_text(source, binary));
}

Handle load_or_compile(Driver& driver, Device::Type dialect, const std::string& name, const std::string& body,
                       const Settings& settings) {
  const Span span(profiler::Kind::compilation, "taper::compile_kernel");
  Source source{name, prelude(dialect) + body, ""};
  const std::string cache = cache_directory_for(driver.properties(), settings);
  if (settings.debug) source.debug_path = source_path(cache.empty() ? "." : cache, dialect, source);
  // Kernels that were compiled ahead of time may have no line tables, so debugging skips them.
  for (const std::string& directory : {settings.debug ? "" : settings.kernel_directory, cache}) {
    const std::optional<std::string> stored_binary = read_kernel(directory, dialect, source);
    if (Handle function = stored_binary ? driver.load(name, *stored_binary) : nullptr) {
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
