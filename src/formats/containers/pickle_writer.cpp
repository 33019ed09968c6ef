// Writing the files of torch.save.
#include "base/dtype_names.h"
#include "formats/containers/pickle.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {
namespace {

// The opcodes of pickle's protocol 2 that the writer uses, by Python's names.
namespace opcodes {
constexpr const char* kProtocol2 = "\x80\x02";
constexpr const char* kStop = ".";
constexpr const char* kMark = "(";
constexpr const char* kNone = "N";
constexpr const char* kNewTrue = "\x88";
constexpr const char* kNewFalse = "\x89";
constexpr const char* kLong1 = "\x8a";
constexpr const char* kBinFloat = "G";
constexpr const char* kBinUnicode = "X";
constexpr const char* kGlobal = "c";
constexpr const char* kTuple = "t";
constexpr const char* kEmptyTuple = ")";
constexpr const char* kEmptyList = "]";
constexpr const char* kAppends = "e";
constexpr const char* kEmptyDict = "}";
constexpr const char* kSetItems = "u";
constexpr const char* kReduce = "R";
constexpr const char* kNewObj = "\x81";
constexpr const char* kBuild = "b";
constexpr const char* kBinPersId = "Q";
}  // namespace opcodes

std::string little_endian(uint64_t value, size_t size) {
  return {reinterpret_cast<const char*>(&value), size};
}

std::string pickled(std::string_view text) {
  return opcodes::kBinUnicode + little_endian(text.size(), 4) + std::string(text);
}

std::string pickled(int64_t value) { return opcodes::kLong1 + little_endian(8, 1) + little_endian(value, 8); }

std::string pickled_global(std::string_view module, std::string_view name) {
  return format("{}{}\n{}\n", opcodes::kGlobal, module, name);
}

// `items` are pickled already.
std::string pickled_tuple(const std::vector<std::string>& items) {
  return opcodes::kMark + join(items, "") + opcodes::kTuple;
}

std::string pickled(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(pickled(size));
  return pickled_tuple(sizes);
}

std::string pickled_number(const Scalar& number) {
  check(!number.is_complex(), "the complex number {} cannot be saved. Put it in a tensor", number);
  if (number.is_integer()) return pickled(number.to<int64_t>());
  if (number.is_bool()) return number.to<bool>() ? opcodes::kNewTrue : opcodes::kNewFalse;
  const uint64_t big_endian = __builtin_bswap64(std::bit_cast<uint64_t>(number.to<double>()));
  return opcodes::kBinFloat + little_endian(big_endian, 8);
}

// Protocol 2 has no opcode for bytes. It holds a text with one character for each byte, and a call that
// encodes the text as Latin-1.
std::string pickled_bytes(std::string_view bytes) {
  std::string text;
  for (const uint8_t byte : bytes) {
    if (byte >= 0x80) text += static_cast<char>(0xC0 | byte >> 6);
    text += static_cast<char>(byte >= 0x80 ? 0x80 | (byte & 0x3F) : byte);
  }
  return pickled_global("_codecs", "encode") + pickled_tuple({pickled(text), pickled("latin1")}) +
         opcodes::kReduce;
}

// Returns a call that rebuilds a contiguous tensor like `t` over the storage `key`. A dtype that has no class
// of storage needs the third version of PyTorch's function, which takes the dtype as an argument.
std::string pickled_tensor(const Tensor& t, const std::string& key) {
  const DTypeNames& names = names_of(t.dtype());
  const bool is_typed = !names.storage.empty();
  const std::string storage_class =
      is_typed ? pickled_global("torch", names.storage) : pickled_global("torch.storage", "UntypedStorage");
  const int64_t storage_size = is_typed ? t.numel() : nbytes(t);
  const std::string storage = pickled_tuple({pickled("storage"), storage_class, pickled(key), pickled("cpu"),
                                             pickled(storage_size)}) +
                              opcodes::kBinPersId;
  const std::string offset = pickled(int64_t{0});
  const std::string requires_grad = opcodes::kNewFalse;
  const std::string hooks =
      pickled_global("collections", "OrderedDict") + opcodes::kEmptyTuple + opcodes::kReduce;
  std::vector<std::string> arguments{
    storage, offset, pickled(t.shape()), pickled(dense_strides(t.shape())), requires_grad, hooks};
  if (!is_typed) arguments.push_back(pickled_global("torch", names.torch));
  const char* function = is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3";
  return pickled_global("torch._utils", function) + pickled_tuple(arguments) + opcodes::kReduce;
}

// Writes each tensor's data to the archive as it meets the tensor, and the pickle last.
class Pickler {
 public:
  explicit Pickler(ByteSink& file) : zip_(file) {}

