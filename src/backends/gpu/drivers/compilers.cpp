#include "backends/gpu/drivers/compilers.h"

#include <algorithm>
#include <charconv>
#include <iterator>

#include "backends/gpu/drivers/compiler_api.h"
#include "base/mutex.h"

namespace taper::detail::gpu {
namespace {

// The major versions of CUDA whose NVRTC Taper can use.
constexpr int kOldestCuda = 12;
constexpr int kNewestCuda = 13;

template <class F, class... Arguments>
void call_compiler(const CompilerApi& api, const F& function, Arguments... arguments) {
  const int status = function(arguments...);
  if (status != CompilerApi::kSuccess) fail("{} failed with {}", function.name, api.error_text(status));
}

// Returns the source with a #line directive that names its file for a debugger. The path cannot be given as
// the program's name, because hipRTC creates a file of that name.
std::string text_with_debug_path(const Source& source) {
  if (source.debug_path.empty()) return source.text;
  // NVRTC's assembler does not understand escapes, so characters that would need one are replaced.
  std::string path = source.debug_path;
  std::ranges::replace_if(
      path, [](char letter) { return letter == '"' || letter == '\\' || letter == '\n'; }, '?');
  return format("#line 1 \"{}\"\n", path) + source.text;
}

// Returns the binary for a target such as "sm_90" or "gfx942", or PTX for one such as "compute_90".
std::string run_compiler(const CompilerApi& api, const Source& source, const std::string& target) {
  const std::string text = text_with_debug_path(source);
  const std::string file = source.name + api.either(".cu", ".hip");
  Handle program = nullptr;
  call_compiler(api, api.create_program, &program, text.c_str(), file.c_str(), 0, nullptr, nullptr);
  const auto destroy = [&api](Handle handle) { api.destroy_program(&handle); };
  const std::unique_ptr<void, decltype(destroy)> owner(program, destroy);
  const auto read_output = [&](const auto& get_size, const auto& get) {
    size_t size = 0;
    call_compiler(api, get_size, program, &size);
    std::string bytes(size, '\0');
    if (size > 0) call_compiler(api, get, program, bytes.data());
    return bytes;
  };

  const std::string architecture = api.either("--gpu-architecture=", "--offload-arch=") + target;
  // prelude.cpp explains why the compiler must not fuse multiplications and additions.
  const char* const no_contraction = api.either("--fmad=false", "-ffp-contract=off");
  std::vector options{architecture.c_str(), "-std=c++17", "-w", no_contraction};
  if (!source.debug_path.empty()) options.push_back(api.either("--generate-line-info", "-gline-tables-only"));
  const int status = api.compile(program, static_cast<int>(options.size()), options.data());
  if (status != CompilerApi::kSuccess) {
    const std::string log = read_output(api.log_size, api.log);
    fail("the kernel {} does not compile for {} ({}):\n{}", source.name, target, api.error_text(status),
         log.substr(0, log.find('\0')));
  }
  return target.starts_with("compute_") ? read_output(api.ptx_size, api.ptx)
                                        : read_output(api.binary_size, api.binary);
}

// One major version of NVRTC. If that version is not installed, its name and capabilities are empty.
struct Nvrtc {
  explicit Nvrtc(int cuda_version)
      : api{{false, Library({format("libnvrtc.so.{}", cuda_version)}, cuda_search_paths())}} {
    if (!api.library.is_open()) return;
    int major = 0;
    int minor = 0;
    int count = 0;
    call_compiler(api, api.version, &major, &minor);
    name = format("NVRTC {}.{}", major, minor);
    // NVRTC opens its builtins by file name alone, which fails if the loader does not search their folder.
    // Loading them first lets it find them.
    const Library builtins({format("libnvrtc-builtins.so.{}.{}", major, minor)}, api.library.sibling_paths());
    call_compiler(api, api.architecture_count, &count);
    capabilities.resize(count);
    call_compiler(api, api.architectures, capabilities.data());
    std::ranges::sort(capabilities);
  }

  bool supports(int capability) const { return std::ranges::binary_search(capabilities, capability); }

