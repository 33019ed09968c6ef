#include "hipify/vocabulary.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "hipify/lexer.h"
#include "hipify/paths.h"

namespace taper::detail::hipify {

std::string no_equivalent(std::string_view cuda, std::string_view advice) {
  return format("{} has no HIP equivalent. {}", cuda, advice);
}

Vocabulary::Vocabulary(const Options& options)
    : options_(options), custom_(options.custom_map.begin(), options.custom_map.end()) {
  if (options.extension) custom_.emplace("CUDA_LAUNCH_BLOCKING=1", "AMD_SERIALIZE_KERNEL=3");
  for (const auto& [key, target] : custom_) {
    check(!key.empty(), "the custom map has an empty key, for '{}'", target);
    check(key.size() <= kMostKeyBytes, "a key of the custom map has {} bytes, and the limit is {}",
          key.size(), kMostKeyBytes);
    lengths_.insert(key.size());
    first_bytes_.set(static_cast<unsigned char>(key[0]));
  }
}

std::optional<Name> Vocabulary::find(std::string_view cuda) const {
  const std::optional<Name> name = find_name(cuda);
  return name && name->library == kPyTorch && !options_.extension ? std::nullopt : name;
}

Mapping Vocabulary::mapped(std::string_view cuda, const Name& name) const {
  if (options_.roc && !name.roc.empty()) return {std::string(name.roc), name.library, ""};
  Mapping mapping{std::string(name.hip), name.library, ""};
  if (name.advice.empty()) {
    if (options_.roc && is_among(name.library, "cuBLAS cuSPARSE cuSOLVER cuRAND"))
      mapping.warning =
          format("{} has no roc form, and became {}. That needs the hip library's header and handle.", cuda,
                 name.hip);
  } else if (name.hip.empty()) {
    mapping.warning = no_equivalent(cuda, name.advice);
  } else if (name.hip.find('/') != std::string_view::npos) {
    mapping.warning = format("{} became {}. {}", cuda, name.hip, name.advice);
  } else {
    mapping.warning =
        format("{} has no HIP equivalent: it became {}, as in PyTorch, but ROCm does not declare that. {}",
               cuda, name.hip, name.advice);
  }
  return mapping;
}

std::optional<Mapping> Vocabulary::header(std::string_view path) const {
  // A path such as <cub> is no header of CUDA's, though the word is in the table.
  if (path.find_first_of("./") == std::string_view::npos) return {};
  if (const std::optional<Name> name = find(path)) return mapped(path, *name);
  if (options_.extension && path.starts_with("THC") && !path.starts_with("THCP"))
    return Mapping{hip_file_path(path, Naming::mirror), kPyTorch, ""};
  const std::string_view head = path.substr(0, 64);  // No folder in the table is longer.
  for (size_t end = 0; (end = head.find('/', end) + 1) != 0;) {
    const std::optional<Name> folder = find_name(head.substr(0, end));
    if (!folder) continue;
    if (folder->library == kPyTorch && !options_.extension)
      return Mapping{"", kPyTorch,
                     format("{} is PyTorch's header for CUDA. Pass --extension to map it.", path)};
    Mapping mapping = mapped(path, *folder);
    if (folder->library == kPyTorch) {
      mapping.target = hip_file_path(path, Naming::mirror);
    } else if (mapping.target.ends_with('/')) {
      mapping.target += path.substr(end);
    }
    return mapping;
  }
  return {};
}

bool Vocabulary::may_have_custom(std::string_view source) const {
  // Searching for a few keys is quicker than asking at each token.
  return custom_.size() > 4 || std::ranges::any_of(custom_, [&](const auto& entry) {
           return memmem(source.data(), source.size(), entry.first.data(), entry.first.size()) != nullptr;
         });
}

std::optional<Vocabulary::Custom> Vocabulary::custom(std::string_view text, size_t at) const {
  if (at >= text.size() || !first_bytes_[static_cast<unsigned char>(text[at])]) return {};
  for (const size_t length : lengths_) {
    const size_t end = at + length;
    if (end > text.size() || (end < text.size() && is_word_byte(text[end - 1]) && is_word_byte(text[end])))
      continue;
    const auto found = custom_.find(text.substr(at, length));
    if (found == custom_.end()) continue;
    // Where `a` maps to `b::a`, and that is what stands here, it has been translated already.
    const auto [key, target] = *found;
    const size_t inside = target.find(key);
    const bool is_done = inside <= at && text.substr(at - inside, target.size()) == target;
    return Custom{length, is_done ? key : target};
  }
  return {};
}

}  // namespace taper::detail::hipify