  void finish(const Stored& root, bool marked) {
    zip_.add("archive/byteorder", {"little"});
    zip_.add("archive/version", {"3\n"});
    if (marked) zip_.add(std::string("archive/") + kCheckpointMark, {kCheckpointVersion});
    add(root, 0);
    zip_.add("archive/data.pkl", {opcodes::kProtocol2, text_, opcodes::kStop});
    zip_.finish();
  }

 private:
  void add(const Stored& stored, int depth) {
    check_limit(Limit::nesting, depth, "a file is nested at most {} deep");
    ++count_;
    check_limit(Limit::pickle_values, count_, "a file holds at most {} values");
    using enum Stored::Kind;
    check(stored.kind <= arguments, "an object that was not read cannot be written");
    if (stored.kind == plain) return add(stored.value);
    if (stored.kind == bytes || stored.kind == long_integer) {
      const auto& data = stored.value.get<std::string>();
      text_ +=
          stored.kind == bytes ? pickled_bytes(data) : opcodes::kLong1 + little_endian(data.size(), 1) + data;
      return;
    }
    const auto [start, finish] = brackets_of(stored.kind);
    text_ += start + opcodes::kMark;
    for (const Stored& item : stored.items) add(item, depth + 1);
    text_ += finish;
  }

  // Returns the opcodes before and after a container's items. A dict or a list is made empty and then filled.
  static std::pair<std::string, std::string> brackets_of(Stored::Kind kind) {
    using namespace opcodes;
    if (kind == Stored::Kind::dict) return {kEmptyDict, kSetItems};
    if (kind == Stored::Kind::list) return {kEmptyList, kAppends};
    if (kind == Stored::Kind::tuple) return {"", kTuple};
    if (kind == Stored::Kind::set)
      return {pickled_global("builtins", "set") + kMark + kEmptyList,
              std::string(kAppends) + kTuple + kReduce};
    return {pickled_global("argparse", "Namespace") + kEmptyTuple + kNewObj + kEmptyDict,
            std::string(kSetItems) + kBuild};
  }

  void add(const Value& value) {
    if (value.is<Tensor>()) {
      const auto& t = value.get<Tensor>();
      check(!is_meta(t), "a meta tensor has no data");
      const auto [entry, is_new] = keys_.try_emplace(view_key(t), std::to_string(keys_.size()));
      const std::string& key = entry->second;
      if (is_new) zip_.add("archive/data/" + key, {raw_bytes(t.cpu().contiguous())});
      text_ += pickled_tensor(t, key);
    } else if (value.is<std::string>()) {
      text_ += pickled(std::string_view(value.get<std::string>()));
    } else if (value.is<DType>()) {
      text_ += pickled_global("torch", names_of(value.get<DType>()).torch);
    } else if (value.is_none()) {
      text_ += opcodes::kNone;
    } else {
      text_ += pickled_number(value.get<Scalar>());
    }
  }

  ZipWriter zip_;
  std::string text_;
  std::map<std::string, std::string> keys_;  // Storage keys by view_key(), so that tied tensors stay tied.
  int64_t count_ = 0;
};

}  // namespace

void write_torch_file(const TensorDict& tensors, ByteSink& file) {
  Stored root{Stored::Kind::dict};
  for (const auto& [name, t] : tensors)
    root.items.insert(root.items.end(), {{.value = std::string_view(name)}, {.value = t}});
  write_torch_file(root, file);
}

void write_torch_file(const Stored& root, ByteSink& file) { Pickler(file).finish(root, false); }

void write_checkpoint(const Stored& root, ByteSink& file) { Pickler(file).finish(root, true); }

}  // namespace taper::detail
