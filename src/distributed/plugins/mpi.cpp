// The MPI back end. It uses whichever network its library does, UCX and UCC included.
#include <mpi.h>

#include <array>
#include <map>
#include <mutex>
#include <thread>

#include "distributed/backend.h"

namespace taper::detail::cluster {
namespace {

// MPI counts in an int.
constexpr int64_t kPieceBytes = int64_t{1} << 30;

void succeed(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw std::runtime_error(text.data());
}

template <class Body>
void for_pieces(const Bytes& bytes, int64_t width, Body body) {
  for (int64_t at = 0; at < bytes.size; at += kPieceBytes)
    succeed(body(bytes.data + at, static_cast<int>(std::min(bytes.size - at, kPieceBytes) / width)));
}

// The memory of transfers that were given up, which MPI may still touch.
auto& kept = *new std::pair<std::mutex, std::vector<std::shared_ptr<void>>>;

class MpiTransfer : public Transfer {
 public:
  template <class Post>
  MpiTransfer(const Bytes& bytes, bool is_send, Post post)
      : owner_(bytes.owner),
        is_send_(is_send),
        busy_until_(Clock::now() + Milliseconds(1 + (bytes.size >> 16))) {
    for_pieces(bytes, 1, [&](void* data, int count) { return post(data, count, &requests_.emplace_back()); });
  }

  ~MpiTransfer() override {
    for (MPI_Request& request : requests_) {
      int is_done = 0;
      if (request != MPI_REQUEST_NULL && !is_send_) MPI_Cancel(&request);
      if (MPI_Test(&request, &is_done, MPI_STATUS_IGNORE) != MPI_SUCCESS || is_done != 0) continue;
      MPI_Request_free(&request);
      const std::lock_guard lock(kept.first);
      kept.second.push_back(owner_);
    }
  }

  // MPI moves data only while it is asked, but its own waits take a whole core. So this asks without a pause
  // for as long as the bytes should take, and after that only now and then.
  bool wait(Milliseconds limit) override {
    for (const auto end = Clock::now() + limit;;) {
      int is_done = 0;
      succeed(
          MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &is_done, MPI_STATUSES_IGNORE));
      const auto now = Clock::now();
      if (is_done != 0 || now >= end) return is_done != 0;
      now < busy_until_
          ? std::this_thread::yield()
          : std::this_thread::sleep_for(std::min<Clock::duration>((now - busy_until_) / 8, Milliseconds(1)));
    }
  }

