// Averages a model's gradients over a group while the backward pass runs. Gradients are gathered into buckets
// in the order in which they come, and each bucket is reduced once it and all before it are full.
#pragma once

#include <taper/io.h>

#include "autograd/tape.h"
#include "base/memory.h"
#include "distributed/collectives.h"

namespace taper::detail::cluster {

class Reducer : public std::enable_shared_from_this<Reducer> {
 public:
  Reducer(const TensorDict& parameters, distributed::ProcessGroup group, int64_t bucket_bytes, Site site);

  // After a forward pass that records: whether its backward pass is to be reduced.
  void prepare(bool reduces, Site site);
  // So is any later one that reaches these.
  void watch(const TensorList& outputs);

  const distributed::ProcessGroup group;
  // What a Replica keeps.
  bool syncs = true, broadcasts_buffers = true, has_stale_buffers = true;
  // The buffers that it broadcasts, which the group can find for as long as the model lives.
  const std::shared_ptr<TensorList> buffers = std::make_shared<TensorList>();

 private:
  struct Parameter {
    std::string name;
    Tensor tensor;
    std::shared_ptr<Leaf::Listener> listener = {};
    bool is_trained = false;
    size_t bucket = 0;
    int64_t offset = 0;  // In the bucket, in elements.
    // In this pass.
    bool has_come = false, is_new = false;
  };
  struct Bucket {
    std::vector<size_t> members;
    DType dtype;
    Device device;
    int64_t elements = 0;
    // In this pass.
    size_t awaited = 0;
    Tensor flat = {};
    bool is_in_place = false;
    distributed::Work work = {};
  };

  void fill_buckets(const std::vector<size_t>& order);
  void reset();
  void begin();
  void on_gradient(size_t index, bool is_new);
  void launch(Bucket& bucket);
  Tensor used_anywhere() const;
  void unpack(const Bucket& bucket, const Tensor& used) const;
  void finish();
  void follow_first_rank();

  std::vector<Parameter> parameters_;
  std::vector<Bucket> buckets_;
  int64_t bucket_bytes_;
  Site site_;
  int number_;  // Among the group's, so that two models' buckets are never taken for each other.
  std::optional<CacheAllowance> allowance_;  // So that each pass finds the last one's buckets still mapped.
  bool is_ordered_ = false, is_armed_ = false, is_running_ = false;
  size_t launched_ = 0;
  std::vector<size_t> arrivals_;
};

}  // namespace taper::detail::cluster
