#include "formats/containers/pickle.h"

#include <taper/ops.h>

#include <functional>
#include <unordered_set>

#include "base/dtype_names.h"
#include "formats/containers/unpickler.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {
namespace {

using Kind = Pickled::Kind;
using Leaves = std::vector<std::pair<std::string, Value>>;

constexpr size_t kMaxName = 1000;
// For the limit on a file's values, this many copied bytes count as one value.
constexpr int64_t kBytesInValue = 1024;

// Functions and classes of Python and NumPy that make plain values. A name that ends in a dot is a module.
constexpr std::array<std::string_view, 9> kMakersOfValues{
  "builtins.range", "builtins.xrange", "builtins.slice",         "builtins.complex",       "datetime.",
  "numpy.dtype",    "numpy.random.",   "copyreg._reconstructor", "copy_reg._reconstructor"};

const Pickled& item(const Pickled* sequence, size_t index) {
  check(sequence && sequence->kind == Kind::sequence && index < sequence->items.size(),
        "a tensor's record is damaged");
  return *sequence->items[index];
}

// Returns a global's dotted name, with Python 2's name for the builtins replaced by Python 3's.
std::string global_name(const Pickled& object) {
  if (object.kind != Kind::global) return "an object";
  const auto& name = object.value.get<std::string>();
  return name.starts_with("__builtin__.") ? "builtins" + name.substr(name.find('.')) : name;
}

// `name` is such as "torch.float32".
std::optional<DType> dtype_named(std::string_view name) {
  constexpr std::string_view kModule = "torch.";
  if (!name.starts_with(kModule)) return std::nullopt;
  return find_dtype(&DTypeNames::torch, name.substr(kModule.size()));
}

Shape shape_of(const Pickled& sequence) {
  check_limit(Limit::rank, std::ssize(sequence.items), "a tensor has at most {} dimensions");
  Shape shape;
  for (const Pickled* size : sequence.items) shape.push_back(size->value.as<int64_t>());
  return shape;
}

// A storage's persistent id is ("storage", class, key, device, count). In an old file the id may end in
// (name, offset, count), which means a part of the storage of that key.
struct StorageId {
  explicit StorageId(const Pickled& id) : key(item(id.arguments, 2).value.get<std::string>()) {
    const std::string type = global_name(item(id.arguments, 1));
    const std::optional<DType> found = find_dtype(&DTypeNames::storage, type.substr(type.rfind('.') + 1));
    check(found || type.ends_with(".UntypedStorage"), "storage of type {} is not supported", type);
    dtype = found.value_or(DType::uint8);
    if (id.arguments->items.size() > 5 && item(id.arguments, 5).kind == Kind::sequence)
      offset = item(&item(id.arguments, 5), 1).value.as<int64_t>();
  }
  std::string key;
  DType dtype;
  int64_t offset = 0;
};

// Protocol 2 has no opcode for bytes. It holds a text with one character for each byte, in UTF-8, and a call
// that encodes the text as Latin-1.
std::string bytes_of(const Pickled& object) {
  if (object.kind != Kind::call) return object.value.get<std::string>();
  if (object.arguments->items.empty()) return "";
  const auto& text = item(object.arguments, 0).value.get<std::string>();
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    if ((text[i] & 0x80) == 0) {
      bytes += text[i];
    } else {
      bytes += static_cast<char>((text[i] & 3) << 6 | (text[i + 1] & 0x3F));
      ++i;
    }
  }
  return bytes;
}

// Returns a dict's keys and values in turn. A Counter gets its items as an argument of its constructor, and
// so did an OrderedDict in Python 2.
std::vector<const Pickled*> dict_items(const Pickled& object) {
  std::vector<const Pickled*> items;
  if (object.arguments && !object.arguments->items.empty()) {
    const Pickled& given = *object.arguments->items[0];
    for (const Pickled* entry : given.items) {
      if (given.kind == Kind::dict)
        items.push_back(entry);
      else
        items.insert(items.end(), {&item(entry, 0), &item(entry, 1)});
    }
  }
  items.insert(items.end(), object.items.begin(), object.items.end());
  return items;
}

// Whether `maker` is a class, or a known function, of the kind that checkpoints use for their arguments,
// configurations, paths and enumerators. A call of any other function is refused, as a pickle that wants code
// to be run was not meant to be read as data.
bool makes_a_plain_object(const std::string& maker) {
  const char initial = maker[maker.rfind('.') + 1];
  return (initial >= 'A' && initial <= 'Z') ||
         std::ranges::any_of(kMakersOfValues, [&](std::string_view known) {
           return known.ends_with('.') ? maker.starts_with(known) : maker == known;
         });
}

bool holds_numbers(const Pickled& dtype) {
  return find_dtype(&DTypeNames::numpy, item(dtype.arguments, 0).value.get<std::string>()).has_value();
}

