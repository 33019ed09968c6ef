// Going through examples in batches.
#pragma once

#include <taper/tensor.h>

namespace taper::data {

struct Options {
  int64_t batch_size = 1;
  bool shuffle = false, drop_last = false;
  std::optional<Generator> generator = {};
};

// The indices of each batch of one pass over `count` examples.
TensorList batch_indices(int64_t count, const Options& options);

// Batches of tensors whose first dimension counts the examples. Each begin() starts a new pass.
class DataLoader {
 public:
  DataLoader(TensorList tensors, Options options);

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

  Iterator begin() const { return {*this, batch_indices(tensors_[0].size(0), options_)}; }
  static std::default_sentinel_t end() { return {}; }

 private:
  TensorList tensors_;
  Options options_;
};

}  // namespace taper::data
