// Reads a checkpoint that is split into several files, or shards, as the transformers library saves large
// models. A JSON index has a "weight_map" from each tensor's name to the name of its shard.
#include <set>

#include "base/text.h"
#include "formats/containers/json.h"
#include "formats/tensors/tensor_files.h"

namespace taper::detail {

bool is_shard_index(const Bytes& bytes) {
  const std::string_view text = without_byte_order_mark(bytes.text());
  return starts_like_json_object(text) && !is_safetensors(bytes) &&
         text.find("\"weight_map\"") != std::string_view::npos;
}

std::vector<std::string> shard_names(const Bytes& index) {
  const JsonDocument document(without_byte_order_mark(index.text()));
  std::set<std::string> names;
  for (const Json& entry : document.root()["weight_map"].members()) names.emplace(entry.string());
  return {names.begin(), names.end()};
}

TensorDict read_shards(const Bytes& index, FunctionRef<TensorDict(const std::string&)> open) {
  const JsonDocument document(without_byte_order_mark(index.text()));
  std::map<std::string, TensorDict> shards;
  TensorDict tensors;
  for (const Json& entry : document.root()["weight_map"].members()) {
    const std::string file(entry.string());
    check(file.find('/') == std::string::npos, "the index names '{}', but shards must lie in its own folder",
          file);
    // Each shard is opened once, when the index first names it.
    const auto [shard, is_new] = shards.try_emplace(file);
    if (is_new)
      shard->second = with_error_context(format("shard '{}', which must lie beside it", file),
                                         [&] { return open(file); });
    check(shard->second.contains(entry.name()),
          "shard '{}' has no tensor '{}'. Download the index and the shards of one revision", file,
          entry.name());
    tensors[entry.name()] = shard->second.at(entry.name());
  }
  return tensors;
}

}  // namespace taper::detail
