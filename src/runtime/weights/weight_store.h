// The weights that a program and its clones share, some of which may be held only in packed form.
#pragma once

#include "base/mutex.h"
#include "runtime/weights/residue.h"

namespace taper::detail {

// A program that only runs needs each weight once. So the store gives back the memory of a weight that it has
// packed, and unpacks it again when something first asks for its values.
class WeightStore {
 public:
  // `tilings` are the weights that a .taper file holds only in packed form. They have no values yet.
  explicit WeightStore(std::vector<Tiling> tilings);

  // Packs the weights of an optimized graph, and releases each one that can be rebuilt exactly from its
  // packed form. No user may have been given any weight yet.
  void pack_and_release(Graph& graph);
  // Gives every weight its values, for good. No version changes, as the values are those that the weights
  // always had. SessionWeights::values() calls this.
  void restore();
  // Does so only if this storage is among those that have no values.
  void restore_if_absent(const Storage& storage);

 private:
  // A weight that has no values, and how to rebuild them.
  struct Absent {
    Tiling tiling;
    Residue residue;
  };

  Mutex mutex_;
  std::atomic<bool> is_whole_;  // Whether no weight is absent. It is read without the lock.
  std::vector<Absent> absent_;
  std::set<Storage*> never_filled_;  // The storages of the file's tilings, whose memory is not initialized.
};

}  // namespace taper::detail
