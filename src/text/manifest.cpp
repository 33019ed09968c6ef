#include "text/manifest.h"

#include <algorithm>
#include <array>

#include "runtime/session.h"

namespace taper::text {
namespace {

constexpr int64_t kManifestVersion = 1;
// In the order of the enumerations.
constexpr std::array<std::string_view, 9> kTaskNames{"embedding",           "reranking",
                                                     "text-classification", "token-classification",
                                                     "text-generation",     "text2text-generation",
                                                     "speech-to-text",      "ctc",
                                                     "object-detection"};
constexpr std::array<std::string_view, 3> kExecutionNames{"packed", "stepwise", "whole"};

template <class Enum>
Enum named(std::span<const std::string_view> names, const Json& member) {
  const auto found = std::ranges::find(names, member.string());
  check(found != names.end(), "the {} '{}' is unknown", member.name(), member.string());
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string to_string(Task task) { return std::string(kTaskNames.at(static_cast<size_t>(task))); }

Manifest::Manifest(const Program& program) {
  const std::string& path = program.session_().path();
  const auto file = program.extra_files().find(kTextManifestFile);
  check(file != program.extra_files().end(),
        "{}: the file has no tokenizer or task. Export the model with `python -m taper.export NAME -o FILE`",
        path);
  with_error_context(format("{}: {}", path, kTextManifestFile), [&] {
    document_ = std::make_shared<JsonDocument>(file->second);
    const Json root = document_->root();
    const int64_t version = root["version"].integer();
    check(version == kManifestVersion, "it has version {}, and this release of Taper reads version {}",
          version, kManifestVersion);
    name = root["name"].string();
    task = named<Task>(kTaskNames, root["task"]);
    execution = named<Execution>(kExecutionNames, root["execution"]);
    max_length = root["max_length"].integer();
    check(max_length > 0, "max_length must be positive, not {}", max_length);
  });
}

}  // namespace taper::text
