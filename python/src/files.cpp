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

// How a file starts that save() wrote with Python's pickle: with a string that pickle.load() pushes and
// drops. See taper/_whole_objects.py.
constexpr std::string_view kPickleMark = "\x80\x05\x8c\x0ctaper.save ";

nb::object namespace_class() { return nb::module_::import_("argparse").attr("Namespace"); }

// Converts an object that is not a container, or returns nothing if PyTorch's format has no form for it.
std::optional<Stored> to_stored_leaf(nb::handle object) {
  PyObject* const o = object.ptr();
  if (PyBytes_CheckExact(o))
    return Stored{Stored::Kind::bytes, std::string_view(PyBytes_AS_STRING(o), PyBytes_GET_SIZE(o))};
  if (int64_t small = 0; PyLong_CheckExact(o) && !nb::try_cast(object, small)) {
    const auto size = nb::cast<int64_t>(object.attr("bit_length")()) / 8 + 1;
    if (size > UINT8_MAX) return std::nullopt;
    const auto data = nb::cast<nb::bytes>(object.attr("to_bytes")(size, "little", nb::arg("signed") = true));
    return Stored{Stored::Kind::long_integer, std::string_view(data.c_str(), data.size())};
  }
  // An array would come back as a tensor, and a class as a dtype. A sparse or a lazy tensor holds no plain
  // one.
  const bool is_other_tensor = !tensor_in(object) && nb::isinstance<Wrapper>(object);
  if (is_other_tensor || nb::hasattr(object, "__array_finalize__") || PyType_Check(o)) return std::nullopt;
  const Value value = try_value(object).value_or(Value());
  const bool fits = object.is_none() || value.is<std::string>() || value.is<DType>() ||
                    (value.is<Tensor>() && !is_meta(value.get<Tensor>())) ||
                    (value.is<Scalar>() && !value.get<Scalar>().is_complex());
  return fits ? std::optional(Stored{.value = value}) : std::nullopt;
}

// Converts Python objects to the tree that a checkpoint stores.
class CheckpointBuilder {
 public:
  // With `must_be_data`, an array is stored as a tensor, and any other object without a form is refused.
  explicit CheckpointBuilder(bool must_be_data) : must_be_data_(must_be_data) {}

  // `key` is the key of the innermost dict around the object, if there is one, and is used in error messages.
  Stored build(nb::handle object, int depth = 0, nb::handle key = {}) {
    check_limit(Limit::nesting, depth, "the object is nested more than {} deep, or holds itself");
    PyObject* const o = object.ptr();
    if (PyDict_Check(o)) return build_dict(Stored::Kind::dict, object, depth);
    if (PyTuple_Check(o) || PyList_Check(o) || PySet_CheckExact(o)) {
      Stored stored{PyList_Check(o) ? Stored::Kind::list : Stored::Kind::tuple};
      if (PySet_CheckExact(o)) stored.kind = Stored::Kind::set;
      for (const nb::handle item : object) stored.items.push_back(build(item, depth + 1, key));
      return stored;
    }
    if (nb::isinstance<UnreadObject>(object)) {
      fail_type("cannot save the {} that load() did not read{}. Remove that entry",
                nb::cast<const UnreadObject&>(object).class_name, place_of(key));
    }
    if (std::optional<Stored> leaf = to_stored_leaf(object)) return std::move(*leaf);
    if (object.type().is(namespace_class()))
      return build_dict(Stored::Kind::arguments, object.attr("__dict__"), depth);
    if (must_be_data_ && is_ndarray(object)) return {.value = import_array(object, true)};
    if (must_be_data_) {
      fail_type(
          "cannot save a {}{}: this file holds only data, such as tensors and numbers in dicts and lists.{}",
          class_of(object), place_of(key), nb::hasattr(object, "state_dict") ? " Save its state_dict()" : "");
    }
    is_complete_ = false;
    return {};
  }

  // Whether PyTorch's format had a form for every object.
  bool is_complete() const { return is_complete_; }

 private:
  static std::string place_of(nb::handle key) {
    return key ? format(" (under the key {})", nb::repr(key).c_str()) : "";
  }

  Stored build_dict(Stored::Kind kind, nb::handle dict, int depth) {
    Stored stored{kind};
    for (const nb::handle item : dict.attr("items")()) {
      stored.items.push_back(build(item[0], depth + 1));
      stored.items.push_back(build(item[1], depth + 1, item[0]));
    }
    return stored;
  }

  bool must_be_data_;
  bool is_complete_ = true;
};

// Converts a checkpoint's tree to Python objects. `move` brings each tensor to the target device.
nb::object from_stored(const Stored& stored, DeviceCopier& move, bool keeps_arrays) {
  using enum Stored::Kind;
  if (stored.kind == array && keeps_arrays) return export_numpy(stored.value.get<Tensor>());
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
  for (const Stored& item : stored.items) items.append(from_stored(item, move, keeps_arrays));
  if (stored.kind == list) return items;
  if (stored.kind == set) return nb::set(items);
  if (stored.kind == tuple) return nb::tuple(items);
  // A dict's items alternate between keys and values.
  nb::dict result;
  for (size_t i = 0; i < items.size(); i += 2) result[items[i]] = items[i + 1];
  return stored.kind == dict ? result : namespace_class()(**result);
}

// Passes the bytes to a Python file object. The caller need not hold the GIL.
class StreamSink final : public ByteSink {
 public:
  explicit StreamSink(nb::handle file) : file_(file) {}

