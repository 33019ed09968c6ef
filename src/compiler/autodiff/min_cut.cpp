#include "compiler/autodiff/min_cut.h"

#include <algorithm>

namespace taper::detail {

void Network::connect(size_t from, size_t to, double capacity) {
  leaving_[from].push_back(arcs_.size());
  leaving_[to].push_back(arcs_.size() + 1);
  arcs_.insert(arcs_.end(), {{to, capacity}, {from, 0}});
}

std::vector<int> Network::distances() const {
  std::vector<int> distance(leaving_.size(), -1);
  std::vector<size_t> queue{kSink};
  distance[kSink] = 0;
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const size_t arc : leaving_[queue[i]]) {
      const size_t from = arcs_[arc].to;
      if (distance[from] >= 0 || arcs_[arc ^ 1].spare <= 0) continue;
      distance[from] = distance[queue[i]] + 1;
      queue.push_back(from);
    }
  }
  return distance;
}

// Fills every shortest path.
void Network::saturate(const std::vector<int>& distance) {
  std::vector<size_t> tried(leaving_.size());
  std::vector<size_t> path;
  for (size_t at = kSource;; at = path.empty() ? kSource : arcs_[path.back()].to) {
    if (at == kSink) {
      double flow = kUnbounded;
      for (const size_t arc : path) flow = std::min(flow, arcs_[arc].spare);
      for (const size_t arc : path) {
        arcs_[arc].spare -= flow;
        arcs_[arc ^ 1].spare += flow;
      }
      path.erase(std::ranges::find_if(path, [&](size_t arc) { return arcs_[arc].spare <= 0; }), path.end());
    } else if (tried[at] < leaving_[at].size()) {
      const size_t arc = leaving_[at][tried[at]];
      if (arcs_[arc].spare > 0 && distance[arcs_[arc].to] == distance[at] - 1)
        path.push_back(arc);
      else
        ++tried[at];
    } else if (path.empty()) {
      return;
    } else {
      ++tried[arcs_[path.back() ^ 1].to];
      path.pop_back();
    }
  }
}

std::vector<bool> Network::cut() && {
  std::vector<int> distance = distances();
  for (; distance[kSource] >= 0; distance = distances()) saturate(distance);
  std::vector<bool> beyond(distance.size());
  for (size_t i = 0; i < beyond.size(); ++i) beyond[i] = distance[i] >= 0;
  return beyond;
}

}  // namespace taper::detail
