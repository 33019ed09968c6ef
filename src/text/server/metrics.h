// The server's counters, in Prometheus's text format.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>

#include "text/server/served_models.h"

namespace taper::text::server {

// The status under which a request is counted if its client went away first. The number is nginx's.
inline constexpr int kClientGone = 499;

// How much the server holds at this moment.
struct Load {
  int64_t connections;
  int64_t requests;
  int64_t body_bytes;
};

class Metrics {
 public:
  // `route` must come from the server's own table, so that no client can make the metrics grow.
  void count(std::string_view route, int status, double seconds);
  std::string text(const Load& load, const ServedModels& models) const;

 private:
  static constexpr std::array kBucketSeconds = {0.005, 0.01, 0.025, 0.05, 0.1,  0.25, 0.5,
                                                1.0,   2.5,  5.0,   10.0, 30.0, 60.0, 300.0};
  struct RouteCounts {
    std::map<int, int64_t> by_status;
    std::array<int64_t, kBucketSeconds.size()> at_most{};
    int64_t total = 0;
    double seconds = 0;
  };

  std::string requests_text() const;

  mutable std::mutex mutex_;
  std::map<std::string_view, RouteCounts> routes_;
};

}  // namespace taper::text::server
