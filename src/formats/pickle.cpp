#include "formats/pickle.h"

#include <taper/ops.h>

#include <functional>

#include "formats/dtypes.h"
#include "formats/tensor_files.h"
#include "formats/unpickler.h"
#include "formats/zip.h"

namespace taper::detail {
namespace {

using Kind = Pickled::Kind;
using Leaves = std::vector<std::pair<std::string, Value>>;

// Shared objects are visited once for each reference, which a small file can make very many.
constexpr int64_t kMaxVisits = 2'000'000;
constexpr size_t kMaxName = 1000;
constexpr const char* kMark = ".taper_checkpoint";
constexpr std::string_view kVersion = "1";

const Pickled& item(const Pickled* sequence, size_t index) {
  check(sequence && sequence->kind == Kind::sequence && index < sequence->items.size(),
        "a tensor's record is damaged");
  return *sequence->items[index];
}

std::string global_name(const Pickled& object) {
  return object.kind == Kind::global ? object.value.get<std::string>() : "an object";
}

Shape shape_of(const Pickled& sequence) {
  Shape shape;
  for (const Pickled* size : sequence.items) shape.push_back(size->value.as<int64_t>());
  return shape;
}

// A persistent id is ("storage", class, key, device, count).
struct StorageId {
  explicit StorageId(const Pickled& id) : key(item(id.arguments, 2).value.get<std::string>()) {
    const std::string type = global_name(item(id.arguments, 1));
    const std::optional<DType> found = find_dtype(&DTypeNames::storage, type.substr(type.rfind('.') + 1));
    check(found || type.ends_with(".UntypedStorage"), "storage of type {} is not supported", type);
    dtype = found.value_or(DType::uint8);
  }
  std::string key;
  DType dtype;
};

class Walker {
 public:
  using OpenStorage = std::function<std::shared_ptr<Storage>(const std::string& key, DType dtype)>;
  explicit Walker(OpenStorage open) : open_(std::move(open)) {}

  TorchFile walk(const Pickled& root) && {
    Stored stored = visit(root, "", 0);
    return {std::move(stored), std::move(leaves_)};
  }

 private:
  Stored visit(const Pickled& object, const std::string& name, int depth) {
    check(depth <= kMaxStoredDepth && name.size() <= kMaxName,
          "the file is nested more than {} deep, or has a name of over {} bytes", kMaxStoredDepth, kMaxName);
    check(++visits_ <= kMaxVisits, "the file holds more than {} values", kMaxVisits);
    const auto child = [&](const std::string& key) { return name.empty() ? key : name + "." + key; };
    Stored stored{.value = object.kind == Kind::plain ? object.value : Value()};
    if (object.kind == Kind::plain) {
      const bool long_text =
          object.value.is<std::string>() && object.value.get<std::string>().size() > kMaxName;
      leaves_.emplace_back(name, long_text ? Value() : object.value);
    } else if (object.kind == Kind::sequence) {
      stored.kind = object.is_tuple ? Stored::Kind::tuple : Stored::Kind::list;
      for (size_t i = 0; i < object.items.size(); ++i)
        stored.items.push_back(visit(*object.items[i], child(std::to_string(i)), depth + 1));
    } else if (object.kind == Kind::dict ||
               (object.kind == Kind::call && global_name(*object.callee).starts_with("collections."))) {
      stored.kind = Stored::Kind::dict;
      for (size_t i = 0; i + 1 < object.items.size(); i += 2) {
        const Value& key = object.items[i]->value;
        stored.items.push_back({.value = key});
        stored.items.push_back(visit(*object.items[i + 1],
                                     child(key.is<std::string>() ? key.get<std::string>() : to_string(key)),
                                     depth + 1));
      }
    } else if (object.kind == Kind::call) {
      leaves_.emplace_back(name, about(name.empty() ? "the saved object" : "'" + name + "'",
                                       [&] { return rebuild(*object.callee, object.arguments, depth); }));
      stored.value = leaves_.back().second;
    }
    return stored;
  }

