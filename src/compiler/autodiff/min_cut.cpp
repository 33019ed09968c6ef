#include "compiler/autodiff/min_cut.h"

#include <algorithm>

namespace taper::detail {

void FlowNetwork::connect(size_t from, size_t to, double capacity) {
  leaving_[from].push_back(arcs_.size());
  leaving_[to].push_back(arcs_.size() + 1);
  arcs_.insert(arcs_.end(), {{to, capacity}, {from, 0}});
}

std::vector<int> FlowNetwork::distances_to_sink() const {
  std::vector<int> distance(leaving_.size(), -1);
  std::vector<size_t> queue{kSink};
  distance[kSink] = 0;
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const size_t arc : leaving_[queue[i]]) {
      const size_t from = arcs_[arc].to;
      if (distance[from] >= 0 || arcs_[arc ^ 1].residual <= 0) continue;
      distance[from] = distance[queue[i]] + 1;
      queue.push_back(from);
    }
  }
  return distance;
}

void FlowNetwork::augment(std::vector<size_t>& path) {
  double flow = kUnbounded;
  for (const size_t arc : path) flow = std::min(flow, arcs_[arc].residual);
  for (const size_t arc : path) {
    arcs_[arc].residual -= flow;
    arcs_[arc ^ 1].residual += flow;
  }
  const auto first_full = std::ranges::find_if(path, [&](size_t arc) { return arcs_[arc].residual <= 0; });
  path.erase(first_full, path.end());
}

// A depth-first search. It keeps its own stack, because a path can be as long as the model.
void FlowNetwork::add_blocking_flow(const std::vector<int>& distance) {
  std::vector<size_t> next_arc(leaving_.size());  // By vertex: how many of its arcs lead nowhere.
  std::vector<size_t> path;
  while (true) {
    const size_t at = path.empty() ? kSource : arcs_[path.back()].to;
    if (at == kSink) {
      augment(path);
    } else if (next_arc[at] < leaving_[at].size()) {
      const size_t arc = leaving_[at][next_arc[at]];
      if (arcs_[arc].residual > 0 && distance[arcs_[arc].to] == distance[at] - 1)
        path.push_back(arc);
      else
        ++next_arc[at];
    } else if (path.empty()) {
      return;
    } else {  // This vertex is a dead end, so go back one step.
      const size_t previous = arcs_[path.back() ^ 1].to;
      ++next_arc[previous];
      path.pop_back();
    }
  }
}

std::vector<bool> FlowNetwork::min_cut() {
  std::vector<int> distance = distances_to_sink();
  while (distance[kSource] >= 0) {
    add_blocking_flow(distance);
    distance = distances_to_sink();
  }
  std::vector<bool> is_on_sink_side(distance.size());
  for (size_t i = 0; i < is_on_sink_side.size(); ++i) is_on_sink_side[i] = distance[i] >= 0;
  return is_on_sink_side;
}

}  // namespace taper::detail
