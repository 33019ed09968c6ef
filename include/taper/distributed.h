// Communication between the processes of a job, as in torch.distributed. Link the CMake target
// taper::distributed.
//
//   namespace dist = taper::distributed;
//   dist::init_process_group();  // Under torchrun, mpirun or srun.
//   dist::all_reduce(x);
//   const dist::Work work = dist::broadcast(y, 0, {.async_op = true});
//   work.wait();
//
// Every rank of a group must call the same collectives in the same order. A rank number counts within the
// whole job, unless a comment says otherwise. Tensors that are sent to each other must agree in dtype and in
// their number of elements. The tensors of one call must be on one device, and the call starts after the work
// on that device's current stream. A list has one tensor for each member of the group. Leave out the `site`
// parameter: it tells the flight recorder where the call was made.
#pragma once

#include <taper/tensor.h>

#include <chrono>
#include <source_location>
#include <string>

namespace taper::detail::cluster {

struct Group;
struct Task;

// The call stack of a collective, innermost frame first.
struct Site {
  struct Frame {
    std::string function, file;
    int64_t line;
  };

  Site(std::source_location where) : frames{Frame{where.function_name(), where.file_name(), where.line()}} {}
  explicit Site(std::vector<Frame> stack) : frames(std::move(stack)) {}

  // Returns the same site, marked as a call that Taper makes for the program. `why` must be a constant.
  Site on_behalf(std::string_view why) const {
    Site site = *this;
    site.purpose = why;
    return site;
  }

  std::vector<Frame> frames;
  std::string_view purpose;
};

}  // namespace taper::detail::cluster

namespace taper::distributed {

// How a reduction combines the ranks' values. `band`, `bor` and `bxor` are bitwise, and need integers or
// bool. `avg` needs floating-point or complex numbers.
enum class ReduceOp : uint8_t { sum, product, min, max, band, bor, bxor, avg };

// Options of init_process_group().
struct InitOptions {
  // "gloo", "mpi" or "ucc". The default is the first of those that is installed. "nccl" or "rccl" adds the
  // vendor's library to that default, for tensors on a GPU.
  std::string backend = {};
  // How the ranks find each other: "env://" (the default), "tcp://HOST:PORT" or "file://PATH".
  std::string init_method = {};
  // How long to wait for the other ranks, at the start and in each collective.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // The number of ranks, and this process's rank. -1 takes the values that the launcher set.
  int world_size = -1, rank = -1;
};

// Returns the back ends whose plug-ins are installed beside the library.
std::vector<std::string> available_backends();

// Joins the job. It returns once all ranks have called it.
void init_process_group(const InitOptions& options = {});

// Returns whether this process is in a job.
bool is_initialized();

// Finishes this rank's collectives and sends, and leaves the job. Ending the process does the same.
void destroy_process_group();

// A set of ranks that run collectives together. Copies of a ProcessGroup refer to the same group.
class ProcessGroup {
 public:
  // Refers to the default group, which has all ranks of the job.
  ProcessGroup() = default;

  // Returns this process's rank within the group, or -1 if the process is not a member.
  int rank() const;
  // Returns the number of members.
  int size() const;
  // Returns the members' ranks in the whole job, in ascending order.
  std::vector<int> ranks() const;
  // Returns "0" for the default group, and "1", "2" and so on for the groups that new_group() made.
  std::string name() const;
  // Returns the name of the job's back end.
  std::string backend() const;

  // For Taper's own use.
  explicit ProcessGroup(std::shared_ptr<detail::cluster::Group> group) : shared_(std::move(group)) {}
  std::shared_ptr<detail::cluster::Group> group_() const;

 private:
  std::shared_ptr<detail::cluster::Group> shared_;
};

// Returns this process's rank within the group, or -1 if the process is not a member.
inline int get_rank(const ProcessGroup& group = {}) { return group.rank(); }

// Returns the number of ranks in the group.
inline int get_world_size(const ProcessGroup& group = {}) { return group.size(); }

// Makes a group of some ranks. Every rank of the job must call it, member or not. On a rank that is not a
// member, the group's collectives do nothing.
ProcessGroup new_group(std::vector<int> ranks, std::optional<std::chrono::milliseconds> timeout = {},
                       detail::cluster::Site site = std::source_location::current());

// A collective that has been started. Leave its tensors alone until it has completed, and keep their memory
// alive until then, even if wait() times out.
class Work {
 public:
  // Makes a Work that has already completed.
  Work() = default;

