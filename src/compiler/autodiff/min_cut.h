// The minimum cut of a flow network, found by Dinic's algorithm for the maximum flow.
#pragma once

#include <cstddef>
#include <limits>
#include <vector>

namespace taper::detail {

class FlowNetwork {
 public:
  static constexpr size_t kSource = 0;
  static constexpr size_t kSink = 1;
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  // The count includes the source and the sink.
  explicit FlowNetwork(size_t vertices) : leaving_(vertices) {}

  void connect(size_t from, size_t to, double capacity);
  // For each vertex, whether it lies on the sink's side of the cut. Among the minimum cuts, this is the one
  // with the fewest vertices on that side. Every path from the source to the sink must have a bounded arc.
  std::vector<bool> min_cut();

 private:
  // Arcs are stored in pairs: arc `i ^ 1` is the reverse of arc `i`.
  struct Arc {
    size_t to;
    double residual;  // The capacity that is not yet used.
  };

  // For each vertex, the length of its shortest path to the sink over arcs with residual capacity, or -1.
  std::vector<int> distances_to_sink() const;
  // Adds flow until every shortest path from the source has a full arc.
  void add_blocking_flow(const std::vector<int>& distance);
  // Sends as much flow as fits along the path, and then shortens the path to just before its first full arc.
  void augment(std::vector<size_t>& path);

  std::vector<Arc> arcs_;
  std::vector<std::vector<size_t>> leaving_;  // By vertex: the arcs that leave it.
};

}  // namespace taper::detail
