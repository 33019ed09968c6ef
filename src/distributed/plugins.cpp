#include "distributed/plugins.h"

#include <cstdlib>
#include <map>

#include "base/platform/files.h"
#include "base/platform/shared_library.h"
#include "core/backend.h"
#include "core/device_links.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

// What each plug-in needs: a Debian package, where there is one.
const std::map<std::string, const char*> kPackages = {
  {"gloo", "libgloo-dev"}, {"mpi", "libopenmpi-dev"}, {"ucc", "UCC and UCX"}};

// The transports are never destroyed, because a thread may be stuck in one.
auto& opened = *new std::map<std::string, Transport*>;

std::string path_of(const std::string& backend) { return platform::path_beside_taper("taper_" + backend); }

bool is_built(const std::string& backend) { return platform::file_status(path_of(backend)).has_value(); }

}  // namespace

Transport& open_transport(const std::string& name, void (*at_exit)()) {
  if (is_ring_backend(name)) {
    with_error_context(format("cannot start the {} back end", name), require_rings);
    const std::vector<std::string> built = distributed::available_backends();
    return open_transport(built.empty() ? "gloo" : built[0], at_exit);
  }
  if (opened.contains(name)) return *opened[name];
  check(kPackages.contains(name), "there is no back end '{}', only 'gloo', 'mpi', 'ucc', 'nccl' and 'rccl'",
        name);
  const std::string path = path_of(name);
  check(is_built(name), "Taper was built without the {} back end. Install {}, and build it again", name,
        kPackages.at(name));
  // Open MPI's own plug-ins look for its symbols among the global ones.
  const platform::LoadMode mode = name == "mpi" ? platform::LoadMode::global : platform::LoadMode::local;
  std::string reason;
  const auto library = platform::SharedLibrary::open(path, mode, &reason);
  check(library.is_open(), "cannot open the {} back end: {}", name, reason);
  auto* const make = library.find_function<decltype(taper_new_backend_1)>("taper_new_backend_1");
  check(make != nullptr, "{} is from another release of Taper", path);
  try {
    const platform::SignalsBlocked blocked;  // The transport's threads inherit the mask.
    Transport* transport = make();
    opened[name] = transport;
    check(std::atexit(at_exit) == 0, "out of memory");
    return *transport;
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

void finish_transports() {
  for (const auto& [name, transport] : std::exchange(opened, {})) transport->finish();
}

}  // namespace taper::detail::cluster

std::vector<std::string> taper::distributed::available_backends() {
  std::vector<std::string> names;
  for (const auto& [name, package] : detail::cluster::kPackages) {
    if (detail::cluster::is_built(name)) names.push_back(name);
  }
  return names;
}
