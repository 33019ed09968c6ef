// The UCC back end. UCC runs the collectives. It has no sends and receives, so those go through UCX, the
// library that UCC is built on. The ranks exchange their addresses through the job's store.
#include <dlfcn.h>
#include <ucc/api/ucc.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/debug.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>

#include "distributed/plugins/polling.h"

namespace taper::detail::cluster {
namespace {

// A message that a peer sent just before it left may arrive after the news that it has left.
constexpr Milliseconds kLateMessageGrace{250};
constexpr Milliseconds kFlushTimeout{1000};

void check_ucc(ucc_status_t status) {
  if (status < 0) throw std::runtime_error(ucc_status_string(status));
}

void check_ucx(ucs_status_t status) {
  if (status < 0) throw std::runtime_error(ucs_status_string(status));
}

// Gives an environment variable a value for this object's lifetime, unless the user has set the variable. UCC
// takes the settings of its transports in no other way.
class DefaultSetting {
 public:
  DefaultSetting(const char* name, const char* value) : name_(std::getenv(name) ? nullptr : name) {
    if (name_) setenv(name_, value, 0);
  }
  DefaultSetting(const DefaultSetting&) = delete;
  DefaultSetting& operator=(const DefaultSetting&) = delete;
  ~DefaultSetting() {
    if (name_) unsetenv(name_);
  }

 private:
  const char* name_;
};

// Another process, as this one is connected to it.
struct Peer {
  ucp_ep_h endpoint = nullptr;
  std::optional<Clock::time_point> lost_at;
};

// The process's UCC context and UCX worker. All groups share them, so a thread that waits for any transfer
// moves all the others on. They are never closed, because closing waits for peers that may have exited.
class Network {
 public:
  explicit Network(bool is_loopback) {
    // A job on one host listens on no other interface.
    const DefaultSetting devices("UCX_NET_DEVICES", is_loopback ? "lo" : "all");
    // With more than two operands in a step, each rank would add them in another order, and round
    // differently.
    const DefaultSetting radix("UCC_TL_UCP_ALLREDUCE_KN_RADIX", "2");
    open_ucc();
    open_ucx();
  }

  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  // The members below need the lock.

  void progress() const {
    ucc_context_progress(context);
    while (ucp_worker_progress(worker) != 0) continue;
  }

  Peer& peer_at(const std::string& peer_address) {
    Peer& peer = peers_[peer_address];
    if (peer.endpoint) return peer;
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(peer_address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = {
      [](void* lost, ucp_ep_h, ucs_status_t) { static_cast<Peer*>(lost)->lost_at = Clock::now(); }, &peer};
    check_ucx(ucp_ep_create(worker, &params, &peer.endpoint));
    return peer;
  }

  ucc_context_h context = nullptr;
  ucp_worker_h worker = nullptr;
  std::string address;  // The worker's.
  uint64_t communicators = 0;
  // The memory of abandoned transfers, which the libraries may still touch.
  std::vector<std::shared_ptr<void>> abandoned;

 private:
  void open_ucc() {
    ucc_lib_config_h library_config = nullptr;
    check_ucc(ucc_lib_config_read(nullptr, nullptr, &library_config));
    ucc_lib_params_t library_params{};
    library_params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    library_params.thread_mode = UCC_THREAD_MULTIPLE;
    ucc_lib_h library = nullptr;
    const ucc_status_t opened = ucc_init(&library_params, library_config, &library);
    ucc_lib_config_release(library_config);
    check_ucc(opened);

    ucc_context_config_h config = nullptr;
    check_ucc(ucc_context_config_read(library, nullptr, &config));
    const ucc_context_params_t params{};
    const ucc_status_t created = ucc_context_create(library, &params, config, &context);
    ucc_context_config_release(config);
    check_ucc(created);
  }

  void open_ucx() {
    const DefaultSetting keepalive("UCX_KEEPALIVE_INTERVAL", "1s");
    ucp_params_t params{};
    params.field_mask = UCP_PARAM_FIELD_FEATURES;
    params.features = UCP_FEATURE_TAG;
    ucp_context_h ucx = nullptr;
    check_ucx(ucp_init(&params, nullptr, &ucx));
    ucp_worker_params_t worker_params{};
    worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker_params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    check_ucx(ucp_worker_create(ucx, &worker_params, &worker));
    ucp_worker_attr_t attributes{};
    attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
    check_ucx(ucp_worker_query(worker, &attributes));
    address.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
    ucp_worker_release_address(worker, attributes.address);
  }

  std::mutex mutex_;
  std::map<std::string, Peer> peers_;  // By address.
};

// A request of UCX. `peer` is null if the request has no single peer.
class UcxTransfer : public Transfer {
 public:
  UcxTransfer(Network& network, ucs_status_ptr_t request, const Bytes& bytes, const Peer* peer)
      : network_(network), request_(request), owner_(bytes.owner), peer_(peer), poller_(bytes.size) {
    if (UCS_PTR_IS_ERR(request)) check_ucx(UCS_PTR_STATUS(request));
  }