  CompilerApi api;
  std::string name;
  std::vector<int> capabilities;
};

// Chooses the NVRTC for a device. A driver cannot load code from a later major version, and each version
// drops old devices. So the choice is the newest NVRTC up to `cuda_version` that supports the device. If none
// does, it is the newest that is installed.
const Nvrtc& nvrtc_for(int capability, int cuda_version) {
  static constinit Mutex mutex;
  static constinit std::array<const Nvrtc*, kNewestCuda + 1> opened{};
  const std::lock_guard lock(mutex);
  const Nvrtc* best = nullptr;
  for (int version = std::clamp(cuda_version, kOldestCuda, kNewestCuda); version >= kOldestCuda; --version) {
    if (!opened[version]) opened[version] = new Nvrtc(version);
    const Nvrtc& found = *opened[version];
    if (found.supports(capability)) return found;
    if (!best || (best->name.empty() && !found.name.empty())) best = &found;
  }
  return *best;
}

[[noreturn]] void fail_unknown_architecture(const Nvrtc& nvrtc, const std::string& architecture) {
  nvrtc.api.library.require(
      "Install NVRTC with pip, conda or the CUDA toolkit, or set CUDA_HOME to its folder");
  fail("{} does not know the architecture '{}'. It knows sm_{}", nvrtc.name, architecture,
       join(nvrtc.capabilities, ", sm_"));
}

// hipRTC, with the list of the architectures that it supports.
struct Hiprtc {
  static SearchPaths search_paths() {
    hip_runtime_library().require(kInstallRocm);
    check_rocm_can_load();
    return hip_runtime_library().sibling_paths();
  }

  Hiprtc() {
    api.library.require(kInstallRocm);
    const CodeObjectApi comgr{
      Library({"libamd_comgr.so.3", "libamd_comgr.so.2"}, api.library.sibling_paths())};
    comgr.library.require(kInstallRocm);
    size_t count = 0;
    check(comgr.architecture_count(&count) == CodeObjectApi::kSuccess, "hipRTC lists no architectures");
    for (size_t i = 0; i < count; ++i) {
      // A name is like amdgcn-amd-amdhsa--gfx90a. Those of whole families end in -generic, and are skipped.
      const char* isa_name = nullptr;
      if (comgr.architecture(i, &isa_name) != CodeObjectApi::kSuccess) continue;
      const std::string_view name = isa_name;
      const std::string_view suffix = name.substr(name.rfind('-') + 1);
      if (suffix.starts_with("gfx")) architectures.emplace_back(suffix);
    }
  }

  // Early releases of ROCm 5 have hipRTC inside the HIP runtime.
  CompilerApi api{{true, Library({"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so.5", "libamdhip64.so.5"},
                                 search_paths())}};
  std::vector<std::string> architectures;
};

}  // namespace

const Library& hip_runtime_library() {
  static const auto& library =
      *new Library({"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}, rocm_search_paths());
  return library;
}

std::string nvrtc_name(int capability, int cuda_version) { return nvrtc_for(capability, cuda_version).name; }

std::string compile_for_cuda_device(const Source& source, int capability, int cuda_version) {
  const Nvrtc& nvrtc = nvrtc_for(capability, cuda_version);
  if (nvrtc.supports(capability)) return run_compiler(nvrtc.api, source, format("sm_{}", capability));
  // Compile to PTX for the newest architecture that is older than the device.
  const auto first_newer = std::ranges::upper_bound(nvrtc.capabilities, capability);
  if (first_newer == nvrtc.capabilities.begin())
    fail_unknown_architecture(nvrtc, format("sm_{}", capability));
  return run_compiler(nvrtc.api, source, format("compute_{}", *std::prev(first_newer)));
}

std::string compile_cuda(const Source& source, const std::string& architecture) {
  // Only the number is checked here. NVRTC checks any suffix, as in sm_90a.
  int capability = 0;
  if (architecture.starts_with("sm_"))
    std::from_chars(architecture.data() + 3, architecture.data() + architecture.size(), capability);
  const Nvrtc& nvrtc = nvrtc_for(capability, kNewestCuda);
  if (!nvrtc.supports(capability)) fail_unknown_architecture(nvrtc, architecture);
  return run_compiler(nvrtc.api, source, architecture);
}

std::string compile_hip(const Source& source, const std::string& architecture) {
  static const auto& hiprtc = *new Hiprtc;
  // hipRTC crashes on an unknown name, and on a feature such as :xnack+ that the architecture lacks.
  check(std::ranges::count(hiprtc.architectures, architecture) > 0,
        "hipRTC does not know the architecture '{}'. It knows {}", architecture, join(hiprtc.architectures));
  return run_compiler(hiprtc.api, source, architecture);
}

}  // namespace taper::detail::gpu
