// Binds the functions that read and write files: programs, dicts of tensors, and checkpoints.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "formats/containers/pickle.h"
#include "formats/pt2/manifest.h"
#include "formats/tensors/tensor_files.h"
#include "runtime/files/loading.h"

namespace taper::python {
namespace {

// The placeholder that load() returns for a pickled object of a class that Taper cannot construct. save()
// refuses a placeholder, so that loading and saving a checkpoint never loses an object silently.
struct UnreadObject {
  std::string class_name;
};

[[noreturn]] void fail_to_store(nb::handle object, nb::handle key) {
  const std::string where = key ? format(" (under the key {})", nb::repr(key).c_str()) : "";
  if (nb::isinstance<UnreadObject>(object))
    fail_type("cannot save the {} that load() did not read{}. Remove that entry",
              nb::cast<const UnreadObject&>(object).class_name, where);
  fail_type("cannot save a {}{}: a file holds tensors, numbers and strings, in dicts, lists and tuples.{}",
            class_of(object), where, nb::hasattr(object, "state_dict") ? " Save its state_dict()" : "");
}

// Converts a Python object to the tree that a checkpoint stores. `key` is the key of the innermost dict
// around the object, if there is one, and is used in error messages.
Stored to_stored(nb::handle object, int depth, nb::handle key = {}) {
  check_limit(Limit::nesting, depth, "the object is nested more than {} deep, or holds itself");
  const bool is_tuple = PyTuple_Check(object.ptr());
  Stored stored;
  if (PyDict_Check(object.ptr())) {
    stored.kind = Stored::Kind::dict;
    for (const nb::handle item : object.attr("items")()) {
      const Stored& stored_key = stored.items.emplace_back(to_stored(item[0], depth + 1));
      if (!stored_key.value.is<std::string>() && !stored_key.value.is<Scalar>())
        fail_type("a key must be a string or a number, not a {}", class_of(item[0]));
      stored.items.push_back(to_stored(item[1], depth + 1, item[0]));
    }
  } else if (is_tuple || PyList_Check(object.ptr())) {
    stored.kind = is_tuple ? Stored::Kind::tuple : Stored::Kind::list;
    for (const nb::handle item : object) stored.items.push_back(to_stored(item, depth + 1, key));
  } else if (!object.is_none()) {
    stored.value = try_value(object).value_or(Value());
    if (!stored.value.is<Tensor>() && !stored.value.is<Scalar>() && !stored.value.is<std::string>())
      fail_to_store(object, key);
  }
  return stored;
}

// Converts a checkpoint's tree to Python objects. `move` brings each tensor to the target device.
nb::object from_stored(const Stored& stored, DeviceCopier& move) {
  using enum Stored::Kind;
  if (stored.value.is<Tensor>()) return to_python(move(stored.value.get<Tensor>()));
  if (stored.kind == plain) return to_python(stored.value);
  if (stored.value.is<std::string>()) {
    const auto& text = stored.value.get<std::string>();
    if (stored.kind == unread) return nb::cast(UnreadObject{text});
    nb::object data = nb::bytes(text.data(), text.size());
    if (stored.kind == bytes) return data;
    // The remaining kind that is stored as a string is an integer too large for 64 bits.
    return nb::int_(0).attr("from_bytes")(data, "little", nb::arg("signed") = true);
  }
  nb::list items;
  for (const Stored& item : stored.items) items.append(from_stored(item, move));
  if (stored.kind == list) return items;
  if (stored.kind == set) return nb::set(items);
  if (stored.kind != dict) return nb::tuple(items);
  // A dict's items alternate between keys and values.
  nb::dict result;
  for (size_t i = 0; i < items.size(); i += 2) result[items[i]] = items[i + 1];
  return result;
}

void save(nb::handle object, nb::handle path) {
  const EagerScope eagerly;
  const NoGrad no_grad;
  const std::string name = path_of(path);
  with_error_context(name, [&] {
    const Stored root = to_stored(object, 0);
    const nb::gil_scoped_release unlocked;
    AtomicFile file(name);
    write_checkpoint(root, file);
    file.commit();
  });
}

// Reads the rest of a Python file object.
Bytes read_stream(nb::handle file) {
  const nb::object data = file.attr("read")();
  if (!PyBytes_Check(data.ptr())) fail_type("it gives {}, not bytes. Open it with 'rb'", class_of(data));
  Bytes bytes =
      Bytes::copy_of({PyBytes_AS_STRING(data.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(data.ptr()))});
  check(bytes.size > 0, "nothing is left to read. Call seek(0) first");
  bytes.verify = true;
  return bytes;
}

Stored read_stored(const Bytes& bytes, bool needs_checksums) {
  if (!needs_checksums) return read_torch_file(bytes).root;
  check_has_checksums(is_zip(bytes));
  ZipReader zip(bytes);
  Stored root = read_torch_archive(zip).root;
  check_has_checksums(!zip.lacks_checksums());
  return root;
}

// Copies the draft that taper.export has checked to its final path, with the manifest that the checks
// produced.
void finish_export(nb::handle draft, nb::handle path, const std::string& manifest) {
  const std::string source = path_of(draft);
  const std::string target = path_of(path);
  const Exported model = read_exported(source, {.mmap = true});
  with_error_context(target, [&] {
    AtomicFile file(target);
    write_pt2(model, weights_of(model), file, {{kManifestFile, manifest}});
    file.commit();
  });
}

// Implements taper.load, which returns a Program for a model, and Python objects for a checkpoint.
nb::object load_any(nb::handle path, const std::optional<std::string>& model, bool optimize,
                    const std::optional<std::string>& precision, const std::string& device, bool mmap,
                    bool verify, int threads, bool approximate_training,
                    const std::optional<std::string>& map_location, std::optional<bool> weights_only) {
  const EagerScope eagerly;
  const bool is_stream = nb::hasattr(path, "read");
  const std::string file = is_stream ? "the file object" : path_of(path);
  check(!Device(map_location.value_or("cpu")).is_meta(), "tensors cannot be loaded onto the meta device");
  const Device target(map_location.value_or(device));
  const Bytes bytes = with_error_context(file, [&] {
    if (is_stream) return read_stream(path);
    return maybe_interruptibly(true, [&] {
      const ThreadScope thread_scope(checked_threads(threads, 0));
      return open_data_file(file, mmap, verify);
    });
  });
  if (map_location || weights_only || with_error_context(file, [&] { return is_checkpoint(bytes); })) {
    DeviceCopier move(target.is_meta() ? Device() : target);
    return from_stored(with_error_context(file, [&] { return read_stored(bytes, verify); }), move);
  }
  LoadOptions options{model.value_or(""), optimize, mmap, Device(device), verify, threads};
  options.approximate_training = approximate_training;
  options.quiet = true;
  if (precision) options.precision = precision == "bfloat16" ? DType::bfloat16 : DType::float32;
  check(!precision || precision == to_string(*options.precision),
        "precision '{}' is not supported, only 'float32' and 'bfloat16'", precision.value_or(""));
  std::optional<Program> program;
  interruptibly([&] { program = load_bytes(bytes, file, options); });
  for (const std::string& warning : program->warnings()) warn(file + ": " + warning);
  return nb::cast(std::move(*program));
}

}  // namespace

std::string path_of(nb::handle path) {
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(path.ptr(), static_cast<void*>(&bytes)) == 0) throw nb::python_error();
  return nb::steal<nb::bytes>(bytes).c_str();
}

