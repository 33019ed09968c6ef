// The MPI back end. It uses whichever network the MPI library does, including UCX and UCC.
#include <mpi.h>

#include <array>
#include <map>
#include <mutex>
#include <thread>

#include "distributed/plugins/polling.h"

namespace taper::detail::cluster {
namespace {

// MPI's counts are ints, so larger buffers are sent in pieces of this size.
constexpr int64_t kPieceBytes = int64_t{1} << 30;

void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(text.data());
}

// Calls body(data, count) for each piece, where `count` is in elements of `width` bytes, and checks the
// status that it returns.
template <class Body>
void for_pieces(const Bytes& bytes, int64_t width, Body body) {
  for (int64_t at = 0; at < bytes.size; at += kPieceBytes)
    check_mpi(body(bytes.data + at, static_cast<int>(std::min(bytes.size - at, kPieceBytes) / width)));
}

// Keeps the memory of abandoned transfers alive, because MPI may still touch it.
auto& abandoned_memory = *new std::pair<std::mutex, std::vector<std::shared_ptr<void>>>;

class MpiTransfer : public Transfer {
 public:
  template <class Post>
  MpiTransfer(const Bytes& bytes, bool is_send, Post post)
      : owner_(bytes.owner), is_send_(is_send), poller_(bytes.size) {
    for_pieces(bytes, 1, [&](void* data, int count) { return post(data, count, &requests_.emplace_back()); });
  }

  ~MpiTransfer() override {
    for (MPI_Request& request : requests_) {
      int is_done = 0;
      if (request != MPI_REQUEST_NULL && !is_send_) MPI_Cancel(&request);
      if (MPI_Test(&request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS || is_done != 0) continue;
      MPI_Request_free(&request);
      const std::lock_guard lock(abandoned_memory.first);
      abandoned_memory.second.push_back(owner_);
    }
  }

  bool wait(Milliseconds limit) override {
    return poller_.wait(limit, [&] {
      int is_done = 0;
      check_mpi(
          MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &is_done, MPI_STATUSES_IGNORE));
      return is_done != 0;
    });
  }

 private:
  std::shared_ptr<void> owner_;
  bool is_send_;
  Poller poller_;
  std::vector<MPI_Request> requests_;
};

// Maps a Reduction to an MPI datatype and operation. Sums of floats are MPI's own, which a network may
// accelerate. For the others, MPI lacks either the dtype or PyTorch's rule for NaN, so they share one
// user-defined operation. Its callback is told only the datatype, so each reduction gets a datatype of its
// own.
class Reductions {
 public:
  static std::pair<MPI_Datatype, MPI_Op> find(const Reduction& reduction) {
    if (reduction.op == ReduceOp::sum && reduction.dtype == DType::float32) return {MPI_FLOAT, MPI_SUM};
    if (reduction.op == ReduceOp::sum && reduction.dtype == DType::float64) return {MPI_DOUBLE, MPI_SUM};
    Reductions& all = instance();
    const std::lock_guard lock(all.mutex_);
    if (all.op_ == MPI_OP_NULL) check_mpi(MPI_Op_create(apply, 1, &all.op_));
    for (const auto& [type, known] : all.types_) {
      if (known.dtype == reduction.dtype && known.op == reduction.op) return {type, all.op_};
    }
    MPI_Datatype type{};
    check_mpi(MPI_Type_contiguous(static_cast<int>(itemsize(reduction.dtype)), MPI_BYTE, &type));
    check_mpi(MPI_Type_commit(&type));
    all.types_.emplace(type, reduction);
    return {type, all.op_};
  }

 private:
  static Reductions& instance() {
    static Reductions& all = *new Reductions;
    return all;
  }
  static void apply(void* other, void* result, int* count, MPI_Datatype* type) {
    std::unique_lock lock(instance().mutex_);
    const Reduction::Combine combine = instance().types_.at(*type).combine;
    lock.unlock();
    combine(result, other, result, *count);
  }

  std::mutex mutex_;
  MPI_Op op_ = MPI_OP_NULL;
  std::map<MPI_Datatype, Reduction> types_;
};

// The MPI communicator is never freed, because freeing is a collective and a peer may have exited.
class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(MPI_Comm world, const GroupSpec& spec) : rank_(spec.rank) {
    MPI_Group all{};
    MPI_Group members{};
    check_mpi(MPI_Comm_group(world, &all));
    check_mpi(MPI_Group_incl(all, static_cast<int>(spec.ranks.size()), spec.ranks.data(), &members));
    check_mpi(MPI_Comm_create_group(world, members, 0, &communicator_));
    check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
    MPI_Group_free(&members);
    MPI_Group_free(&all);
  }