  ~UcxTransfer() override {
    if (!request_) return;
    const auto lock = network_.lock();
    if (ucp_request_check_status(request_) == UCS_INPROGRESS) ucp_request_cancel(network_.worker, request_);
    if (ucp_request_check_status(request_) == UCS_INPROGRESS) network_.abandoned.push_back(owner_);
    ucp_request_free(request_);
  }

  bool wait(Milliseconds limit) override {
    // A null request finished as it was posted.
    return !request_ || poller_.wait(limit, [&] {
      const auto lock = network_.lock();
      network_.progress();
      const ucs_status_t status = ucp_request_check_status(request_);
      check_ucx(status);
      if (status == UCS_OK) return true;
      if (peer_ && peer_->lost_at && Clock::now() > *peer_->lost_at + kLateMessageGrace)
        throw std::runtime_error("the connection was closed");
      return false;
    });
  }

 private:
  Network& network_;
  ucs_status_ptr_t request_;
  std::shared_ptr<void> owner_;
  const Peer* peer_;
  Poller poller_;
};

// UCC sums floats itself, which a network may accelerate. For other reductions it lacks either the dtype or
// PyTorch's rule for NaN, and UCC 1.8 passes a user's callback invalid pointers.
std::optional<ucc_datatype_t> summed_datatype(const Reduction& reduction) {
  if (reduction.op == ReduceOp::sum && reduction.dtype == DType::float32) return UCC_DT_FLOAT32;
  if (reduction.op == ReduceOp::sum && reduction.dtype == DType::float64) return UCC_DT_FLOAT64;
  return std::nullopt;
}

ucc_coll_buffer_info_t buffer_of(const Bytes& bytes, ucc_datatype_t datatype = UCC_DT_UINT8,
                                 int64_t width = 1) {
  return {bytes.data, static_cast<ucc_count_t>(bytes.size / width), datatype, UCC_MEMORY_TYPE_HOST};
}

ucc_coll_args_t collective(ucc_coll_type_t type, ucc_coll_buffer_info_t from, ucc_coll_buffer_info_t to,
                           int root = 0) {
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): UCC reads only the fields that are set.
  ucc_coll_args_t args{};
  args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
  args.coll_type = type;
  args.src.info = from;
  args.dst.info = to;
  args.op = UCC_OP_SUM;
  args.root = root;
  return args;
}

// The all-gathers through the store, with which the members of a group connect.
class Rendezvous {
 public:
  explicit Rendezvous(const GroupSpec& spec) : spec_(spec) {}

  // Publishes this member's value, and starts a round.
  void offer(const std::string& value) {
    ++round_;
    gathered_.clear();
    spec_.store->set(key_of(spec_.rank), value);
  }

  // Waits for all members' values.
  const std::vector<std::string>& gather() {
    while (gathered_.size() < spec_.ranks.size())
      gathered_.push_back(spec_.store->get(key_of(static_cast<int>(gathered_.size())), spec_.timeout));
    return gathered_;
  }

  // The same rounds as UCC's callbacks. They only note what UCC asks for, and serve() does it, so that the
  // store is never used under the network's lock.
  ucc_oob_coll_t callbacks() {
    const auto start = [](void* value, void* all, size_t size, void* self, void** request) {
      static_cast<Rendezvous*>(self)->asked_ =
          Request{{static_cast<const char*>(value), size}, static_cast<char*>(all)};
      *request = self;
      return UCC_OK;
    };
    const auto test = [](void* self) {
      return static_cast<Rendezvous*>(self)->asked_ ? UCC_INPROGRESS : UCC_OK;
    };
    return {start,
            test,
            [](void*) { return UCC_OK; },
            this,
            static_cast<uint32_t>(spec_.ranks.size()),
            static_cast<uint32_t>(spec_.rank)};
  }

  void serve() {
    if (!asked_) return;
    offer(asked_->value);
    char* next = asked_->all;
    for (const std::string& value : gather()) {
      if (value.size() != asked_->value.size())
        throw std::runtime_error("the ranks have different releases of UCC");
      next = std::ranges::copy(value, next).out;
    }
    asked_.reset();
  }

