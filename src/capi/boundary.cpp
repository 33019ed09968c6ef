// Error reporting and handles for the C API, and its functions for settings.
#include "capi/boundary.h"

#include <taper/autograd.h>
#include <taper/cancel.h>
#include <taper/settings.h>

#include <cstring>

#include "base/floats.h"
#include "base/limits.h"
#include "base/numbers.h"
#include "base/platform/threads.h"

namespace taper::detail::capi {
namespace {

// The message is in a plain array, so that running out of memory can be reported too.
constinit thread_local std::array<char, 4096> last_error{};
using Callback = int (*)(void*);
constinit thread_local Callback cancel_callback = nullptr;
constinit thread_local void* cancel_data = nullptr;

taper_status report(taper_status status, std::string_view message) {
  size_t length = std::min(message.size(), last_error.size() - 1);
  while (length > 0 && length < message.size() && (message[length] & 0xC0) == 0x80)
    --length;  // A UTF-8 character must not be cut in two.
  *std::copy_n(message.data(), length, last_error.data()) = '\0';
  return status;
}

taper_status run_reporting(FunctionRef<void()> body) {
  static_assert(TAPER_ERROR + static_cast<int>(Error::Kind::cancelled) == TAPER_CANCELLED);
  try {
    std::optional<CancelGuard> guard;
    if (cancel_callback) guard.emplace([] { return cancel_callback(cancel_data) != 0; });
    body();
    return TAPER_OK;
  } catch (const Error& error) {
    return report(TAPER_ERROR + static_cast<int>(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return report(TAPER_OUT_OF_MEMORY, "out of memory");
  } catch (const std::length_error&) {
    return report(TAPER_OUT_OF_MEMORY, "out of memory: a list is too long");
  } catch (const std::exception& error) {
    return report(TAPER_ERROR, error.what());
  } catch (...) {
    return report(TAPER_ERROR, "a callback threw an exception");
  }
}

}  // namespace

taper_status guarded(FunctionRef<void()> body) noexcept {
  const DefaultFloats floats;
  const platform::ThreadCancellationBlocked no_unwinding;
  return run_reporting(body);
}

void check_flags(uint64_t flags, uint64_t known) {
  check((flags & ~known) == 0, "flags {} are unknown to Taper {}", flags & ~known, version());
}

void check_options_size(const void* options, size_t size, size_t known_size, const char* type) {
  check(size >= known_size && size <= 4096, "the options' size is {}. Set it to sizeof({})", size, type);
  const auto* bytes = static_cast<const char*>(options);
  check(std::all_of(bytes + known_size, bytes + size, std::logical_not()),
        "the options set a field that is unknown to Taper {}", version());
}

LoadOptions to_load_options(const taper_load_options* options) {
  if (!options) return {};
  check_options_size(options, options->size, sizeof *options, "taper_load_options");
  check_flags(options->flags, TAPER_LOAD_UNOPTIMIZED | TAPER_LOAD_NO_MMAP | TAPER_LOAD_VERIFY |
                                  TAPER_LOAD_BFLOAT16 | TAPER_LOAD_MMAP | TAPER_LOAD_APPROXIMATE_TRAINING |
                                  TAPER_LOAD_QUIET | TAPER_LOAD_TRAINABLE);
  const auto has = [&](uint32_t flag) { return (options->flags & flag) != 0; };
  check(!has(TAPER_LOAD_MMAP) || !has(TAPER_LOAD_NO_MMAP), "the flags ask both to map the file and not to");
  return {.model = options->model ? options->model : "",
          .optimize = !has(TAPER_LOAD_UNOPTIMIZED),
          .mmap = has(TAPER_LOAD_MMAP),
          .verify = has(TAPER_LOAD_VERIFY),
          .threads = options->threads,
          .precision = has(TAPER_LOAD_BFLOAT16) ? std::optional(DType::bfloat16) : std::nullopt,
          .approximate_training = has(TAPER_LOAD_APPROXIMATE_TRAINING),
          .quiet = has(TAPER_LOAD_QUIET),
          .trainable = has(TAPER_LOAD_TRAINABLE)};
}

DType to_dtype(int64_t code) {
  static_assert(static_cast<int>(DType::float32) == TAPER_FLOAT32 && kDTypeCount == TAPER_COMPLEX128 + 1);
  if (code < 0 || code >= kDTypeCount) fail_type("{} is not a taper_dtype", code);
  return static_cast<DType>(code);
}

taper_tensor* to_handle(const Tensor& tensor) noexcept {
  if (!tensor.defined()) return nullptr;
  ++tensor.impl_().references;
  return reinterpret_cast<taper_tensor*>(&tensor.impl_());
}

Tensor from_handle(const taper_tensor* handle) noexcept {
  auto* impl = reinterpret_cast<TensorImpl*>(const_cast<taper_tensor*>(handle));
  if (impl) ++impl->references;
  return Tensor::adopt_(impl);
}

TensorList from_handles(taper_tensor* const* handles, size_t count, const char* name) {
  TensorList tensors;
  tensors.reserve(count);
  for (const taper_tensor* handle : given(handles, count, name)) tensors.push_back(from_handle(handle));
  return tensors;
}

void return_dense(TensorList tensors, std::span<taper_tensor*> slots) {
  for (Tensor& t : tensors) {
    if (t.defined() && !t.is_contiguous()) t = t.contiguous();
  }
  std::ranges::transform(tensors, slots.begin(), to_handle);
}

}  // namespace taper::detail::capi

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

const char* taper_last_error() { return last_error.data(); }

const char* taper_version() { return version(); }

taper_status taper_get_num_threads(int32_t* count) {
  return guarded([&] { *given(count, "count") = get_num_threads(); });
}

taper_status taper_set_num_threads(int32_t count) {
  return guarded([&] { set_num_threads(count); });
}

taper_status taper_get_limit(const char* name, int64_t* value) {
  return guarded([&] { *given(value, "value") = get_limit(find_limit(given(name, "name"))); });
}

taper_status taper_set_limit(const char* name, int64_t value) {
  return guarded([&] { set_limit(find_limit(given(name, "name")), value); });
}

taper_status taper_manual_seed(uint64_t seed) {
  return guarded([&] { manual_seed(seed); });
}

void taper_set_cancel_callback(int (*should_stop)(void*), void* data) {
  cancel_callback = should_stop;
  cancel_data = data;
}

int32_t taper_set_grad_enabled(int32_t enabled) {
  const bool before = is_grad_enabled();
  set_grad_enabled(enabled != 0);
  return before;
}