  std::unique_ptr<Transfer> send(const Bytes& bytes, int peer, int tag) override {
    return std::make_unique<MpiTransfer>(bytes, true, [&](void* data, int count, MPI_Request* request) {
      return MPI_Isend(data, count, MPI_BYTE, peer, tag, communicator_, request);
    });
  }

  std::unique_ptr<Transfer> receive(const Bytes& bytes, int peer, int tag) override {
    return std::make_unique<MpiTransfer>(bytes, false, [&](void* data, int count, MPI_Request* request) {
      return MPI_Irecv(data, count, MPI_BYTE, peer == kAnyRank ? MPI_ANY_SOURCE : peer, tag, communicator_,
                       request);
    });
  }

  void all_reduce(const Bytes& bytes, const Reduction& reduction) override {
    const auto type_and_op = Reductions::find(reduction);
    for_pieces(bytes, itemsize(reduction.dtype), [&](void* data, int count) {
      return MPI_Allreduce(MPI_IN_PLACE, data, count, type_and_op.first, type_and_op.second, communicator_);
    });
  }

  void reduce(const Bytes& bytes, const Reduction& reduction, int root) override {
    const auto type_and_op = Reductions::find(reduction);
    for_pieces(bytes, itemsize(reduction.dtype), [&](void* data, int count) {
      return rank_ == root ? MPI_Reduce(MPI_IN_PLACE, data, count, type_and_op.first, type_and_op.second,
                                        root, communicator_)
                           : MPI_Reduce(data, nullptr, count, type_and_op.first, type_and_op.second, root,
                                        communicator_);
    });
  }

  void broadcast(const Bytes& bytes, int root) override {
    for_pieces(bytes, 1,
               [&](void* data, int count) { return MPI_Bcast(data, count, MPI_BYTE, root, communicator_); });
  }

  // MPI_Abort would end the process before it could report the error.
  void abort_calls() override {}

 private:
  MPI_Comm communicator_{};
  int rank_;
};

// Runs at the start of MPI_Finalize, whoever calls it, and returns when every rank has come that far.
//
// Open MPI's MPI_Finalize waits for the other ranks in a PMIx fence. If another rank fails while that fence
// is open, mpirun can deadlock as it shuts down (Open MPI 4.1.4: about 1 job in 100). A rank that waits here
// instead is ended like any other.
int await_all_ranks(MPI_Comm /*self*/, int /*key*/, void* world, void* /*state*/) {
  MPI_Request request{};
  int status = MPI_Ibarrier(*static_cast<MPI_Comm*>(world), &request);
  for (int is_done = 0; status == MPI_SUCCESS && is_done == 0;) {
    std::this_thread::sleep_for(Milliseconds(1));  // MPI_Wait would take a core from the ranks still at work.
    status = MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  }
  return status;
}

class MpiTransport : public Transport {
 public:
  MpiTransport() {
    int is_started = 0;
    int is_finished = 0;
    int level = 0;
    MPI_Initialized(&is_started);
    MPI_Finalized(&is_finished);
    if (is_finished != 0) throw std::runtime_error("MPI has been finalized in this process");
    owns_mpi_ = is_started == 0;
    check_mpi(owns_mpi_ ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level)
                        : MPI_Query_thread(&level));
    if (level < MPI_THREAD_MULTIPLE) throw std::runtime_error("MPI must be started with MPI_THREAD_MULTIPLE");
    check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    check_mpi(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN));
    // MPI_Finalize first deletes the attributes of MPI_COMM_SELF.
    int key = 0;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, await_all_ranks, &key, nullptr));
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, static_cast<void*>(&world_)));
  }

  std::optional<RankInfo> launcher_rank() const override {
    RankInfo info{};
    check_mpi(MPI_Comm_rank(world_, &info.rank));
    check_mpi(MPI_Comm_size(world_, &info.size));
    return info;
  }

  int max_tag() const override {
    int* highest = nullptr;
    int is_known = 0;
    check_mpi(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&highest), &is_known));
    return is_known != 0 ? *highest : 32767;
  }

  std::unique_ptr<Communicator> connect(const GroupSpec& spec) override {
    return std::make_unique<MpiCommunicator>(world_, spec);
  }

  void finish() override {
    int is_finished = 0;
    MPI_Finalized(&is_finished);
    if (owns_mpi_ && is_finished == 0) MPI_Finalize();
  }

 private:
  MPI_Comm world_{};
  bool owns_mpi_;  // Taper initialized MPI, and so must finalize it.
};

}  // namespace
}  // namespace taper::detail::cluster

taper::detail::cluster::Transport* taper_new_backend_1() { return new taper::detail::cluster::MpiTransport; }