bool is_numpy(const std::string& maker, const char* function) {
  return maker == format("numpy.core.multiarray.{}", function) ||
         maker == format("numpy._core.multiarray.{}", function);
}

// Turns a pickle's objects into a TorchFile. Throughout, `maker` is the name of the function or class whose
// call makes an object, or empty if the object is not a call.
class ObjectReader {
 public:
  using OpenStorage = std::function<std::shared_ptr<Storage>(const std::string& key, DType dtype)>;
  ObjectReader(OpenStorage open, bool reads_arguments)
      : open_(std::move(open)), reads_arguments_(reads_arguments) {}

  TorchFile walk(const Pickled& root) && {
    Stored stored = visit(root, "", 0);
    return {std::move(stored), std::move(leaves_)};
  }

 private:
  Stored visit(const Pickled& object, const std::string& name, int depth) {
    check_limit(Limit::nesting, depth, "the file is nested more than {} deep");
    check(name.size() <= kMaxName, "the file has a name of over {} bytes", kMaxName);
    count(object.value.is<std::string>() ? std::ssize(object.value.get<std::string>()) : 0);
    const std::string maker = object.kind == Kind::call ? global_name(*object.callee) : "";
    if (maker == "torch.Size") return visit(item(object.arguments, 0), name, depth + 1);
    if (object.kind == Kind::sequence || maker == "collections.deque") {
      Stored::Kind kind = Stored::Kind::list;
      if (object.is_tuple) kind = Stored::Kind::tuple;
      if (object.is_set) kind = Stored::Kind::set;
      return visit_items(kind, object.items, name, depth);
    }
    if (maker == "builtins.set" || maker == "builtins.frozenset")
      return visit_items(Stored::Kind::set, item(object.arguments, 0).items, name, depth);
    if (object.kind == Kind::dict || maker.starts_with("collections."))
      return visit_dict(object, name, depth);
    if (reads_arguments_ && maker == "argparse.Namespace" &&
        (!object.state || object.state->kind == Kind::dict)) {
      Stored arguments = object.state ? visit_dict(*object.state, name, depth) : Stored();
      arguments.kind = Stored::Kind::arguments;
      return arguments;
    }

    Stored stored = with_error_context(name.empty() ? "the saved object" : "'" + name + "'",
                                       [&] { return leaf(object, maker, depth); });
    const bool is_long_text =
        stored.value.is<std::string>() && stored.value.get<std::string>().size() > kMaxName;
    const bool has_value = stored.kind == Stored::Kind::plain || stored.kind == Stored::Kind::array;
    leaves_.emplace_back(name, has_value && !is_long_text ? stored.value : Value());
    return stored;
  }

  static std::string child_name(const std::string& name, const std::string& key) {
    return name.empty() ? key : name + "." + key;
  }

  Stored visit_items(Stored::Kind kind, const std::vector<const Pickled*>& items, const std::string& name,
                     int depth) {
    Stored stored{kind};
    for (size_t i = 0; i < items.size(); ++i)
      stored.items.push_back(visit(*items[i], child_name(name, std::to_string(i)), depth + 1));
    return stored;
  }

