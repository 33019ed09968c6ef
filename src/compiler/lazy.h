// Lazy tracing. The user's code runs on every call, but its operators are only noted down. When it needs
// data, or ends, the notes are a graph, which is compiled once and found again by all that it consists of. So
// a branch, a size or a number that has changed makes another graph, and none is ever replayed wrongly.
#pragma once

#include <list>

#include "base/mutex.h"
#include "compiler/compiled.h"

namespace taper::detail {

class LazyCompiler {
 public:
  explicit LazyCompiler(double budget);

  // Every tensor that `body` leaves alive has its data and its history by the end.
  void run(FunctionRef<void()> body);
  std::shared_ptr<Compiled> find(const std::string& key, Device device, FunctionRef<Graph()> make);
  int64_t compilations() const { return compilations_; }

 private:
  double budget_;
  Mutex mutex_;
  std::list<std::pair<std::string, std::shared_ptr<Compiled>>> graphs_;  // The latest to be used is first.
  std::atomic<int64_t> compilations_{0};
};

}  // namespace taper::detail
