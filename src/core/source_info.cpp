#include "core/source_info.h"

#include <algorithm>

namespace taper::detail {

SourceInfos only(SourceInfo place) {
  return std::make_shared<SourceInfos::element_type>(1, std::make_shared<const SourceInfo>(std::move(place)));
}

SourceInfos joined(const SourceInfos& a, const SourceInfos& b) {
  if (!a || !b || a == b) return a ? a : b;
  auto all = *a;
  for (const auto& place : *b) {
    if (all.size() < kMaxSources && std::ranges::find(*a, place) == a->end()) all.push_back(place);
  }
  return all.size() == a->size() ? a : std::make_shared<SourceInfos::element_type>(std::move(all));
}

}  // namespace taper::detail