  Stored visit_dict(const Pickled& object, const std::string& name, int depth) {
    Stored stored{Stored::Kind::dict};
    const std::vector<const Pickled*> items = dict_items(object);
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const size_t leaves_before = leaves_.size();
      Stored key = items[i]->kind == Kind::plain ? Stored{.value = items[i]->value}
                                                 : visit(*items[i], name, depth + 1);
      leaves_.resize(leaves_before);  // The parts of a key, such as a tuple, are not leaves.
      const std::string text = key_text(key);
      stored.items.push_back(std::move(key));
      stored.items.push_back(visit(*items[i + 1], child_name(name, text), depth + 1));
    }
    return stored;
  }

  static std::string key_text(const Stored& key) {
    if (key.items.empty())
      return key.value.is<std::string>() ? key.value.get<std::string>() : to_string(key.value);
    std::vector<std::string> parts;
    for (const Stored& part : key.items) parts.push_back(key_text(part));
    return join(parts, ".");
  }

  Stored leaf(const Pickled& object, const std::string& maker, int depth) {
    const auto unread = [](std::string_view what) { return Stored{Stored::Kind::unread, what}; };
    if (object.kind == Kind::plain) return {.value = object.value};
    if (object.kind == Kind::long_integer) return {Stored::Kind::long_integer, object.value};
    if (object.kind == Kind::bytes || maker == "_codecs.encode" || maker == "builtins.bytes")
      return {Stored::Kind::bytes, std::string_view(counted(bytes_of(object)))};
    if (maker == "builtins.bytearray") {
      const std::string bytes = object.arguments->items.empty() ? "" : bytes_of(item(object.arguments, 0));
      return {Stored::Kind::bytes, std::string_view(counted(bytes))};
    }
    if (object.kind == Kind::global) {
      const std::optional<DType> dtype = dtype_named(global_name(object));
      return dtype ? Stored{.value = *dtype} : unread(global_name(object));
    }
    check(object.kind == Kind::call, "it is a bare storage. Save a tensor over it");
    if (maker == "torch.torch_version.TorchVersion" || maker == "torch.device") {
      std::vector<std::string> parts;
      for (const Pickled* part : object.arguments->items) parts.push_back(key_text({.value = part->value}));
      return {.value = std::string_view(counted(join(parts, ":")))};
    }
    // Early releases of Python 3.11 save an enumerator as an attribute of its class.
    if (depth > 0 && maker == "builtins.getattr" && item(object.arguments, 0).kind == Kind::global) {
      const std::string owner = global_name(item(object.arguments, 0));
      if (makes_a_plain_object(owner)) return unread(owner);
    }
    const bool is_other_numpy = (is_numpy(maker, "scalar") && !holds_numbers(item(object.arguments, 0))) ||
                                (is_numpy(maker, "_reconstruct") && !holds_numbers(item(object.state, 2)));
    if (depth > 0 && (is_other_numpy || makes_a_plain_object(maker)) && !holds_a_tensor(object))
      return unread(is_other_numpy ? "numpy.ndarray" : maker);
    return {is_numpy(maker, "_reconstruct") ? Stored::Kind::array : Stored::Kind::plain,
            rebuild(object, depth)};
  }

  // No object is searched twice: had it held a tensor, the file would have been refused the first time.
  bool holds_a_tensor(const Pickled& root) {
    std::vector<const Pickled*> pending{&root};
    while (!pending.empty()) {
      const Pickled* object = pending.back();
      pending.pop_back();
      if (!object || !searched_.insert(object).second) continue;
      if (object->kind == Kind::persistent) return true;
      pending.insert(pending.end(), object->items.begin(), object->items.end());
      pending.insert(pending.end(), {object->arguments, object->state});
    }
    return false;
  }

  const std::string& counted(const std::string& text) {
    count(std::ssize(text));
    return text;
  }

  // Counts a visit that copies that many bytes. A shared object is visited once for each reference to it, so
  // without this limit a small file could take very long to read.
  void count(int64_t bytes) {
    visits_ += 1 + bytes / kBytesInValue;
    check_limit(Limit::pickle_values, visits_, "the file holds more than {} values");
  }

  Tensor array(const Pickled& dtype, const Shape& shape, bool fortran_order, const Pickled& data) {
    const Bytes bytes = Bytes::copy_of(counted(bytes_of(data)));
    const auto& byte_order = item(dtype.state, 1).value.get<std::string>();
    const auto& code = item(dtype.arguments, 0).value.get<std::string>();
    return numpy_array(byte_order + code, shape, fortran_order, bytes);
  }

  // Does the work of one of the functions by which PyTorch and NumPy rebuild a tensor or an array.
  Value rebuild(const Pickled& call, int depth) {
    check_limit(Limit::nesting, depth, "the file is nested more than {} deep");
    const Pickled* arguments = call.arguments;
    const std::string name = global_name(*call.callee);
    if (name == "torch._utils._rebuild_tensor" || name == "torch._utils._rebuild_tensor_v2" ||
        name == "torch._utils._rebuild_tensor_v3")
      return tensor(arguments, name.ends_with('3'));
    if (name == "torch._utils._rebuild_parameter" || name == "torch._utils._rebuild_parameter_with_state") {
      const Pickled& data = item(arguments, 0);
      check(data.kind == Kind::call, "a parameter's record is damaged");
      return rebuild(data, depth + 1);
    }
    if (name == "torch._tensor._rebuild_from_type_v2") {
      const std::string type = global_name(item(arguments, 1));
      check(type == "torch.Tensor", "it is of the tensor subclass {}, whose behaviour lives in Python", type);
      return rebuild({.kind = Kind::call, .callee = &item(arguments, 0), .arguments = &item(arguments, 2)},
                     depth + 1);
    }
    if (is_numpy(name, "scalar")) return array(item(arguments, 0), {}, false, item(arguments, 1)).item();
    if (is_numpy(name, "_reconstruct")) {
      return array(item(call.state, 2), shape_of(item(call.state, 1)), item(call.state, 3).value.as<bool>(),
                   item(call.state, 4));
    }
    fail(
        "it is made by {}, and Taper reads only dense tensors in dicts and lists. Save the model's "
        "state_dict(), or export it with torch.export.save",
        name);
  }

  // The arguments are storage, offset, sizes, strides, requires_grad, hooks, (in v3) dtype, and flags.
  Tensor tensor(const Pickled* arguments, bool has_dtype) {
    const StorageId id(item(arguments, 0));
    Spec spec{shape_of(item(arguments, 2)), id.dtype, shape_of(item(arguments, 3))};
    if (has_dtype) {
      const std::string name = global_name(item(arguments, 6));
      const std::optional<DType> dtype = dtype_named(name);
      check(dtype.has_value(), "dtype {} is not supported", name);
      spec.dtype = *dtype;
    }
    std::shared_ptr<Storage>& storage = storages_[id.key];
    if (!storage) storage = open_(id.key, spec.dtype);
    Tensor result =
        make_tensor(storage, spec, checked_add(id.offset, item(arguments, 1).value.as<int64_t>()));
    const size_t flags_index = has_dtype ? 7 : 6;
    if (arguments->items.size() <= flags_index) return result;
    // The flags are a dict that says whether the tensor is a negated or conjugated view of its storage.
    const std::vector<const Pickled*>& flags = arguments->items.back()->items;
    for (size_t i = 0; i + 1 < flags.size(); i += 2) {
      if (!flags[i + 1]->value.as<bool>()) continue;
      const auto& flag = flags[i]->value.get<std::string>();
      check(flag == "neg" || flag == "conj", "the tensor flag '{}' is not known", flag);
      count(nbytes(result));
      result = flag == "neg" ? -result : conj_physical(result);
    }
    return result;
  }

  OpenStorage open_;
  bool reads_arguments_;
  std::map<std::string, std::shared_ptr<Storage>> storages_;
  std::unordered_set<const Pickled*> searched_;
  Leaves leaves_;
  int64_t visits_ = 0;
};