  Value rebuild(const Pickled& callee, const Pickled* arguments, int depth) {
    check(depth <= kMaxStoredDepth, "the file is nested more than {} deep", kMaxStoredDepth);
    const std::string name = global_name(callee);
    if (name == "torch._utils._rebuild_tensor_v2" || name == "torch._utils._rebuild_tensor_v3")
      return tensor(arguments, name.ends_with('3'));
    if (name == "torch._utils._rebuild_parameter" || name == "torch._utils._rebuild_parameter_with_state") {
      const Pickled& data = item(arguments, 0);
      check(data.kind == Kind::call, "a parameter's record is damaged");
      return rebuild(*data.callee, data.arguments, depth + 1);
    }
    if (name == "torch._tensor._rebuild_from_type_v2") {
      const std::string type = global_name(item(arguments, 1));
      check(type == "torch.Tensor", "it is of the tensor subclass {}, whose behaviour lives in Python", type);
      return rebuild(item(arguments, 0), &item(arguments, 2), depth + 1);
    }
    // These stand beside the weights in many checkpoints, and hold none.
    for (const char* incidental : {"torch.Size", "torch.device", "_codecs.encode", "__builtin__.set",
                                   "builtins.set", "argparse.Namespace"}) {
      if (name == incidental) return {};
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
      const auto* row = std::ranges::find_if(
          kDTypeNames, [&](const DTypeNames& r) { return name == "torch." + to_string(r.dtype); });
      check(row != std::end(kDTypeNames), "dtype {} is not supported", name);
      spec.dtype = row->dtype;
    }
    std::shared_ptr<Storage>& storage = storages_[id.key];
    if (!storage) storage = open_(id.key, spec.dtype);
    Tensor result = make_tensor(storage, spec, item(arguments, 1).value.as<int64_t>());
    if (arguments->items.size() <= (has_dtype ? 7U : 6U)) return result;
    const std::vector<const Pickled*>& flags = arguments->items.back()->items;
    for (size_t i = 0; i + 1 < flags.size(); i += 2) {
      if (!flags[i + 1]->value.as<bool>()) continue;
      const auto& flag = flags[i]->value.get<std::string>();
      check(flag == "neg" || flag == "conj", "the tensor flag '{}' is not known", flag);
      result = flag == "neg" ? -result : conj_physical(result);
    }
    return result;
  }

  OpenStorage open_;
  std::map<std::string, std::shared_ptr<Storage>> storages_;
  Leaves leaves_;
  int64_t visits_ = 0;
};

// Five pickles (magic, version, system, object, keys), then each storage as its length and its data.
// A length counts elements, whose size only the object tells, so the object is walked twice.
TorchFile read_legacy(const Bytes& bytes) {
  Unpickler unpickler(bytes);
  for (int i = 0; i < 3; ++i) unpickler.load();
  const Pickled& root = unpickler.load();
  std::map<std::string, DType> dtypes;
  Walker([&](const std::string& key, DType dtype) { return dtypes.emplace(key, dtype), nullptr; }).walk(root);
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
  return Walker([&](const std::string& key, DType dtype) { return storage_over(payloads[key], dtype); })
      .walk(root);
}

std::string little_endian(uint64_t value, size_t size) {
  return {reinterpret_cast<const char*>(&value), size};
}
std::string pickled(std::string_view text) { return "X" + little_endian(text.size(), 4) + std::string(text); }
std::string pickled(int64_t value) { return "\x8a\x08" + little_endian(value, 8); }

std::string pickled(const Shape& shape) {
  std::string text = "(";
  for (const int64_t size : shape) text += pickled(size);
  return text + "t";
}

// A call that rebuilds a contiguous tensor like `t` over storage `key`.
std::string pickled(const Tensor& t, const std::string& key) {
  const std::string type(names_of(t.dtype()).storage);
  const bool typed = !type.empty();
  const std::string storage = "(" + pickled("storage") +
                              (typed ? "ctorch\n" + type + "\n" : "ctorch.storage\nUntypedStorage\n") +
                              pickled(key) + pickled("cpu") + pickled(typed ? t.numel() : nbytes(t)) + "tQ";
  return format("ctorch._utils\n_rebuild_tensor_v{}\n(", typed ? 2 : 3) + storage + pickled(int64_t{0}) +
         pickled(t.shape()) + pickled(dense_strides(t.shape())) + "\x89" + "ccollections\nOrderedDict\n)R" +
         (typed ? "" : "ctorch\n" + to_string(t.dtype()) + "\n") + "tR";
}

class Pickler {
 public:
  explicit Pickler(AtomicFile& file) : zip_(file) {}