 private:
  struct Request {
    std::string value;
    char* all;
  };

  std::string key_of(int rank) const {
    return spec_.name + "/ucc/" + std::to_string(round_) + "/" + std::to_string(rank);
  }

  const GroupSpec& spec_;
  int round_ = 0;
  std::vector<std::string> gathered_;
  std::optional<Request> asked_;
};

class UccCommunicator : public Communicator {
 public:
  UccCommunicator(Network& network, const GroupSpec& spec) : network_(network), rank_(spec.rank) {
    Rendezvous rendezvous(spec);
    connect_peers(rendezvous);
    create_team(rendezvous, spec);
  }

  ~UccCommunicator() override {
    const auto lock = network_.lock();
    if (!has_failed_) ucc_team_destroy(team_);
  }

  std::unique_ptr<Transfer> send(const Bytes& bytes, int peer, int tag) override {
    const auto lock = network_.lock();
    const Member& to = members_[peer];
    if (to.peer->lost_at) throw std::runtime_error("the connection was closed");
    const ucp_request_param_t params{};
    void* request =
        ucp_tag_send_nbx(to.peer->endpoint, bytes.data, bytes.size, tag_of(to.id, rank_, tag), &params);
    return std::make_unique<UcxTransfer>(network_, request, bytes, to.peer);
  }

  std::unique_ptr<Transfer> receive(const Bytes& bytes, int peer, int tag) override {
    const auto lock = network_.lock();
    const bool is_any = peer == kAnyRank;
    const ucp_tag_t mask = ~(is_any ? tag_of(0, kMaxRank, 0) : 0);
    const ucp_request_param_t params{};
    void* request = ucp_tag_recv_nbx(network_.worker, bytes.data, bytes.size,
                                     tag_of(members_[rank_].id, is_any ? 0 : peer, tag), mask, &params);
    return std::make_unique<UcxTransfer>(network_, request, bytes, is_any ? nullptr : members_[peer].peer);
  }

  void all_reduce(const Bytes& bytes, const Reduction& reduction) override {
    combine(UCC_COLL_TYPE_ALLREDUCE, bytes, reduction, rank_);
  }
  void reduce(const Bytes& bytes, const Reduction& reduction, int root) override {
    combine(UCC_COLL_TYPE_REDUCE, bytes, reduction, root);
  }
  void broadcast(const Bytes& bytes, int root) override {
    if (members_.size() > 1) run(collective(UCC_COLL_TYPE_BCAST, buffer_of(bytes), {}, root), bytes);
  }

  void abort_calls() override { has_failed_ = true; }

 private:
  static constexpr int kMaxRank = 0xFFFF;

  struct Member {
    uint64_t id;  // The number that the member gave this communicator.
    Peer* peer;   // Null for this process.
  };

  // UCX matches 64 bits: 17 for the receiver's number for the communicator, 16 for the sender, and 31 for the
  // caller's tag.
  static ucp_tag_t tag_of(uint64_t id, int sender, int tag) {
    return id << 47 | static_cast<uint64_t>(sender) << 31 | static_cast<uint64_t>(tag);
  }

  void connect_peers(Rendezvous& rendezvous) {
    auto lock = network_.lock();
    const uint64_t id = network_.communicators++;
    lock.unlock();
    rendezvous.offer(std::to_string(id) + ' ' + network_.address);
    const std::vector<std::string>& offers = rendezvous.gather();
    lock.lock();
    for (const std::string& offer : offers) {
      const bool is_own = std::ssize(members_) == rank_;
      members_.push_back(
          {std::stoull(offer), is_own ? nullptr : &network_.peer_at(offer.substr(offer.find(' ') + 1))});
    }
  }

  void create_team(Rendezvous& rendezvous, const GroupSpec& spec) {
    // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): UCC reads only the fields that are set.
    ucc_team_params_t params{};
    params.mask = UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB;
    params.ep = rank_;
    params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.oob = rendezvous.callbacks();
    {
      const auto lock = network_.lock();
      check_ucc(ucc_team_create_post(&network_.context, 1, &params, &team_));
    }
    const bool is_created = Poller(0).wait(spec.timeout, [&] {
      rendezvous.serve();
      return is_finished([&] { return ucc_team_create_test(team_); });
    });
    if (!is_created) throw std::runtime_error("it timed out");
  }

  template <class Status>
  bool is_finished(Status status) {
    const auto lock = network_.lock();
    network_.progress();
    const ucc_status_t now = status();
    check_ucc(now);
    return now == UCC_OK;
  }

