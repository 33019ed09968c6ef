// The fuzz targets of the parsers.
#include "targets.h"

#include <taper/cancel.h>

#include <chrono>

#include "core/dispatch/schema.h"
#include "formats/containers/pickle.h"
#include "formats/packed/packed_file.h"
#include "formats/tensors/tensor_files.h"
#include "graph/expression.h"
#include "runtime/files/loading.h"
#include "runtime/inputs.h"
#include "runtime/session.h"

namespace taper::detail::fuzz {
namespace {

// A graph may loop for ever, or ask for any amount of work. It must then stop when it is told to.
constexpr auto kPatience = std::chrono::milliseconds(300);
constexpr int64_t kMemory = int64_t{64} << 20;

void read_all(const TensorDict& tensors) {
  for (const auto& [name, tensor] : tensors) tensor.clone();
}

void feed_archive(std::string_view input) {
  const Bytes bytes = Bytes::copy_of(input);
  if (input.find("archive_format") == std::string_view::npos &&
      input.find("program.json") == std::string_view::npos)
    return read_all(read_tensors(bytes, input.size() % 8 == 0));
  const Program program = load_bytes(bytes, "fuzzed", {.quiet = true});
  program.session_().run(sample_leaves(program.session_()));
}

// Its checksum is mended, or no change to the graph would get past that.
void feed_packed(std::string_view input) {
  const Bytes bytes = Bytes::copy_of(input);
  if (const std::optional<int64_t> size = is_packed_file(bytes) ? packed_header_size(bytes) : std::nullopt) {
    const uint32_t sum = checksum_of(input.substr(0, *size));
    std::memcpy(bytes.data + *size, &sum, sizeof sum);
  }
  for (const bool optimize : {true, false}) {
    const Program program = load_bytes(bytes, "fuzzed", {.optimize = optimize, .quiet = true});
    for (const Signature::Input& given : program.session_().model().signature.inputs)
      program.session_().model().signature.describe(given);
    for (const Tensor& t : as_tensors(program.session_().run(sample_leaves(program.session_())))) {
      if (t.defined()) t.clone();
    }
    read_all(program.state_dict());
  }
}

void feed_safetensors(std::string_view input) {
  const Bytes bytes = Bytes::copy_of(input);
  if (!is_shard_index(bytes)) return read_all(read_safetensors(bytes));
  read_all(read_shards(bytes, [](const std::string&) { return TensorDict{{"weight", tensor({1.0F})}}; }));
}

void feed_expression(std::string_view input) {
  const std::array<std::string, 4> names{"a", "b", "c", "d"};
  const Expression expression(
      input, [](const VariableName& name) { return static_cast<int>(to_string(name).size() % 4); });
  expression.show(names);
  expression.evaluate(std::array<Scalar, 4>{3, 0, std::numeric_limits<int64_t>::min(), -1});
  expression.evaluate(std::array<Scalar, 4>{std::numeric_limits<int64_t>::max(), 2.5, true, 7});
}

using Target = std::pair<std::string_view, void (*)(std::string_view)>;
constexpr Target kTargets[] = {
  {"archive", feed_archive},
  {"expression", feed_expression},
  {"graph", feed_graph},
  {"hipify", feed_hipify},
  {"npy", [](std::string_view input) { read_npy(Bytes::copy_of(input)).clone(); }},
  {"operator", feed_operator},
  {"packed", feed_packed},
  {"pickle", [](std::string_view input) { read_all(read_tensors(Bytes::copy_of(input), false)); }},
  {"safetensors", feed_safetensors},
  {"schema", [](std::string_view input) { Schema{std::string(input)}; }},
#ifdef TAPER_FUZZ_TEXT
  {"chat_template", feed_chat_template},
  {"tokenizer", feed_tokenizer},
#endif
};

}  // namespace

std::string feed(std::string_view target, std::string_view input) {
  const Target* found = std::ranges::find(kTargets, target, &Target::first);
  check(found != std::end(kTargets), "there is no fuzz target '{}'", target);
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  const CancelGuard guard([&] { return std::chrono::steady_clock::now() > deadline; });
  const int64_t limit = get_limit(Limit::allocation_bytes);
  set_limit(Limit::allocation_bytes, kMemory);
  std::string message;
  try {
    found->second(input);
  } catch (const Error& error) {
    message = error.what();
  }
  set_limit(Limit::allocation_bytes, limit);
  return message;
}

}  // namespace taper::detail::fuzz
