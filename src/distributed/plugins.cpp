#include "distributed/plugins.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "core/backend.h"
#include "core/device_links.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

const std::map<std::string, const char*> kPackages = {{"gloo", "libgloo-dev"}, {"mpi", "libopenmpi-dev"}};

// Never destroyed, as a thread may be stuck in one.
auto& opened = *new std::map<std::string, Backend*>;

std::string path_of(const std::string& backend) {
  Dl_info library{};
  const std::string own =
      dladdr(reinterpret_cast<void*>(&open_backend), &library) != 0 ? library.dli_fname : "";
  return format("{}libtaper_{}.so", own.substr(0, own.rfind('/') + 1), backend);
}

}  // namespace

Backend& open_backend(const std::string& name, void (*at_exit)()) {
  if (uses_rings(name)) {
    about(format("cannot start the {} back end", name), require_rings);
    const std::vector<std::string> built = distributed::available_backends();
    return open_backend(built.empty() ? "gloo" : built[0], at_exit);
  }
  if (opened.contains(name)) return *opened[name];
  check(kPackages.contains(name), "there is no back end '{}', only 'gloo', 'mpi', 'nccl' and 'rccl'", name);
  const std::string path = path_of(name);
  check(access(path.c_str(), F_OK) == 0,
        "Taper was built without the {} back end. Install {}, and build it again", name, kPackages.at(name));
  // Open MPI's own plug-ins look for its symbols among the global ones.
  void* library = dlopen(path.c_str(), RTLD_NOW | (name == "mpi" ? RTLD_GLOBAL : RTLD_LOCAL));
  if (!library) fail("cannot open the {} back end: {}", name, dlerror());
  auto* const make = reinterpret_cast<decltype(&taper_new_backend_1)>(dlsym(library, "taper_new_backend_1"));
  check(make != nullptr, "{} is from another release of Taper", path);
  try {
    const SignalsBlocked for_its_threads;
    Backend* backend = make();
    opened[name] = backend;
    check(std::atexit(at_exit) == 0, "out of memory");
    return *backend;
  } catch (const std::runtime_error& error) {
    fail("cannot start the {} back end: {}", name, error.what());
  }
}

void require_rings() {
  // One back end serves both NCCL's devices and RCCL's.
  auto* gpus = find_backend(Device::Type::cuda);
  check(gpus != nullptr, "Taper was built without the GPU library");
  gpus->links()->require_rings();
}

void finish_backends() {
  for (const auto& [name, backend] : std::exchange(opened, {})) backend->finish();
}

}  // namespace taper::detail::cluster

std::vector<std::string> taper::distributed::available_backends() {
  std::vector<std::string> names;
  for (const auto& [name, package] : detail::cluster::kPackages) {
    if (access(detail::cluster::path_of(name).c_str(), F_OK) == 0) names.push_back(name);
  }
  return names;
}