  void write(std::string_view bytes) override {
    constexpr size_t kMaxPiece = 1 << 22;  // The file gets copies, which it may keep.
    const nb::gil_scoped_acquire locked;
    while (!bytes.empty()) {
      const size_t size = std::min(bytes.size(), kMaxPiece);
      const nb::object written = call_python(file_.attr("write"), nb::bytes(bytes.data(), size));
      // An unbuffered file may take only a part.
      const size_t taken = PyLong_Check(written.ptr()) ? nb::cast<size_t>(written) : size;
      check(taken > 0 && taken <= size, "the file took {} of {} bytes", taken, size);
      bytes.remove_prefix(taken);
    }
  }

 private:
  nb::handle file_;
};

// Calls `write` with a sink for a path or a file object, and without the GIL.
void write_to(nb::handle target, FunctionRef<void(ByteSink&)> write) {
  if (!nb::hasattr(target, "write")) {
    const std::string path = path_of(target);
    const nb::gil_scoped_release unlocked;
    AtomicFile file(path);
    write(file);
    return file.commit();
  }
  StreamSink stream(target);
  maybe_unlocked(true, [&] { write(stream); });
  if (nb::hasattr(target, "flush")) call_python(target.attr("flush"));
}

void write_pickle(nb::handle object, nb::handle pickle_module, ByteSink& file) {
  const nb::gil_scoped_acquire locked;
  const nb::object write =
      nb::cpp_function([&](const nb::bytes& piece) { file.write({piece.c_str(), piece.size()}); });
  call_python(nb::module_::import_("taper._whole_objects").attr("dump"), object, write, pickle_module);
}

void save_object(nb::handle object, nb::handle target, nb::handle pickle_module, bool must_be_data) {
  const EagerScope eagerly;
  const NoGrad no_grad;
  std::exception_ptr from_python;  // It keeps its class, which with_error_context() would change.
  with_error_context(nb::hasattr(target, "write") ? "the file object" : path_of(target), [&] {
    try {
      CheckpointBuilder builder(must_be_data);
      const Stored root = builder.build(object);
      write_to(target, [&](ByteSink& file) {
        if (builder.is_complete()) return write_checkpoint(root, file);
        write_pickle(object, pickle_module, file);
      });
    } catch (const nb::python_error&) {
      from_python = std::current_exception();
    }
  });
  if (from_python) std::rethrow_exception(from_python);
}

// PyTorch's last three arguments choose among encodings that its load() reads alike, so they change nothing.
void save(nb::handle object, nb::handle target, nb::handle pickle_module, int /*pickle_protocol*/,
          bool /*use_new_zipfile_serialization*/, bool /*disable_byteorder_record*/) {
  save_object(object, target, pickle_module, false);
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

Stored read_stored(const Bytes& bytes, bool needs_checksums, bool reads_arguments) {
  if (!needs_checksums) return read_torch_file(bytes, {}, reads_arguments).root;
  check_has_checksums(is_zip(bytes));
  ZipReader zip(bytes);
  Stored root = read_torch_archive(zip, {}, reads_arguments).root;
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
nb::object load_any(nb::handle path, nb::handle location, const std::optional<std::string>& model,
                    bool optimize, const std::optional<std::string>& precision, const std::string& device,
                    std::optional<bool> maps_file, bool verify, int threads, bool approximate_training,
                    bool trainable, std::optional<bool> weights_only) {
  const bool mmap = maps_file.value_or(false);
  std::optional<std::string> map_location;
  if (!location.is_none())
    map_location = nb::cast<std::string>(
        call_python(nb::module_::import_("taper.serialization").attr("_device_for"), location));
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
  const Device data_device = target.is_meta() ? Device() : target;
  if (bytes.text().starts_with(kPickleMark)) {
    return call_python(nb::module_::import_("taper._whole_objects").attr("load"),
                       nb::bytes(bytes.data, bytes.size), to_str(file), to_string(data_device));
  }
  if (map_location || weights_only || with_error_context(file, [&] { return is_checkpoint(bytes); })) {
    check(!trainable, "{}: `trainable` is for a model, and this file is read as a checkpoint", file);
    DeviceCopier move(data_device);
    const bool reads_objects = weights_only == false;
    return from_stored(with_error_context(file, [&] { return read_stored(bytes, verify, reads_objects); }),
                       move, reads_objects);
  }
  LoadOptions options{model.value_or(""), optimize, mmap, Device(device), verify, threads};
  options.approximate_training = approximate_training;
  options.trainable = trainable;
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
  module.def("load", load_any, "path"_a, "map_location"_a = nb::none(), nb::kw_only(), "model"_a = nb::none(),
             "optimize"_a = true, "precision"_a = nb::none(), "device"_a = "cpu", "mmap"_a.none() = false,
             "verify"_a = false, "threads"_a = 0, "approximate_training"_a = false, "trainable"_a = false,
             "weights_only"_a = nb::none(),
             "Opens a .pt2 archive from torch.export.save, a .taper file, or what save() wrote. With "
             "`weights_only` or `map_location`, it opens what torch.save wrote.");
  module.def("_save_data",
             [](nb::handle object, nb::handle path) { save_object(object, path, nb::none(), true); });
  module.def("save", save, "obj"_a.none(), "f"_a, "pickle_module"_a = nb::none(), "pickle_protocol"_a = 2,
             "_use_new_zipfile_serialization"_a = true, "_disable_byteorder_record"_a = false,
             "Writes data as torch.save does, and any other object with Python's pickle.");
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