  void combine(ucc_coll_type_t type, const Bytes& bytes, const Reduction& reduction, int root) {
    if (members_.size() == 1) return;
    const std::optional<ucc_datatype_t> datatype = summed_datatype(reduction);
    if (!datatype) return combine_in_parts(bytes, reduction);
    const ucc_coll_buffer_info_t buffer = buffer_of(bytes, *datatype, itemsize(reduction.dtype));
    ucc_coll_args_t args = collective(type, buffer, buffer, root);
    if (root == rank_) args.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
    run(args, bytes);
  }

  // Each member receives one part from all the others, combines those, and gives its result to all.
  void combine_in_parts(const Bytes& bytes, const Reduction& reduction) {
    const int64_t members = std::ssize(members_);
    const int64_t width = itemsize(reduction.dtype);
    const int64_t count = (bytes.size / width + members - 1) / members;
    const int64_t part = count * width;
    const Bytes memory = Bytes::allocate(2 * members * part);
    const Bytes whole = memory.slice(0, members * part);
    const Bytes received = memory.slice(whole.size, whole.size);
    std::fill(std::copy_n(bytes.data, bytes.size, whole.data), whole.data + whole.size, std::byte{});
    run(collective(UCC_COLL_TYPE_ALLTOALL, buffer_of(whole), buffer_of(received)), memory);
    for (int64_t i = 1; i < members; ++i)
      reduction.combine(received.data, received.data, received.data + i * part, count);
    run(collective(UCC_COLL_TYPE_ALLGATHER, buffer_of(received.slice(0, part)), buffer_of(whole)), memory);
    std::copy_n(whole.data, bytes.size, bytes.data);
  }

  // `bytes` holds all the memory that the collective touches.
  void run(ucc_coll_args_t args, const Bytes& bytes) {
    auto lock = network_.lock();
    ucc_coll_req_h request = nullptr;
    check_ucc(ucc_collective_init(&args, &request, team_));
    try {
      check_ucc(ucc_collective_post(request));
      lock.unlock();
      const Poller poller(bytes.size * 2);
      while (!poller.wait(Milliseconds(20),
                          [&] { return is_finished([&] { return ucc_collective_test(request); }); })) {
        if (has_failed_) throw std::runtime_error("the job has failed");
      }
    } catch (const std::exception&) {  // UCC cannot cancel a collective.
      if (!lock.owns_lock()) lock.lock();
      has_failed_ = true;
      network_.abandoned.push_back(bytes.owner);
      throw;
    }
    lock.lock();
    ucc_collective_finalize(request);
  }

  Network& network_;
  int rank_;
  std::vector<Member> members_;
  ucc_team_h team_ = nullptr;
  std::atomic<bool> has_failed_ = false;
};

class UccTransport : public Transport {
 public:
  // Loading UCX may install its handlers for these signals, which belong to the program.
  UccTransport() {
    for (const int signal : {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE}) {
      struct sigaction action{};
      Dl_info handler{};
      sigaction(signal, nullptr, &action);
      const bool is_known = dladdr(reinterpret_cast<void*>(action.sa_handler), &handler) != 0;
      if (is_known && std::string_view(handler.dli_fname).find("libucs") != std::string_view::npos)
        ucs_debug_disable_signal(signal);
    }
  }

  std::optional<RankInfo> launcher_rank() const override { return std::nullopt; }
  int max_tag() const override { return std::numeric_limits<int>::max(); }

  std::unique_ptr<Communicator> connect(const GroupSpec& spec) override {
    const bool is_loopback = spec.address.starts_with("127.") || spec.address == "::1";
    return std::make_unique<UccCommunicator>(networks_.try_emplace(is_loopback, is_loopback).first->second,
                                             spec);
  }

  // UCX may still hold bytes that it reported as sent.
  void finish() override {
    for (auto& [is_loopback, network] : networks_) {
      try {
        auto lock = network.lock();
        const ucp_request_param_t params{};
        void* request = ucp_worker_flush_nbx(network.worker, &params);
        lock.unlock();
        UcxTransfer(network, request, {}, nullptr).wait(kFlushTimeout);
      } catch (const std::runtime_error&) {
        continue;  // A peer that has exited needs nothing more.
      }
    }
  }

 private:
  std::map<bool, Network> networks_;
};

}  // namespace
}  // namespace taper::detail::cluster

taper::detail::cluster::Transport* taper_new_backend_1() { return new taper::detail::cluster::UccTransport; }
