// Averages a model's gradients over a group while the backward pass runs, as PyTorch's Reducer does.
// Gradients are packed into buckets in the order in which they arrive. A bucket's all-reduce starts once that
// bucket and all earlier buckets are full.
#pragma once

#include <taper/io.h>

#include "autograd/tape.h"
#include "base/memory.h"
#include "distributed/collectives/collectives.h"

namespace taper::detail::cluster {

class Reducer : public std::enable_shared_from_this<Reducer> {
 public:
  Reducer(const TensorDict& parameters, distributed::ProcessGroup group, int64_t bucket_bytes, Site site);

  // Call this for each forward pass that autograd records. `reduces` says whether its backward pass is
  // reduced.
  void prepare(bool reduces, Site site);
  // Also reduces any later backward pass that reaches these outputs.
  void watch(const TensorList& outputs);
  // Takes part in the other ranks' reduction without a gradient of its own, and leaves their mean in the
  // parameters' gradients.
  void shadow(Site site);
  TensorList parameters() const;

  // The state of Replica::begin_join().
  struct Join {
    bool divides_by_group_size;
    int active_ranks;  // How many ranks had data for the latest call.
    int source = 0;    // The first of those ranks.
    // The parameters' gradients from before this rank began to shadow the others.
    std::optional<TensorList> own_grads = {};
  };

  const distributed::ProcessGroup group;
  // The next five members are the state of the Replica that owns this object.
  bool syncs = true;  // False inside no_sync().
  bool broadcasts_buffers = true;
  bool has_stale_buffers = true;
  std::optional<Join> join;
  // The buffers that are broadcast. The group refers to this list for as long as the model lives.
  const std::shared_ptr<TensorList> buffers = std::make_shared<TensorList>();

 private:
  struct Parameter {
    std::string name;
    Tensor tensor;
    std::shared_ptr<AccumulateGrad::Listener> listener = {};
    bool is_trained = false;
    size_t bucket = 0;
    int64_t offset = 0;  // In the bucket, in elements.
    // The state of the current backward pass.
    bool has_arrived = false;
    bool is_new = false;  // This pass created the gradient, instead of adding to an older one.
  };
  struct Bucket {
    std::vector<size_t> members;  // Indices into `parameters_`.
    DType dtype;
    Device device;
    int64_t elements = 0;
    // The state of the current backward pass.
    size_t pending = 0;  // How many gradients have not arrived.
    Tensor flat = {};
    bool is_in_place = false;  // `flat` is a view of the only member's gradient.
    distributed::Work work = {};
  };

  // Assigns the parameters to buckets, in the given order.
  void assign_buckets(const std::vector<size_t>& order);
  // Clears the state of the last backward pass.
  void reset();
  // Starts a reduced backward pass, unless one is running.
  void begin();
  void on_gradient(size_t index, bool is_new);
  // Packs a bucket, and starts its all-reduce.
  void launch(Bucket& bucket);
  // Returns, for each parameter, whether any rank has a gradient for it. Undefined if all buckets are on the
  // CPU.
  Tensor used_anywhere() const;
  // Gives a reduced bucket's values to its parameters' gradients.
  void unpack(const Bucket& bucket, const Tensor& used) const;
  // Runs at the end of the backward pass: reduces the remaining buckets, and waits for all of them.
  void finish();
  // Rebuilds the buckets in the order in which the first member's gradients arrived.
  void rebuild_buckets();

  std::vector<Parameter> parameters_;
  std::vector<Bucket> buckets_;
  int64_t bucket_bytes_;
  Site site_;
  // The model's number within the group, so that the handshake never confuses two models' buckets.
  int number_;
  // Keeps the buckets' memory in the allocator's cache from one pass to the next.
  std::optional<CacheAllowance> allowance_;
  bool is_ordered_ = false;  // The buckets follow the measured order of the gradients.
  bool is_armed_ = false;    // The next backward pass will be reduced.
  bool is_running_ = false;
  size_t launched_ = 0;           // How many buckets have started their all-reduce in this pass.
  std::vector<size_t> arrivals_;  // The parameters, in the order in which their gradients arrived.
};

}  // namespace taper::detail::cluster
