// Extended grapheme clusters, by the rules of Unicode's annex 29.
#pragma once

#include <string_view>

namespace taper::text::tokenization {

// The end of the cluster that starts at `at`.
size_t end_of_grapheme_cluster(std::string_view text, size_t at);

}  // namespace taper::text::tokenization
