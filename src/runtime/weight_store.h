// The weights that a program and its clones share, some of which may be held only in packed form.
#pragma once

#include "base/mutex.h"
#include "runtime/residue.h"

namespace taper::detail {

// A program that only runs needs each weight once. So the store gives back the memory of a weight that it has
// packed, and unpacks it again when something first asks for its values.
class WeightStore {
 public:
  // Those weights have no values yet.
  explicit WeightStore(std::vector<Tiling> tilings);

  // Packs the weights of an optimized graph, and releases those that can be made again exactly from that.
  // No one else may have seen them yet.
  void pack_and_release(Graph& graph);
  // From now on every weight has its values. It changes no stamp, as to everyone else nothing has changed.
  void restore();

 private:
  struct Absent {
    Tiling tiling;
    Residue residue;
  };

  Mutex mutex_;
  std::atomic<bool> is_whole_;
  std::vector<Absent> absent_;
  std::set<Storage*> never_filled_;
};

}  // namespace taper::detail