// A legacy file is five pickles (a magic number, a version, the system, the object and the storages' keys),
// and then each storage as its length and its data. A length counts elements, whose size only the object
// tells, so the object is walked twice: first for the dtypes, and then with the data.
TorchFile read_legacy(const Bytes& bytes, bool reads_arguments) {
  Unpickler unpickler(bytes);
  for (int i = 0; i < 3; ++i) unpickler.load();
  const Pickled& root = unpickler.load();
  std::map<std::string, DType> dtypes;
  ObjectReader(
      [&](const std::string& key, DType dtype) {
        dtypes.emplace(key, dtype);
        return nullptr;
      },
      reads_arguments)
      .walk(root);
  const Pickled& keys = unpickler.load();
  std::map<std::string, Bytes> payloads;
  int64_t position = unpickler.position();
  for (const Pickled* key : keys.items) {
    const auto dtype = dtypes.find(key->value.get<std::string>());
    check(dtype != dtypes.end(), "a storage belongs to no tensor");
    const Bytes data =
        bytes.slice(position + 8, checked_mul(bytes.number<int64_t>(position), itemsize(dtype->second)));
    payloads[dtype->first] = data;
    position += 8 + data.size;
  }
  return ObjectReader([&](const std::string& key, DType dtype) { return storage_over(payloads[key], dtype); },
                      reads_arguments)
      .walk(root);
}

}  // namespace

TorchFile read_torch_file(const Bytes& bytes, const NoteEntry& note, bool reads_arguments) {
  if (is_legacy_torch_file(bytes)) return read_legacy(bytes, reads_arguments);
  if (!is_zip(bytes)) fail("this is not a file of torch.save: {}", describe_foreign_file(bytes));
  ZipReader zip(bytes);
  return read_torch_archive(zip, note, reads_arguments);
}

TorchFile read_torch_archive(ZipReader& zip, const NoteEntry& note, bool reads_arguments) {
  check(zip.enter_folder_of("data.pkl"), "this zip archive is not a PyTorch file: it has no data.pkl");
  check(!zip.has("constants.pkl"),
        "this is a TorchScript archive. Export the original model with torch.export.save");
  check(!zip.has("byteorder") || zip.read("byteorder").text() == "little",
        "the file was written on a big-endian machine");
  check(!zip.has(kCheckpointMark) || zip.read(kCheckpointMark).text() == kCheckpointVersion,
        "the checkpoint is from a newer Taper");
  Unpickler unpickler(zip.read("data.pkl"));
  const auto open_storage = [&](const std::string& key, DType dtype) {
    std::shared_ptr<Storage> storage = storage_over(zip.read_payload("data/" + key), dtype);
    if (note) note(storage.get(), "data/" + key);
    return storage;
  };
  return ObjectReader(open_storage, reads_arguments || zip.has(kCheckpointMark)).walk(unpickler.load());
}

bool is_checkpoint(const Bytes& bytes) {
  if (!is_zip(bytes)) return false;
  ZipReader zip(bytes);
  return zip.enter_folder_of(kCheckpointMark);
}

}  // namespace taper::detail
