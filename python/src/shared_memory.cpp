// Puts storages in memory that several processes map, for Tensor.share_memory_() and taper.multiprocessing.
#include "shared_memory.h"

#include <nanobind/stl/shared_ptr.h>

#include "base/platform/shared_memory.h"
#include "bindings.h"
#include "core/backend.h"

namespace taper::python {
namespace {

// With this base, a pointer that comes back from Python does not hold the Python object. So a storage can be
// freed without the GIL.
struct SharedMemory : platform::SharedMemory, std::enable_shared_from_this<SharedMemory> {
  explicit SharedMemory(platform::SharedMemory memory) : platform::SharedMemory(std::move(memory)) {}
};

// The deleter of a shared storage's `owner`, by which such a storage is recognized.
struct SharedOwner {
  void operator()(void* /*data*/) const {}

  std::shared_ptr<SharedMemory> memory;
  // The storage's former memory, if an array of another library may still point to it.
  Buffer former_buffer = {};
  std::shared_ptr<void> former_owner = {};
};

// Makes `storage` use the part of `owner`'s block that starts at `offset`. Other processes write to the block
// unseen, so the storage is lent for good.
void adopt_shared(Storage& storage, SharedOwner owner, int64_t offset) {
  storage.data = owner.memory->data() + offset;
  storage.owner = std::shared_ptr<void>(storage.data, std::move(owner));
  storage.buffer = Buffer();
  storage.external = true;
  storage.mapped = false;
  storage.is_private = false;
  storage.lend();
}

void check_fits(const SharedMemory& memory, int64_t offset, int64_t size) {
  const auto capacity = static_cast<int64_t>(memory.size());
  check(offset >= 0 && size >= 0 && size <= capacity && offset <= capacity - size && offset % 16 == 0,
        "{} bytes at offset {} do not fit in {} bytes of shared memory", size, offset, capacity);
}

void move_to_shared(Storage& storage, const std::shared_ptr<SharedMemory>& memory, int64_t offset) {
  const EagerScope eagerly;
  check(has_host_memory(storage.device), "only a tensor on the CPU can be shared between processes");
  check_fits(*memory, offset, storage.size);
  std::copy_n(storage.elements(), storage.size, memory->data() + offset);
  SharedOwner owner{.memory = memory};
  if (storage.is_lent()) {
    owner.former_buffer = std::move(storage.buffer);
    owner.former_owner = storage.owner;
  }
  adopt_shared(storage, std::move(owner), offset);
  storage.read_only = false;
}

std::shared_ptr<Storage> storage_in_shared(const std::shared_ptr<SharedMemory>& memory, int64_t offset,
                                           int64_t size) {
  check_fits(*memory, offset, size);
  auto storage = std::make_shared<Storage>(Bytes{.size = size, .owner = {}});
  adopt_shared(*storage, {.memory = memory}, offset);
  return storage;
}

// Returns the arguments of storage_in_shared(), or None for a storage that is not shared.
nb::object place_in_shared(const Storage& storage) {
  const auto* owner = std::get_deleter<SharedOwner>(storage.owner);
  if (!owner) return nb::none();
  return nb::make_tuple(owner->memory, storage.data - owner->memory->data(), storage.size);
}

}  // namespace

void bind_shared_memory(nb::module_& module) {
  nb::class_<SharedMemory>(module, "_SharedMemory")
      .def_static("create",
                  [](size_t size) { return std::make_shared<SharedMemory>(SharedMemory::create(size)); })
      .def_static(
          "open",
          [](int descriptor) { return std::make_shared<SharedMemory>(platform::SharedMemory(descriptor)); })
      .def_prop_ro("size", [](const SharedMemory& memory) { return memory.size(); })
      .def_prop_ro("descriptor", [](const SharedMemory& memory) { return memory.descriptor(); });
  module.def("_create_memory_file", platform::create_memory_file);
  module.def("_move_to_shared", move_to_shared);
  module.def("_storage_in_shared", storage_in_shared);
  module.def("_place_in_shared", place_in_shared);
}

}  // namespace taper::python
