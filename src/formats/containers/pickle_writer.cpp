// Writing the files of torch.save.
#include "formats/containers/pickle.h"
#include "formats/dtypes.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {
namespace {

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
  explicit Pickler(ByteSink& file) : zip_(file) {}

  void finish(const Stored& root, bool marked) {
    zip_.add("archive/byteorder", {"little"});
    zip_.add("archive/version", {"3\n"});
    if (marked) zip_.add(std::string("archive/") + kCheckpointMark, {kCheckpointVersion});
    add(root, 0);
    zip_.add("archive/data.pkl", {"\x80\x02", text_, "."});
    zip_.finish();
  }

 private:
  void add(const Stored& stored, int depth) {
    check_limit(Limit::nesting, depth, "a file is nested at most {} deep");
    check_limit(Limit::pickle_values, ++count_, "a file holds at most {} values");
    if (stored.kind == Stored::Kind::plain) return add(stored.value);
    check(stored.kind <= Stored::Kind::dict,
          "a file holds only tensors, numbers and strings, in dicts, lists and tuples");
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
      if (added) zip_.add("archive/data/" + place->second, {raw_bytes(t.cpu().contiguous())});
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

void write_torch_file(const TensorDict& tensors, ByteSink& file) {
  Stored root{Stored::Kind::dict};
  for (const auto& [name, t] : tensors)
    root.items.insert(root.items.end(), {{.value = std::string_view(name)}, {.value = t}});
  write_torch_file(root, file);
}

void write_torch_file(const Stored& root, ByteSink& file) { Pickler(file).finish(root, false); }

void write_checkpoint(const Stored& root, ByteSink& file) { Pickler(file).finish(root, true); }

}  // namespace taper::detail
