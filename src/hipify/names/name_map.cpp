#include "hipify/names/name_map.h"

#include <algorithm>

#include "base/check.h"
#include "hipify/names/file_names.h"
#include "hipify/syntax/lexer.h"

namespace taper::detail::hipify {

std::string no_equivalent_warning(std::string_view cuda, std::string_view advice) {
  return format("{} has no HIP equivalent. {}", cuda, advice);
}

NameMap::NameMap(const Options& options)
    : options_(options), custom_(options.custom_map.begin(), options.custom_map.end()) {
  constexpr size_t kMaxKeyBytes = 1000;
  if (options.extension) custom_.emplace("CUDA_LAUNCH_BLOCKING=1", "AMD_SERIALIZE_KERNEL=3");
  for (const auto& [key, replacement] : custom_) {
    check(!key.empty(), "the custom map has an empty key, for '{}'", replacement);
    check(key.size() <= kMaxKeyBytes, "a key of the custom map has {} bytes, and the limit is {}", key.size(),
          kMaxKeyBytes);
    key_lengths_.insert(key.size());
    key_first_bytes_.set(static_cast<unsigned char>(key[0]));
  }
}

std::optional<NameEntry> NameMap::find(std::string_view cuda) const {
  const std::optional<NameEntry> entry = find_name(cuda);
  if (entry && entry->library == kPyTorch && !options_.extension) return std::nullopt;
  return entry;
}

Mapping NameMap::map_name(std::string_view cuda, const NameEntry& entry) const {
  if (options_.roc && !entry.roc.empty()) return {std::string(entry.roc), entry.library, ""};
  Mapping mapping{std::string(entry.hip), entry.library, ""};
  if (entry.advice.empty()) {
    if (options_.roc && is_among(entry.library, "cuBLAS cuSPARSE cuSOLVER cuRAND"))
      mapping.warning =
          format("{} has no roc form, and became {}. That needs the hip library's header and handle.", cuda,
                 entry.hip);
  } else if (entry.hip.empty()) {
    mapping.warning = no_equivalent_warning(cuda, entry.advice);
  } else if (has_substring(entry.hip, "/")) {  // A header.
    mapping.warning = format("{} became {}. {}", cuda, entry.hip, entry.advice);
  } else {
    mapping.warning =
        format("{} has no HIP equivalent: it became {}, as in PyTorch, but ROCm does not declare that. {}",
               cuda, entry.hip, entry.advice);
  }
  return mapping;
}

std::optional<Mapping> NameMap::map_header(std::string_view path) const {
  // A path such as <cub> is not one of CUDA's headers, although the word is in the table.
  if (path.find_first_of("./") == std::string_view::npos) return std::nullopt;
  if (const std::optional<NameEntry> entry = find(path)) return map_name(path, *entry);
  if (options_.extension && path.starts_with("THC") && !path.starts_with("THCP"))
    return Mapping{hip_file_path(path, Naming::mirror), kPyTorch, ""};

  // The table may have an entry for a folder that holds the header. The outermost such folder counts.
  constexpr size_t kMaxFolderBytes = 64;  // No folder in the table is longer.
  const std::string_view head = path.substr(0, kMaxFolderBytes);
  for (size_t slash = head.find('/'); slash != std::string_view::npos; slash = head.find('/', slash + 1)) {
    const std::optional<NameEntry> folder = find_name(head.substr(0, slash + 1));
    if (!folder) continue;
    if (folder->library == kPyTorch && !options_.extension)
      return Mapping{"", kPyTorch,
                     format("{} is PyTorch's header for CUDA. Pass --extension to map it.", path)};
    Mapping mapping = map_name(path, *folder);
    if (folder->library == kPyTorch) {
      mapping.replacement = hip_file_path(path, Naming::mirror);
    } else if (mapping.replacement.ends_with('/')) {
      mapping.replacement += path.substr(slash + 1);
    }
    return mapping;
  }
  return std::nullopt;
}

bool NameMap::may_have_custom_keys(std::string_view source) const {
  // Searching the source for a few keys is quicker than trying the map at each token.
  constexpr size_t kMaxKeysToSearch = 4;
  if (custom_.size() > kMaxKeysToSearch) return true;
  return std::ranges::any_of(custom_, [&](const auto& entry) { return has_substring(source, entry.first); });
}

std::optional<NameMap::CustomMatch> NameMap::match_custom(std::string_view text, size_t at) const {
  if (at >= text.size() || !key_first_bytes_[static_cast<unsigned char>(text[at])]) return std::nullopt;
  for (const size_t length : key_lengths_) {
    const size_t end = at + length;
    if (end > text.size()) continue;
    const bool ends_inside_word = end < text.size() && is_word_byte(text[end - 1]) && is_word_byte(text[end]);
    if (ends_inside_word) continue;
    const auto found = custom_.find(text.substr(at, length));
    if (found == custom_.end()) continue;
    // If `a` maps to `b::a` and the text already reads `b::a` here, an earlier run has translated it.
    const auto [key, replacement] = *found;
    const size_t key_offset = replacement.find(key);
    const bool is_translated =
        key_offset <= at && text.substr(at - key_offset, replacement.size()) == replacement;
    return CustomMatch{length, is_translated ? key : replacement};
  }
  return std::nullopt;
}

}  // namespace taper::detail::hipify
