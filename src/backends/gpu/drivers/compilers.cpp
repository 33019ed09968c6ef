#include "backends/gpu/drivers/compilers.h"

#include <algorithm>
#include <charconv>

#include "backends/gpu/drivers/compiler_api.h"
#include "base/mutex.h"

namespace taper::detail::gpu {
namespace {

constexpr int kNewestCuda = 13, kOldestCuda = 12;

template <class F, class... Arguments>
void call_compiler(const CompilerApi& api, const F& function, Arguments... arguments) {
  const int status = function(arguments...);
  if (status != CompilerApi::kSuccess) fail("{} failed with {}", function.name, api.error_text(status));
}

// hipRTC makes a file of a program's name, so the path is given in the text.
std::string with_path(const Source& source) {
  if (source.debug_path.empty()) return source.text;
  std::string path = source.debug_path;  // NVRTC's assembler takes no escapes.
  std::ranges::replace_if(
      path, [](char letter) { return letter == '"' || letter == '\\' || letter == '\n'; }, '?');
  return format("#line 1 \"{}\"\n", path) + source.text;
}

std::string run_compiler(const CompilerApi& api, const Source& source, const std::string& target) {
  const std::string text = with_path(source);
  const std::string file = source.name + api.either(".cu", ".hip");
  Handle program = nullptr;
  call_compiler(api, api.create, &program, text.c_str(), file.c_str(), 0, nullptr, nullptr);
  const auto destroy = [&api](Handle made) { api.destroy(&made); };
  const std::unique_ptr<void, decltype(destroy)> owner(program, destroy);
  const auto output = [&](const auto& get_size, const auto& get) {
    size_t size = 0;
    call_compiler(api, get_size, program, &size);
    std::string bytes(size, '\0');
    if (size > 0) call_compiler(api, get, program, bytes.data());
    return bytes;
  };

  const std::string architecture = api.either("--gpu-architecture=", "--offload-arch=") + target;
  const char* const no_contraction = api.either("--fmad=false", "-ffp-contract=off");  // See prelude.cpp.
  std::vector options{architecture.c_str(), "-std=c++17", "-w", no_contraction};
  if (!source.debug_path.empty()) options.push_back(api.either("--generate-line-info", "-gline-tables-only"));
  const int status = api.compile(program, static_cast<int>(options.size()), options.data());
  if (status != CompilerApi::kSuccess) {
    const std::string log = output(api.log_size, api.log);
    fail("the kernel {} does not compile for {} ({}):\n{}", source.name, target, api.error_text(status),
         log.substr(0, log.find('\0')));
  }
  return target.starts_with("compute_") ? output(api.ptx_size, api.ptx) : output(api.binary_size, api.binary);
}

struct Nvrtc {
  explicit Nvrtc(int cuda_version)
      : api{{false, Library({format("libnvrtc.so.{}", cuda_version)}, cuda_places())}} {
    if (!api.library.is_open()) return;
    int major = 0;
    int minor = 0;
    int count = 0;
    call_compiler(api, api.version, &major, &minor);
    name = format("NVRTC {}.{}", major, minor);
    // NVRTC opens this by its name alone, which fails where the loader does not know the folder.
    const Library builtins({format("libnvrtc-builtins.so.{}.{}", major, minor)}, api.library.beside());
    call_compiler(api, api.architecture_count, &count);
    capabilities.resize(count);
    call_compiler(api, api.architectures, capabilities.data());
    std::ranges::sort(capabilities);
  }

  bool knows(int capability) const { return std::ranges::binary_search(capabilities, capability); }