void bind_files(nb::module_& module) {
  using namespace nb::literals;
  module.def("_write_file_atomically", [](nb::handle path, const nb::bytes& contents) {
    write_file_atomically(path_of(path), {contents.c_str(), contents.size()});
  });
  nb::class_<UnreadObject>(module, "_UnreadObject").def("__repr__", [](const UnreadObject& object) {
    return to_str(format("<a {} that was not read>", object.class_name));
  });
  module.def("_finish_export", finish_export);
  module.def("load", load_any, "path"_a, nb::kw_only(), "model"_a = nb::none(), "optimize"_a = true,
             "precision"_a = nb::none(), "device"_a = "cpu", "mmap"_a = false, "verify"_a = false,
             "threads"_a = 0, "approximate_training"_a = false, "map_location"_a = nb::none(),
             "weights_only"_a = nb::none(),
             "Opens a .pt2 archive from torch.export.save, a .taper file, or what save() wrote. With "
             "`weights_only` or `map_location`, it opens what torch.save wrote.");
  module.def("save", save, "obj"_a.none(), "f"_a,
             "Writes tensors, numbers and strings, in dicts, lists and tuples, as torch.save does.");
  module.def(
      "load_tensors",
      [](nb::handle path, bool mmap, bool verify) {
        const std::string file = path_of(path);
        return as_dict(maybe_interruptibly(true, [&] { return load_tensors(file, mmap, verify); }));
      },
      "path"_a, nb::kw_only(), "mmap"_a = false, "verify"_a = false,
      "Reads a PyTorch state dict, .safetensors, .npz, .npy, or the index of shards.");
  module.def(
      "save_tensors",
      [](nb::handle tensors, nb::handle path) { save_tensors(from_mapping(tensors), path_of(path)); },
      "tensors"_a, "path"_a, "Writes .safetensors, .pt, .npz or .npy, by the extension.");
}

}  // namespace taper::python