  void finish(const Stored& root, bool marked) {
    zip_.add("archive/byteorder", {"little"});
    zip_.add("archive/version", {"3\n"});
    if (marked) zip_.add(std::string("archive/") + kMark, {kVersion});
    add(root, 0);
    zip_.add("archive/data.pkl", {"\x80\x02", text_, "."});
    zip_.finish();
  }

 private:
  void add(const Stored& stored, int depth) {
    check(depth <= kMaxStoredDepth && ++count_ <= kMaxVisits,
          "a file holds at most {} values, nested at most {} deep", kMaxVisits, kMaxStoredDepth);
    if (stored.kind == Stored::Kind::plain) return add(stored.value);
    const bool is_dict = stored.kind == Stored::Kind::dict;
    const bool is_tuple = stored.kind == Stored::Kind::tuple;
    text_ += is_dict ? "}(" : is_tuple ? "(" : "](";
    for (const Stored& item : stored.items) add(item, depth + 1);
    text_ += is_dict ? "u" : is_tuple ? "t" : "e";
  }

  void add(const Value& value) {
    if (value.is<Tensor>()) {
      const auto& t = value.get<Tensor>();
      check(!is_meta(t), "a meta tensor has no data");
      const auto [place, added] = keys_.try_emplace(view_key(t), std::to_string(keys_.size()));
      if (added) zip_.add("archive/data/" + place->second, {raw_bytes(t.contiguous())});
      text_ += pickled(t, place->second);
    } else if (value.is<std::string>()) {
      text_ += pickled(std::string_view(value.get<std::string>()));
    } else if (value.is_none()) {
      text_ += "N";
    } else if (const auto& number = value.get<Scalar>(); number.is_floating_point()) {
      text_ += "G" + little_endian(__builtin_bswap64(std::bit_cast<uint64_t>(number.to<double>())), 8);
    } else {
      check(!number.is_complex(), "the complex number {} cannot be saved. Put it in a tensor", number);
      text_ += number.is_integer() ? pickled(number.to<int64_t>()) : number.to<bool>() ? "\x88" : "\x89";
    }
  }

  ZipWriter zip_;
  std::string text_;
  std::map<std::string, std::string> keys_;  // Tied tensors stay tied.
  int64_t count_ = 0;
};

}  // namespace

TorchFile read_torch_file(const Bytes& bytes,
                          const std::function<void(const Storage*, const std::string&)>& note) {
  if (is_legacy_torch_file(bytes)) return read_legacy(bytes);
  ZipReader zip(bytes);
  check(zip.enter_folder_of("data.pkl"), "this zip archive is not a PyTorch file: it has no data.pkl");
  check(!zip.has("constants.pkl"),
        "this is a TorchScript archive. Export the original model with torch.export.save");
  check(!zip.has("byteorder") || zip.read("byteorder").text() == "little",
        "the file was written on a big-endian machine");
  check(!zip.has(kMark) || zip.read(kMark).text() == kVersion, "the checkpoint is from a newer Taper");
  Unpickler unpickler(zip.read("data.pkl"));
  return Walker([&](const std::string& key, DType dtype) {
           auto storage = storage_over(zip.read("data/" + key, false), dtype);
           if (note) note(storage.get(), "data/" + key);
           return storage;
         })
      .walk(unpickler.load());
}

void write_torch_file(const TensorDict& tensors, AtomicFile& file) {
  Stored root{Stored::Kind::dict};
  for (const auto& [name, t] : tensors)
    root.items.insert(root.items.end(), {{.value = std::string_view(name)}, {.value = t}});
  Pickler(file).finish(root, false);
}

void write_checkpoint(const Stored& root, AtomicFile& file) { Pickler(file).finish(root, true); }

bool is_checkpoint(const Bytes& bytes) {
  if (!is_zip(bytes)) return false;
  ZipReader zip(bytes);
  return zip.enter_folder_of(kMark);
}

}  // namespace taper::detail
