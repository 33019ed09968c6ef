// Shuffling and batching the examples of a data set.
#include <taper/data.h>
#include <taper/ops.h>

#include "base/check.h"

namespace taper::data {

using detail::check;

TensorList batch_indices(int64_t count, const Options& options) {
  check(options.batch_size > 0, "the batch size must be positive, not {}", options.batch_size);
  const Tensor order = options.shuffle ? randperm(count, options.generator, DType::int64) : arange(count);
  const int64_t used = options.drop_last ? count - count % options.batch_size : count;
  return used == 0 ? TensorList() : order.slice(0, 0, used).split(options.batch_size);
}

DataLoader::DataLoader(TensorList tensors, Options options)
    : tensors_(std::move(tensors)), options_(std::move(options)) {
  check(!tensors_.empty(), "there are no tensors");
  for (const Tensor& t : tensors_)
    check(t.size(0) == tensors_[0].size(0), "shapes {} and {} differ in their first size",
          tensors_[0].shape(), t.shape());
}

TensorList DataLoader::Iterator::operator*() const {
  TensorList batch;
  for (const Tensor& t : loader_->tensors_)
    batch.push_back(t.index_select(0, batches_[next_].to(t.device())));
  return batch;
}

}  // namespace taper::data
