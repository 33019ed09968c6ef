// Iterating over a data set in batches.
#pragma once

#include <taper/tensor.h>

namespace taper::data {

// Options of a DataLoader.
struct Options {
  // The number of examples in a batch.
  int64_t batch_size = 1;
  // `shuffle` draws a new order for each pass. `drop_last` leaves out a last batch that is not full.
  bool shuffle = false, drop_last = false;
  // The source of the shuffled order. Without one, the default generator is used.
  std::optional<Generator> generator = {};
};

// Returns the indices of each batch of one pass over `count` examples.
TensorList batch_indices(int64_t count, const Options& options);

// Splits tensors into batches. Use it in a range-based for loop, where each item is a TensorList with one
// batch of each tensor.
class DataLoader {
 public:
  // The first dimension of every tensor counts the examples.
  DataLoader(TensorList tensors, Options options);

  // The position in one pass.
  class Iterator {
   public:
    Iterator(const DataLoader& loader, TensorList batches) : loader_(&loader), batches_(std::move(batches)) {}
    TensorList operator*() const;
    Iterator& operator++() {
      ++next_;
      return *this;
    }
    bool operator==(std::default_sentinel_t /*end*/) const { return next_ == batches_.size(); }

   private:
    const DataLoader* loader_;
    TensorList batches_;
    size_t next_ = 0;
  };

  // Starts a new pass over the examples.
  Iterator begin() const { return {*this, batch_indices(tensors_[0].size(0), options_)}; }
  // Marks the end of a pass.
  static std::default_sentinel_t end() { return {}; }

 private:
  TensorList tensors_;
  Options options_;
};

}  // namespace taper::data