 private:
  std::shared_ptr<void> owner_;
  bool is_send_;
  Clock::time_point busy_until_;
  std::vector<MPI_Request> requests_;
};

// Sums of floats are MPI's own, which a network may speed up. For the rest, MPI lacks the type or PyTorch's
// rule for NaN. Its callback is told only the datatype, so each function has one to itself.
class Reductions {
 public:
  static std::pair<MPI_Datatype, MPI_Op> find(const Reduction& reduction) {
    if (reduction.op == ReduceOp::sum && reduction.dtype == DType::float32) return {MPI_FLOAT, MPI_SUM};
    if (reduction.op == ReduceOp::sum && reduction.dtype == DType::float64) return {MPI_DOUBLE, MPI_SUM};
    Reductions& all = instance();
    const std::lock_guard lock(all.mutex_);
    if (all.op_ == MPI_OP_NULL) succeed(MPI_Op_create(apply, 1, &all.op_));
    for (const auto& [type, known] : all.types_) {
      if (known.dtype == reduction.dtype && known.op == reduction.op) return {type, all.op_};
    }
    MPI_Datatype type{};
    succeed(MPI_Type_contiguous(static_cast<int>(itemsize(reduction.dtype)), MPI_BYTE, &type));
    succeed(MPI_Type_commit(&type));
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

// It is never freed, as that is a collective, and a peer may have gone.
class MpiCommunicator : public Communicator {
 public:
  MpiCommunicator(MPI_Comm world, const Membership& membership) : rank_(membership.rank) {
    MPI_Group all{};
    MPI_Group members{};
    succeed(MPI_Comm_group(world, &all));
    succeed(
        MPI_Group_incl(all, static_cast<int>(membership.ranks.size()), membership.ranks.data(), &members));
    succeed(MPI_Comm_create_group(world, members, 0, &own_));
    succeed(MPI_Comm_set_errhandler(own_, MPI_ERRORS_RETURN));
    MPI_Group_free(&members);
    MPI_Group_free(&all);
  }

  std::unique_ptr<Transfer> send(const Bytes& bytes, int peer, int tag) override {
    return std::make_unique<MpiTransfer>(bytes, true, [&](void* data, int count, MPI_Request* request) {
      return MPI_Isend(data, count, MPI_BYTE, peer, tag, own_, request);
    });
  }

  std::unique_ptr<Transfer> receive(const Bytes& bytes, int peer, int tag) override {
    return std::make_unique<MpiTransfer>(bytes, false, [&](void* data, int count, MPI_Request* request) {
      return MPI_Irecv(data, count, MPI_BYTE, peer == kAnyRank ? MPI_ANY_SOURCE : peer, tag, own_, request);
    });
  }

  void all_reduce(const Bytes& bytes, const Reduction& reduction) override {
    const auto how = Reductions::find(reduction);
    for_pieces(bytes, itemsize(reduction.dtype), [&](void* data, int count) {
      return MPI_Allreduce(MPI_IN_PLACE, data, count, how.first, how.second, own_);
    });
  }

  void reduce(const Bytes& bytes, const Reduction& reduction, int root) override {
    const auto how = Reductions::find(reduction);
    for_pieces(bytes, itemsize(reduction.dtype), [&](void* data, int count) {
      return rank_ == root ? MPI_Reduce(MPI_IN_PLACE, data, count, how.first, how.second, root, own_)
                           : MPI_Reduce(data, nullptr, count, how.first, how.second, root, own_);
    });
  }

  void broadcast(const Bytes& bytes, int root) override {
    for_pieces(bytes, 1, [&](void* data, int count) { return MPI_Bcast(data, count, MPI_BYTE, root, own_); });
  }

  // MPI_Abort would end the process before it could report.
  void break_off() override {}

 private:
  MPI_Comm own_{};
  int rank_;
};

class MpiBackend : public Backend {
 public:
  MpiBackend() {
    int is_started = 0;
    int is_finished = 0;
    int level = 0;
    MPI_Initialized(&is_started);
    MPI_Finalized(&is_finished);
    if (is_finished != 0) throw std::runtime_error("MPI has been finalized in this process");
    is_ours_ = is_started == 0;
    succeed(is_ours_ ? MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level)
                     : MPI_Query_thread(&level));
    if (level < MPI_THREAD_MULTIPLE) throw std::runtime_error("MPI must be started with MPI_THREAD_MULTIPLE");
    succeed(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    succeed(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN));
  }

  std::optional<RankInfo> place() const override {
    RankInfo place{};
    succeed(MPI_Comm_rank(world_, &place.rank));
    succeed(MPI_Comm_size(world_, &place.size));
    return place;
  }

  int highest_tag() const override {
    int* highest = nullptr;
    int is_known = 0;
    succeed(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&highest), &is_known));
    return is_known != 0 ? *highest : 32767;
  }

  std::unique_ptr<Communicator> connect(const Membership& membership) override {
    return std::make_unique<MpiCommunicator>(world_, membership);
  }

  void finish() override {
    int is_finished = 0;
    MPI_Finalized(&is_finished);
    if (is_ours_ && is_finished == 0) MPI_Finalize();
  }

 private:
  MPI_Comm world_{};
  bool is_ours_;
};

}  // namespace
}  // namespace taper::detail::cluster

taper::detail::cluster::Backend* taper_new_backend_1() { return new taper::detail::cluster::MpiBackend; }
