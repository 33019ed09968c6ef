// Processes that work together. Link taper::distributed. Ranks are those of the whole job unless a comment
// says otherwise, and every rank of a group must call the same collectives in the same order.
//
//   namespace dist = taper::distributed;
//   dist::init_process_group();  // Under torchrun, mpirun or srun.
//   dist::all_reduce(x);
//   const dist::Work work = dist::broadcast(y, 0, {.async_op = true});
//   work.wait();
#pragma once

#include <taper/tensor.h>

#include <chrono>
#include <source_location>
#include <string>

namespace taper::detail::cluster {

struct Group;
struct Task;

// Where a collective was called from, innermost first.
struct Site {
  struct Frame {
    std::string function, file;
    int64_t line;
  };

  Site(std::source_location where) : frames{Frame{where.function_name(), where.file_name(), where.line()}} {}
  explicit Site(std::vector<Frame> stack) : frames(std::move(stack)) {}

  // The same place, for a call that Taper makes on the program's behalf. `why` must be a constant.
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

// The three bitwise ones need integers or bool, and `avg` floating-point or complex numbers.
enum class ReduceOp : uint8_t { sum, product, min, max, band, bor, bxor, avg };

struct InitOptions {
  // "gloo" or "mpi", and by default the first of them that is there. "nccl" or "rccl" is that one, with the
  // vendor's library for tensors on a GPU.
  std::string backend = {};
  std::string init_method = {};  // "env://", which is the default, "tcp://HOST:PORT" or "file://PATH".
  std::chrono::milliseconds timeout = std::chrono::minutes(30);  // For meeting, and for each collective.
  int world_size = -1, rank = -1;                                // By default the launcher's.
};

// The back ends whose plug-ins lie beside the library.
std::vector<std::string> available_backends();
// Returns once all ranks have called it.
void init_process_group(const InitOptions& options = {});
bool is_initialized();
// Finishes this rank's collectives and sends, and leaves the job. The end of the process does the same.
void destroy_process_group();

// Copies are the same group. The default one is all ranks of the job.
class ProcessGroup {
 public:
  ProcessGroup() = default;

  // This process's place in the group, or -1 if it is not a member.
  int rank() const;
  int size() const;
  // The members, in ascending order.
  std::vector<int> ranks() const;
  // "0" for all ranks, and then "1", "2" and so on.
  std::string name() const;
  std::string backend() const;

  // The members that end in an underscore are for Taper's own use.
  explicit ProcessGroup(std::shared_ptr<detail::cluster::Group> group) : shared_(std::move(group)) {}
  std::shared_ptr<detail::cluster::Group> group_() const;

 private:
  std::shared_ptr<detail::cluster::Group> shared_;
};

inline int get_rank(const ProcessGroup& group = {}) { return group.rank(); }
inline int get_world_size(const ProcessGroup& group = {}) { return group.size(); }

// All ranks of the job call it, members or not. On the group of one that is not, collectives do nothing.
ProcessGroup new_group(std::vector<int> ranks, std::optional<std::chrono::milliseconds> timeout = {},
                       detail::cluster::Site site = std::source_location::current());

// A collective that has been started. Its tensors must be left alone until it has completed. Their memory
// must last as long, even if a wait gives up.
class Work {
 public:
  // One that has completed.
  Work() = default;

  // An Error if the job has failed, or if `timeout` passes first. After the latter it can be called again.
  void wait(std::optional<std::chrono::milliseconds> timeout = {}) const;
  // Whether wait() would return or throw at once.
  bool is_completed() const;
  // Of a receive. It waits.
  int source_rank() const;

  explicit Work(std::shared_ptr<detail::cluster::Task> task) : task_(std::move(task)) {}

 private:
  std::shared_ptr<detail::cluster::Task> task_;
};

struct Options {
  ProcessGroup group = {};
  bool async_op = false;  // Returns at once.
};

// Tensors that are sent to each other must agree in dtype and in their number of elements. Those of one call
// are on one device, and it begins after the work on that device's current stream. A list has one tensor for
// each member. The last parameter tells the flight recorder who called.

Work all_reduce(const Tensor& tensor, ReduceOp op = ReduceOp::sum, const Options& options = {},
                detail::cluster::Site site = std::source_location::current());
// Only the tensor of `dst` changes.
Work reduce(const Tensor& tensor, int dst, ReduceOp op = ReduceOp::sum, const Options& options = {},
            detail::cluster::Site site = std::source_location::current());
Work broadcast(const Tensor& tensor, int src, const Options& options = {},
               detail::cluster::Site site = std::source_location::current());
// The list is empty but on `dst`.
Work gather(const Tensor& tensor, const TensorList& gather_list, int dst, const Options& options = {},
            detail::cluster::Site site = std::source_location::current());
// The list is empty but on `src`.
Work scatter(const Tensor& tensor, const TensorList& scatter_list, int src, const Options& options = {},
             detail::cluster::Site site = std::source_location::current());
Work all_gather(const TensorList& tensor_list, const Tensor& tensor, const Options& options = {},
                detail::cluster::Site site = std::source_location::current());
Work reduce_scatter(const Tensor& output, const TensorList& input_list, ReduceOp op = ReduceOp::sum,
                    const Options& options = {},
                    detail::cluster::Site site = std::source_location::current());
// Each pair of ranks may have sizes of its own.
Work all_to_all(const TensorList& output_list, const TensorList& input_list, const Options& options = {},
                detail::cluster::Site site = std::source_location::current());
Work barrier(const Options& options = {}, detail::cluster::Site site = std::source_location::current());

// The same with one tensor in place of a list. It is cut along its first dimension, evenly by default.
Work all_gather_single(const Tensor& output, const Tensor& input, const Options& options = {},
                       detail::cluster::Site site = std::source_location::current());
Work reduce_scatter_single(const Tensor& output, const Tensor& input, ReduceOp op = ReduceOp::sum,
                           const Options& options = {},
                           detail::cluster::Site site = std::source_location::current());
Work all_to_all_single(const Tensor& output, const Tensor& input,
                       const std::vector<int64_t>& output_split_sizes = {},
                       const std::vector<int64_t>& input_split_sizes = {}, const Options& options = {},
                       detail::cluster::Site site = std::source_location::current());

// Messages with one sender and tag arrive in order. A send may wait for its receive. With no `src`, a receive
// takes any rank's.
Work send(const Tensor& tensor, int dst, int tag = 0, const Options& options = {},
          detail::cluster::Site site = std::source_location::current());
Work recv(const Tensor& tensor, std::optional<int> src = {}, int tag = 0, const Options& options = {},
          detail::cluster::Site site = std::source_location::current());

// Writes this rank's flight recorder now, and returns the file's path.
std::string dump_flight_recorder();

}  // namespace taper::distributed
