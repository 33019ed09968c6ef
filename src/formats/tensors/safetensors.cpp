// Reading and writing safetensors. A file is the header's length in 8 bytes, a JSON header that gives each
// tensor's dtype, shape and range of bytes, and then the row-major data.
#include "base/dtype_names.h"
#include "formats/containers/json.h"
#include "formats/containers/json_writer.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {
namespace {

constexpr int64_t kMaxHeader = 100'000'000;  // The format's own limit.

Tensor read_entry(const Json& entry, const Bytes& data) {
  const std::optional<DType> dtype = find_dtype(&DTypeNames::safetensors, entry["dtype"].string());
  if (!dtype) fail("dtype {} is not supported", entry["dtype"].string());
  Spec spec{{}, *dtype};
  for (const Json& size : entry["shape"].items()) spec.shape.push_back(size.integer());
  const std::vector<Json> range = entry["data_offsets"].items();
  check(range.size() == 2, "data_offsets must be a start and an end");
  const Bytes bytes = data.slice(range[0].integer(), range[1].integer() - range[0].integer());
  const int64_t needed = nbytes(allocate(spec, true));
  check(needed == bytes.size, "{} of shape {} needs {} bytes, but has {}", spec.dtype, spec.shape, needed,
        bytes.size);
  return make_tensor(storage_over(bytes, spec.dtype), spec);
}

}  // namespace

bool is_safetensors(const Bytes& bytes) {
  return bytes.size > 8 && bytes.text()[8] == '{' && bytes.number<uint64_t>(0) <= kMaxHeader;
}

TensorDict read_safetensors(const Bytes& bytes) {
  const auto length = bytes.number<int64_t>(0);
  const JsonDocument header(bytes.slice(8, length).text());
  const Bytes data = bytes.slice(8 + length, bytes.size - 8 - length);
  TensorDict tensors;
  for (const Json& entry : header.root().members()) {
    if (entry.name() == "__metadata__") continue;
    check(!tensors.contains(entry.name()), "tensor '{}' appears twice", entry.name());
    tensors[entry.name()] =
        with_error_context(format("tensor '{}'", entry.name()), [&] { return read_entry(entry, data); });
  }
  return tensors;
}

void write_safetensors(const TensorDict& tensors, AtomicFile& file) {
  // The format allows no gaps, so the widest elements go first to keep all of them aligned.
  std::vector<const TensorDict::value_type*> by_width;
  for (const auto& item : tensors) by_width.push_back(&item);
  std::ranges::stable_sort(by_width, std::greater(),
                           [](const auto* item) { return itemsize(item->second.dtype()); });
  std::map<std::string_view, int64_t> starts;
  int64_t end = 0;
  for (const auto* item : by_width) {
    starts[item->first] = end;
    end += nbytes(item->second);
  }

  JsonObject entries;
  for (const auto& [name, t] : tensors) {
    const std::string_view dtype = names_of(t.dtype()).safetensors;
    check(!dtype.empty() && name != "__metadata__", "safetensors cannot hold a tensor of {} named '{}'",
          t.dtype(), name);
    JsonObject entry;
    entry.add("dtype", dtype)
        .encoded("shape", json_integers(t.shape()))
        .encoded("data_offsets", json_integers(std::array{starts[name], starts[name] + nbytes(t)}));
    entries.add(name, entry);
  }
  std::string header = entries.text();
  header.resize(round_up(std::ssize(header), 8), ' ');
  const uint64_t length = header.size();
  file.write({reinterpret_cast<const char*>(&length), sizeof length});
  file.write(header);
  for (const auto* item : by_width) file.write(raw_bytes(item->second.cpu().contiguous()));
}

}  // namespace taper::detail
