// A minimum cut, by Dinic's maximum flow.
#pragma once

#include <cstddef>
#include <limits>
#include <vector>

namespace taper::detail {

class Network {
 public:
  static constexpr size_t kSource = 0, kSink = 1;
  static constexpr double kUnbounded = std::numeric_limits<double>::infinity();

  explicit Network(size_t vertices) : leaving_(vertices) {}

  void connect(size_t from, size_t to, double capacity);
  // By vertex: whether it lies on the sink's side, which is the smallest that it can be. Some cut must be
  // finite.
  std::vector<bool> cut() &&;

 private:
  struct Arc {  // Each is followed or preceded by its reverse.
    size_t to;
    double spare;
  };

  // How many arcs with spare capacity lead to the sink, or -1.
  std::vector<int> distances() const;
  void saturate(const std::vector<int>& distance);

  std::vector<Arc> arcs_;
  std::vector<std::vector<size_t>> leaving_;
};

}  // namespace taper::detail
