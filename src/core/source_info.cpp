#include "core/source_info.h"

#include <algorithm>
#include <utility>

namespace taper::detail {

SourceInfos single_source(SourceInfo source) {
  return std::make_shared<SourceInfos::element_type>(1,
                                                     std::make_shared<const SourceInfo>(std::move(source)));
}

SourceInfos merge_sources(const SourceInfos& a, const SourceInfos& b) {
  if (!a || !b || a == b) return a ? a : b;
  auto all = *a;
  for (const auto& source : *b) {
    const bool is_new = std::ranges::find(*a, source) == a->end();
    if (is_new && all.size() < kMaxSources) all.push_back(source);
  }
  return all.size() == a->size() ? a : std::make_shared<SourceInfos::element_type>(std::move(all));
}

}  // namespace taper::detail
