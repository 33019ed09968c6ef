#include "backends/gpu/fallback.h"

#include "backends/gpu/codegen/kernels/table.h"

namespace taper::detail::gpu {
namespace {

constinit Mutex fallbacks_mutex;
auto& fallbacks = *new std::map<std::string, int64_t>;

// Returns how many times the operator has now fallen back.
int64_t count_fallback(const Op& op) {
  const std::lock_guard lock(fallbacks_mutex);
  return ++fallbacks[std::string(op.name)];
}

void announce(const Op& op, Device device) {
  check(settings()->allow_fallback, "{} has no kernel for these arguments on {}, and allow_fallback is off",
        op.name, device);
  if (count_fallback(op) > 1) return;
  warn(format("{} has no kernel for these arguments on {}, so it runs on the CPU", op.name, device));
}

}  // namespace

constinit std::atomic<void (*)(const std::string&)> warning_handler{nullptr};

void warn(const std::string& warning) {
  if (const auto handler = warning_handler.load())
    handler(warning);
  else
    std::fprintf(stderr, "warning: %s\n", warning.c_str());
}

TensorList run_on_cpu(const Op& op, std::span<const Value> arguments, Device device,
                      FunctionRef<TensorList(const Values&)> kernel) {
  note_host_work();
  announce(op, device);
  const DispatchGuard on_the_cpu(dispatch_state().on_device(Device()));
  Values copies(arguments.begin(), arguments.end());
  std::vector<std::pair<Tensor, Tensor>> written;  // Each argument that the kernel writes, with its copy.
  for (size_t i = 0; i < copies.size(); ++i) {
    if (copies[i].is<Device>()) copies[i] = Device();
    for_tensors(copies[i], [&](Tensor& t) {
      const Tensor original = std::exchange(t, moved(t, Device()));
      if (op.parameters[i].written && !is_same(original, t)) written.emplace_back(original, t);
    });
  }
  TensorList results = kernel(copies);
  for (const auto& [original, copy] : written) {
    const Write write = begin_write(original);
    copy_elements(original, copy);
  }
  // An in-place operator must return the original argument, and not a copy of its copy.
  for (Tensor& result : results) {
    const auto is_copy = [&](const auto& pair) { return result.defined() && is_same(pair.second, result); };
    const auto same = std::ranges::find_if(written, is_copy);
    result = same != written.end() ? same->first : moved(result, device);
  }
  return results;
}

std::map<std::string, int64_t> fallback_counts() {
  const std::lock_guard lock(fallbacks_mutex);
  return fallbacks;
}

}  // namespace taper::detail::gpu
