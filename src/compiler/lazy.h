// Lazy tracing, which is how taper.compile works.
//
// The user's code runs on every call, but its operators are only recorded. When the code needs data, or ends,
// the recorded graph runs. It is compiled once, and cached by its operators, shapes and constants. A branch,
// a size or a number that has changed thus makes another graph, and there are no guards that could be missed.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "compiler/compiled.h"

namespace taper::detail {

class LazyCompiler {
 public:
  // `budget` is the memory budget for the activations that are saved for gradients. See partition().
  explicit LazyCompiler(double budget);

  // Runs `body` with lazy tracing. By the end, every tensor that is still alive has its data and its autograd
  // history.
  void run(FunctionRef<void()> body);
  // The cached graph with this key. If there is none, `make` supplies it.
  std::shared_ptr<Compiled> find(const std::string& key, Device device, FunctionRef<Graph()> make);
  // How many graphs have been added to the cache so far.
  int64_t compilations() const { return compilations_; }

 private:
  struct CachedGraph {
    std::string key;
    std::shared_ptr<Compiled> compiled;
  };

  double budget_;
  Mutex mutex_;
  std::list<CachedGraph> graphs_;  // The most recently used is first.
  std::atomic<int64_t> compilations_{0};
};

}  // namespace taper::detail
