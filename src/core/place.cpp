#include "core/place.h"

#include <algorithm>

namespace taper::detail {

constinit thread_local const Places* current_places = nullptr;

Places only(Place place) {
  return std::make_shared<Places::element_type>(1, std::make_shared<const Place>(std::move(place)));
}

Places joined(const Places& a, const Places& b) {
  if (!a || !b || a == b) return a ? a : b;
  auto all = *a;
  for (const auto& place : *b) {
    if (all.size() < kMostPlaces && std::ranges::find(*a, place) == a->end()) all.push_back(place);
  }
  return all.size() == a->size() ? a : std::make_shared<Places::element_type>(std::move(all));
}

}  // namespace taper::detail
