// Takes tensors and programs apart for Python's pickle, and puts them together again. Taper's own files never
// pass through here.
#include "pickling.h"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "core/backend.h"
#include "core/device.h"
#include "formats/packed/in_memory.h"
#include "parts.h"
#include "runtime/files/loading.h"
#include "runtime/files/saving.h"

namespace taper::python {
namespace {

using StoragePointer = std::shared_ptr<Storage>;

// A storage lends its memory as a read-only buffer. The loan keeps resize_() from moving that memory.
int lend_storage(PyObject* object, Py_buffer* view, int flags) {
  Storage& storage = *nb::inst_ptr<Storage>(object);
  if (!has_host_memory(storage.device)) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, "the storage is not in CPU memory");
    return -1;
  }
  if (PyBuffer_FillInfo(view, object, storage.elements(), storage.size, 1, flags) != 0) return -1;
  storage.lend();
  return 0;
}

void end_storage_loan(PyObject* object, Py_buffer* /*view*/) { nb::inst_ptr<Storage>(object)->end_loan(); }

StoragePointer on_cpu(const StoragePointer& storage) {
  return has_host_memory(storage->device) ? storage : storage->copy(Device());
}

// Protocol 5 takes the memory where it is, and can pass it on out of band. Older protocols need a copy.
nb::object contents_of(const StoragePointer& storage, int protocol) {
  const StoragePointer readable = on_cpu(storage);
  if (protocol < 5) return nb::bytes(readable->data, readable->size);
  PyObject* buffer = PyPickleBuffer_FromObject(nb::cast(readable).ptr());
  if (!buffer) throw nb::python_error();
  return nb::steal(buffer);
}

// The storage gets a copy, which it can write and resize wherever the buffer came from.
StoragePointer storage_from(nb::handle buffer, const std::string& device) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> held(&view, PyBuffer_Release);
  check(!Device(device).is_meta(), "a storage cannot be on the meta device");
  return maybe_unlocked(view.len > Context::kGrain, [&] {
    auto storage = std::make_shared<Storage>(view.len, Device(device));
    copy_bytes(storage->data, storage->device, static_cast<const std::byte*>(view.buf), Device(), view.len);
    return storage;
  });
}

Tensor tensor_over(const StoragePointer& storage, DType dtype, const std::vector<int64_t>& shape,
                   const std::vector<int64_t>& strides, int64_t offset) {
  check(
      shape.size() == strides.size() && std::ranges::all_of(strides, [](int64_t step) { return step >= 0; }),
      "a tensor needs a stride for each dimension, and none may be negative");
  return make_tensor(storage, {Shape(shape), dtype, Shape(strides)}, offset);
}

// Puts the state's loaded values back into a snapshot, so that reset() does the same in the copy of a
// program. Returns a copy of each storage of the present state, under the index of a weight that lies in it.
std::map<size_t, StoragePointer> separate_state(const ProgramSession& session, Exported& snapshot) {
  std::map<size_t, StoragePointer> state;
  Storages seen;
  for (size_t i = 0; i < snapshot.weights.size(); ++i) {
    const Tensor& loaded = session.model().weights[i].tensor;
    if (!session.shared().state.in_any_mode.contains(storage_of(loaded))) continue;
    const Tensor present = std::exchange(snapshot.weights[i].tensor, loaded);
    if (!seen.insert(storage_of(loaded)).second) continue;
    state[i] = storage_of(present)->copy();
    if (auto payload = snapshot.payloads.extract(storage_of(present))) {
      payload.key() = storage_of(loaded);
      snapshot.payloads.insert(std::move(payload));
    }
  }
  return state;
}

