#include "backends/gpu/faults.h"

#include "backends/gpu/device.h"
#include "base/scoped.h"

namespace taper::detail::gpu {
namespace {

using Words = std::array<int64_t, 4>;

constinit Mutex kinds_mutex;
// A fault's code is its index in this list plus 1. The list only grows.
auto& fault_kinds = *new std::vector<std::pair<Error::Kind, const char*>>;

thread_local std::vector<std::pair<Device, Tensor>> fault_words;
constinit thread_local bool is_in_a_call = false;

std::pair<Error::Kind, const char*> fault_kind(int64_t code) {
  const std::lock_guard lock(kinds_mutex);
  return fault_kinds.at(code - 1);
}

void clear(const Tensor& words) {
  Gpu& gpu = gpu_of(words.device());
  const Words zeros{};
  gpu.driver().upload(gpu.current_queue()->stream, address(words), reinterpret_cast<const std::byte*>(&zeros),
                      sizeof zeros);
  gpu.driver().synchronize(gpu.current_queue()->stream);
}

const Tensor& words_of(Device device) {
  for (const auto& [owner, words] : fault_words) {
    if (owner == device) return words;
  }
  const Tensor words = allocate({{std::tuple_size_v<Words>}, DType::int64}, device);
  clear(words);
  return fault_words.emplace_back(device, words).second;
}

}  // namespace

int64_t fault_code(Error::Kind kind, const char* pattern) {
  const std::lock_guard lock(kinds_mutex);
  const auto found = std::ranges::find(fault_kinds, std::pair(kind, pattern)) - fault_kinds.begin();
  if (found == std::ssize(fault_kinds)) fault_kinds.emplace_back(kind, pattern);
  return found + 1;
}

std::vector<Device>& expected_faults() {
  thread_local std::vector<Device> devices;
  return devices;
}

const Tensor& expect_fault(Device device) {
  if (std::ranges::count(expected_faults(), device) == 0) expected_faults().push_back(device);
  return words_of(device);
}

std::byte* fault_address(Device device) { return address(words_of(device)); }

void raise_faults() {
  while (!expected_faults().empty()) {
    const Tensor& on_device = words_of(expected_faults().back());
    expected_faults().pop_back();
    Gpu& gpu = gpu_of(on_device.device());
    Words words{};
    gpu.driver().download(gpu.current_queue()->stream, reinterpret_cast<std::byte*>(&words),
                          address(on_device), sizeof words);
    if (words[0] == 0) continue;
    clear(on_device);
    const auto [kind, pattern] = fault_kind(words[0]);
    raise(kind, pattern, {words[1], words[2], words[3]});
  }
}

void with_faults_raised(FunctionRef<void()> call) {
  if (is_in_a_call) return call();
  const Scoped inside(is_in_a_call, true);
  try {
    call();
  } catch (const Error&) {
    raise_faults();  // A fault happened before this error, and may be its cause.
    throw;
  }
  if (!expected_faults().empty() && !settings()->defer_errors) raise_faults();
}

}  // namespace taper::detail::gpu