  CompilerApi api;
  std::string name;
  std::vector<int> capabilities;
};

// A driver cannot load what a later major version made, and each version drops old devices. So this is the
// newest up to that one which knows the device, or else the newest.
const Nvrtc& nvrtc_for(int capability, int cuda_version) {
  static constinit Mutex mutex;
  static constinit std::array<const Nvrtc*, kNewestCuda + 1> opened{};
  const std::lock_guard lock(mutex);
  const Nvrtc* best = nullptr;
  for (int version = std::clamp(cuda_version, kOldestCuda, kNewestCuda); version >= kOldestCuda; --version) {
    if (!opened[version]) opened[version] = new Nvrtc(version);
    const Nvrtc& found = *opened[version];
    if (found.knows(capability)) return found;
    if (!best || (best->name.empty() && !found.name.empty())) best = &found;
  }
  return *best;
}

[[noreturn]] void refuse_architecture(const Nvrtc& nvrtc, const std::string& architecture) {
  nvrtc.api.library.require(
      "Install NVRTC with pip, conda or the CUDA toolkit, or set CUDA_HOME to its folder");
  fail("{} does not know the architecture '{}'. It knows sm_{}", nvrtc.name, architecture,
       join(nvrtc.capabilities, ", sm_"));
}

struct Hiprtc {
  static SearchPaths places() {
    hip_runtime_library().require(kInstallRocm);
    check_room_for_rocm();
    return hip_runtime_library().beside();
  }

  Hiprtc() {
    api.library.require(kInstallRocm);
    const CodeObjectApi manager{Library({"libamd_comgr.so.3", "libamd_comgr.so.2"}, api.library.beside())};
    manager.library.require(kInstallRocm);
    size_t count = 0;
    check(manager.architecture_count(&count) == CodeObjectApi::kSuccess, "hipRTC lists no architectures");
    for (size_t i = 0; i < count; ++i) {
      const char* triple = nullptr;  // As in amdgcn-amd-amdhsa--gfx90a. A family ends in -generic.
      if (manager.architecture(i, &triple) != CodeObjectApi::kSuccess) continue;
      const std::string_view last = std::string_view(triple).substr(std::string_view(triple).rfind('-') + 1);
      if (last.starts_with("gfx")) architectures.emplace_back(last);
    }
  }

  // Early in ROCm 5 it was a part of the runtime.
  CompilerApi api{
    {true, Library({"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5", "libamdhip64.so.5"}, places())}};
  std::vector<std::string> architectures;
};

}  // namespace

const Library& hip_runtime_library() {
  static const auto& library =
      *new Library({"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}, rocm_places());
  return library;
}

std::string nvrtc_name(int capability, int cuda_version) { return nvrtc_for(capability, cuda_version).name; }

std::string compile_for_cuda_device(const Source& source, int capability, int cuda_version) {
  const Nvrtc& nvrtc = nvrtc_for(capability, cuda_version);
  if (nvrtc.knows(capability)) return run_compiler(nvrtc.api, source, format("sm_{}", capability));
  const auto later = std::ranges::upper_bound(nvrtc.capabilities, capability);
  if (later == nvrtc.capabilities.begin()) refuse_architecture(nvrtc, format("sm_{}", capability));
  return run_compiler(nvrtc.api, source, format("compute_{}", later[-1]));
}

std::string compile_cuda(const Source& source, const std::string& architecture) {
  int capability = 0;  // NVRTC judges what follows the number, as in sm_90a.
  if (architecture.starts_with("sm_"))
    std::from_chars(architecture.data() + 3, architecture.data() + architecture.size(), capability);
  const Nvrtc& nvrtc = nvrtc_for(capability, kNewestCuda);
  if (!nvrtc.knows(capability)) refuse_architecture(nvrtc, architecture);
  return run_compiler(nvrtc.api, source, architecture);
}

std::string compile_hip(const Source& source, const std::string& architecture) {
  static const auto& hiprtc = *new Hiprtc;
  // Any other name crashes it, and so does a feature such as :xnack+ that the device lacks.
  check(std::ranges::count(hiprtc.architectures, architecture) > 0,
        "hipRTC does not know the architecture '{}'. It knows {}", architecture, join(hiprtc.architectures));
  return run_compiler(hiprtc.api, source, architecture);
}

}  // namespace taper::detail::gpu