// Returns the keyword arguments of program_from().
nb::dict parts_of_program(const Program& program) {
  const ProgramSession& session = program.session_();
  StoragePointer file;
  std::map<size_t, StoragePointer> state;
  // Python's own modules are pickled with their modes and their changes.
  const bool has_own_modes = session.parts() && root_module_of(program).is_none();
  interruptibly([&] {
    const DispatchGuard guard(dispatch_state().for_internal_work());
    std::set<std::string> in_other_mode;
    if (has_own_modes) in_other_mode = session.parts()->modules_in_other_mode();
    const auto lock = session.lock_state();
    Exported snapshot = snapshot_of_model(session);
    snapshot.in_other_mode = std::move(in_other_mode);
    state = separate_state(session, snapshot);
    file = std::make_shared<Storage>(packed_file_in_memory(snapshot));
  });
  nb::dict present;
  for (const auto& [index, storage] : state) present[nb::int_(index)] = storage;
  std::vector<size_t> trainable;
  const TensorList& weights = session.own_weights().shown();
  for (size_t i = 0; i < weights.size(); ++i)
    if (weights[i].requires_grad()) trainable.push_back(i);
  nb::dict parts;
  parts["file"] = file;
  parts["name"] = to_str(session.path());
  parts["state"] = present;
  parts["requires_grad"] = trainable;
  parts["device"] = session.own_weights().is_meta() ? "meta" : to_string(session.device());
  parts["optimize"] = session.is_optimized();
  parts["threads"] = session.threads.load();
  parts["approximate_training"] = session.model().approximate_training;
  return parts;
}

// The program takes over the memory of `file`.
Program program_from(const StoragePointer& file, const std::string& name, const nb::dict& state,
                     const std::vector<size_t>& requires_grad, const std::string& device, bool optimize,
                     int threads, bool approximate_training) {
  const EagerScope eagerly;
  const StoragePointer contents = on_cpu(file);
  const Bytes bytes{
    .data = contents->data, .size = contents->size, .owner = contents, .is_private = true, .verify = true};
  const LoadOptions options{.optimize = optimize,
                            .device = Device(device),
                            .threads = threads,
                            .approximate_training = approximate_training,
                            .quiet = true};
  std::optional<Program> program;
  interruptibly([&] { program = load_bytes(bytes, name, options); });

  const SessionWeights& weights = program->session_().own_weights();
  const size_t count = weights.without_values().size();
  for (const auto [key, value] : state) {
    const auto index = nb::cast<size_t>(key);
    const Storage& present = nb::cast<const Storage&>(value);
    check(index < count && storage_of(weights.values()[index])->size == present.size,
          "{}: the pickled state does not fit the program", name);
    const StoragePointer& storage = weights.values()[index].impl_().storage;
    const Write write(storage);
    copy_bytes(storage->data, storage->device, present.data, present.device, present.size);
  }
  for (const size_t index : requires_grad) {
    check(index < count, "{}: the pickle names a weight that the program lacks", name);
    weights.handle(index).requires_grad_();
  }
  return *program;
}

}  // namespace

void bind_pickling(nb::module_& module) {
  using namespace nb::literals;
  const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(lend_storage)},
                               {Py_bf_releasebuffer, reinterpret_cast<void*>(end_storage_loan)},
                               {0, nullptr}};
  // A storage has at most one Python object at a time, so a pickle holds it once for all its views.
  nb::class_<Storage>(module, "_Storage", nb::type_slots(slots))
      .def_ro("size", &Storage::size)
      .def("__reduce_ex__", [](const StoragePointer& storage, int protocol) {
        return nb::make_tuple(nb::module_::import_("taper._pickling").attr("rebuild_storage"),
                              nb::make_tuple(contents_of(storage, protocol), to_string(storage->device)));
      });
  module.def("_storage_of", [](const Tensor& tensor) {
    const EagerScope eagerly;
    return tensor.impl_().storage;
  });
  module.def("_storage_from", storage_from);
  module.def("_tensor_over", tensor_over, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("_parts_of_program", parts_of_program);
  module.def("_program_from", program_from, "file"_a, "name"_a, "state"_a, "requires_grad"_a, "device"_a,
             "optimize"_a, "threads"_a, "approximate_training"_a);
}

}  // namespace taper::python