  // Waits for the collective. It throws Error if the job has failed, or if `timeout` passes first. After a
  // timeout it can be called again.
  void wait(std::optional<std::chrono::milliseconds> timeout = {}) const;
  // Returns whether wait() would return or throw at once.
  bool is_completed() const;
  // Waits for a receive, and returns the sender's rank.
  int source_rank() const;

  // For Taper's own use.
  explicit Work(std::shared_ptr<detail::cluster::Task> task) : task_(std::move(task)) {}

 private:
  std::shared_ptr<detail::cluster::Task> task_;
};

// Options that every collective takes.
struct Options {
  // The ranks that take part. The default is all ranks of the job.
  ProcessGroup group = {};
  // Returns at once, instead of waiting. Call wait() on the result.
  bool async_op = false;
};

// Combines `tensor` over all ranks, and leaves the result in `tensor` on every rank.
Work all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::sum, const Options& options = {},
                detail::cluster::Site site = std::source_location::current());

// Combines `tensor` over all ranks. Only the tensor of rank `dst` changes.
Work reduce(const Tensor& tensor, int dst, ReduceOp op = ReduceOp::sum, const Options& options = {},
            detail::cluster::Site site = std::source_location::current());

// Copies the tensor of rank `src` to all other ranks.
Work broadcast(const Tensor& tensor, int src, const Options& options = {},
               detail::cluster::Site site = std::source_location::current());

// Collects every rank's `tensor` in `gather_list` on rank `dst`. The other ranks pass an empty list.
Work gather(const Tensor& tensor, const TensorList& gather_list, int dst, const Options& options = {},
            detail::cluster::Site site = std::source_location::current());

// Gives each rank one tensor of the `scatter_list` of rank `src`. The other ranks pass an empty list.
Work scatter(const Tensor& tensor, const TensorList& scatter_list, int src, const Options& options = {},
             detail::cluster::Site site = std::source_location::current());

// Collects every rank's `tensor` in `tensor_list` on every rank.
Work all_gather(const TensorList& tensor_list, const Tensor& tensor, const Options& options = {},
                detail::cluster::Site site = std::source_location::current());

// Combines entry i of every rank's `input_list` into the `output` of member i.
Work reduce_scatter(const Tensor& output, const TensorList& input_list, ReduceOp op = ReduceOp::sum,
                    const Options& options = {},
                    detail::cluster::Site site = std::source_location::current());

// Sends entry i of `input_list` to member i, and receives entry i of `output_list` from member i. Each pair
// of ranks may use its own sizes.
Work all_to_all(const TensorList& output_list, const TensorList& input_list, const Options& options = {},
                detail::cluster::Site site = std::source_location::current());

// Waits until all ranks have called it.
Work barrier(const Options& options = {}, detail::cluster::Site site = std::source_location::current());

// Like all_gather(), but collects into one tensor, along its first dimension.
Work all_gather_single(const Tensor& output, const Tensor& input, const Options& options = {},
                       detail::cluster::Site site = std::source_location::current());

// Like reduce_scatter(), but splits one input evenly along its first dimension.
Work reduce_scatter_single(const Tensor& output, const Tensor& input, ReduceOp op = ReduceOp::sum,
                           const Options& options = {},
                           detail::cluster::Site site = std::source_location::current());

// Like all_to_all(), but splits one input and one output along their first dimensions. The splits are even
// unless their sizes are given.
Work all_to_all_single(const Tensor& output, const Tensor& input,
                       const std::vector<int64_t>& output_split_sizes = {},
                       const std::vector<int64_t>& input_split_sizes = {}, const Options& options = {},
                       detail::cluster::Site site = std::source_location::current());

// Sends a tensor to rank `dst`. It may wait for the matching recv(). Messages with the same sender and tag
// arrive in order.
Work send(const Tensor& tensor, int dst, int tag = 0, const Options& options = {},
          detail::cluster::Site site = std::source_location::current());

// Receives a tensor from rank `src`, or from any rank if `src` is not given.
Work recv(const Tensor& tensor, std::optional<int> src = {}, int tag = 0, const Options& options = {},
          detail::cluster::Site site = std::source_location::current());

// Writes this rank's record of its latest collectives to a file, and returns the file's path.
std::string dump_flight_recorder();

}  // namespace taper::distributed
