#include "runtime/loading.h"

#include <taper/embedded.h>

#include "base/optional_parts.h"
#include "formats/pt2/pt2.h"
#include "formats/tensors/tensor_files.h"
#include "runtime/instance.h"
#include "runtime/packing.h"

namespace taper {
namespace detail {
namespace {

Bytes open_program_file(const std::string& path, const LoadOptions& options) {
  return about(path, [&] { return open_data_file(path, options.mmap.value_or(false), options.verify); });
}

Exported read_program_file(const Bytes& bytes, const LoadOptions& options) {
  const bool is_packed = is_packed_file(bytes);
  check(!is_packed || options.model.empty(), "a .taper file holds one program, so `model` must not be given");
  Exported model = is_packed
                       ? if_built<kLoadsTaper>(
                             ".taper files", [&] { return read_packed_file(bytes, optimizer_fingerprint()); })
                       : if_built<kLoadsPt2>(".pt2 archives", [&] { return read_pt2(bytes, options.model); });
  model.approximate_training = options.approximate_training;
  if (!options.precision) return model;
  check(options.precision == DType::float32 || options.precision == DType::bfloat16,
        "the precision must be float32 or bfloat16, not {}", *options.precision);
  const std::optional<DType> wanted = options.precision == DType::float32 ? std::nullopt : options.precision;
  if (std::exchange(model.precision, wanted) != wanted) model.optimized.reset();
  return model;
}

Program load_copy(const void* data, size_t size, const char* name, const LoadOptions& options) {
  Bytes bytes = about(name, [&] {
    check(data && size > 0, "it is empty");
    return Bytes::copy_of({static_cast<const char*>(data), size});
  });
  bytes.verify = true;
  return load_bytes(std::move(bytes), name, options);
}

}  // namespace

void print_warning(const std::string& subject, const std::string& warning) {
  std::string line = format("{}: warning: {}", subject, warning);
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 0x7F; }, '?');
  std::fputs((line + "\n").c_str(), stderr);
}

Exported read_exported(const std::string& path, const LoadOptions& options) {
  const Bytes bytes = open_program_file(path, options);
  return about(path, [&] { return read_program_file(bytes, options); });
}

Program load_bytes(Bytes bytes, const std::string& name, const LoadOptions& options) {
  const Span span(profiler::Kind::compilation, "taper::load");
  bytes.verify = bytes.verify || options.verify;
  Program program = about(name, [&] {
    const ThreadScope turn(checked_threads(options.threads, 0));
    Exported model = read_program_file(bytes, options);
    check_has_checksums(!options.verify || !model.lacks_checksums);
    return Program(std::make_shared<Instance>(std::move(model), name, options));
  });
  for (const std::string& warning : program.warnings()) {
    if (!options.quiet) print_warning(name, warning);
  }
  return program;
}

Program load_in_place(void* data, size_t size, const LoadOptions& options) {
  constexpr const char* kName = "the embedded model";
  if (!options.mmap.value_or(true)) return load_copy(data, size, kName, options);
  return load_bytes({static_cast<std::byte*>(data), static_cast<int64_t>(size), nullptr}, kName, options);
}

}  // namespace detail

Program load(const std::string& path, const LoadOptions& options) {
  const detail::ThreadScope turn(
      detail::about(path, [&] { return detail::checked_threads(options.threads, 0); }));
  return load_bytes(detail::open_program_file(path, options), path, options);
}

Program load_from_memory(const void* data, size_t size, const LoadOptions& options) {
  return detail::load_copy(data, size, "the archive in memory", options);
}

}  // namespace taper
