// The Gloo back end, over TCP.
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/reduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/types.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <cstdlib>
#include <future>
#include <map>

#include "distributed/backend.h"
#include "distributed/threads.h"

namespace taper::detail::cluster {
namespace {

namespace tcp = gloo::transport::tcp;

// Gloo's own collectives have prefixes up to 8.
uint64_t slot_of(int tag) { return gloo::Slot::build(0x40, static_cast<uint32_t>(tag)); }

// Gloo closes every connection when one of its own waits runs out. So they are given no end, and this thread
// breaks them off.
class Timer {
 public:
  // Runs `wait`, and meanwhile calls `interrupt` once the limit has passed.
  static bool within(Milliseconds limit, std::function<void()> interrupt, const std::function<bool()>& wait) {
    Timer& timer = of_this_process();
    std::unique_lock lock(timer.mutex_);
    const auto own = timer.alarms_.emplace(Clock::now() + limit, std::move(interrupt));
    if (own->first < timer.next_) timer.changed_.notify_one();
    lock.unlock();
    const auto remove = [&](void* /*unused*/) {
      lock.lock();
      timer.alarms_.erase(own);
    };
    const std::unique_ptr<void, decltype(remove)> removal(&timer, remove);
    return wait();
  }

 private:
  // A forked one lacks the thread of its parent's.
  static Timer& of_this_process() {
    static std::mutex mutex;
    static auto& timers = *new std::map<pid_t, Timer*>;
    const std::lock_guard lock(mutex);
    Timer*& timer = timers[getpid()];
    return *(timer = timer ? timer : new Timer);
  }

  Timer() {
    start_thread("taper-timer", [this] {
      for (std::unique_lock lock(mutex_);; changed_.wait_until(lock, next_)) {
        next_ = Clock::now() + std::chrono::hours(1);
        for (auto& [time, interrupt] : alarms_) {
          if (time > Clock::now())
            next_ = std::min(next_, time);
          else if (interrupt)
            std::exchange(interrupt, nullptr)();
        }
      }
    }).detach();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Clock::time_point, std::function<void()>> alarms_;
  Clock::time_point next_ = Clock::time_point::max();
};

class GlooTransfer : public Transfer {
 public:
  GlooTransfer(gloo::Context& context, const Bytes& bytes, bool is_send)
      : bytes_(bytes), buffer_(context.createUnboundBuffer(bytes.data, bytes.size)), is_send_(is_send) {
    if (has_mark()) std::memcpy(bytes.data + bytes.size - kMark.size(), kMark.data(), kMark.size());
  }

  gloo::transport::UnboundBuffer& buffer() const { return *buffer_; }

  bool wait(Milliseconds limit) override {
    if (is_done_) return true;
    const auto interrupt = [&] { is_send_ ? buffer_->abortWaitSend() : buffer_->abortWaitRecv(); };
    const auto wait = [&] { return is_send_ ? buffer_->waitSend(kForEver) : buffer_->waitRecv(kForEver); };
    // A wait that is broken off beforehand tells only of a lost peer, but takes no time.
    if (limit == Milliseconds(0) && has_mark() && bytes_.text().ends_with(kMark)) {
      interrupt();
      return wait();
    }
    return is_done_ = Timer::within(std::max(limit, Milliseconds(1)), interrupt, wait);
  }

 private:
  static constexpr Milliseconds kForEver = std::chrono::days(3650);
  // A receive has not finished while its bytes still end in this.
  static constexpr std::string_view kMark = "\x9D\x41\xF7\x0B\xC2\x6E\x38\xA5";

  bool has_mark() const { return !is_send_ && bytes_.size >= std::ssize(kMark); }

  Bytes bytes_;
  std::unique_ptr<gloo::transport::UnboundBuffer>
      buffer_;  // Once this has gone, Gloo leaves the bytes alone.
  bool is_send_, is_done_ = false;
};

class GlooStore : public gloo::rendezvous::Store {
 public:
  explicit GlooStore(Membership membership) : own_(std::move(membership)) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    own_.store->set(own_.name + "/" + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = own_.store->get(own_.name + "/" + key, own_.timeout);
    return {value.begin(), value.end()};
  }
  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  Membership own_;
};

// Gloo learns the size of an element from a type.
template <class Options>
void set_operand(Options& options, const Bytes& bytes, const Reduction& reduction) {
  const auto as = [&]<class T>(T) {
    options.setOutput(reinterpret_cast<T*>(bytes.data), bytes.size / sizeof(T));
  };
  const int64_t width = itemsize(reduction.dtype);
  width == 1   ? as(uint8_t{})
  : width == 2 ? as(uint16_t{})
  : width == 4 ? as(uint32_t{})
  : width == 8 ? as(uint64_t{})
               : as(std::array<uint64_t, 2>{});
  options.setReduceFunction(reduction.combine);
}

// Gloo releases differ in how they take the store.
template <class Context>
void connect_all(Context& context, const std::shared_ptr<GlooStore>& store,
                 std::shared_ptr<gloo::transport::Device>& device) {
  if constexpr (requires { context.connectFullMesh(store, device); })
    context.connectFullMesh(store, device);
  else
    context.connectFullMesh(*store, device);
}

class GlooCommunicator : public Communicator {
 public:
  GlooCommunicator(const Membership& membership, std::shared_ptr<gloo::transport::Device> device)
      : store_(std::make_shared<GlooStore>(membership)) {
    const auto context = std::make_shared<gloo::rendezvous::Context>(
        membership.rank, static_cast<int>(membership.ranks.size()));
    // The caller's own deadline comes first, and tells more.
    context->setTimeout(membership.timeout + std::chrono::seconds(10));
    connect_all(*context, store_, device);
    context_ = context;
  }

  std::unique_ptr<Transfer> send(const Bytes& bytes, int peer, int tag) override {
    auto transfer = std::make_unique<GlooTransfer>(*context_, bytes, true);
    transfer->buffer().send(peer, slot_of(tag));
    return transfer;
  }

  std::unique_ptr<Transfer> receive(const Bytes& bytes, int peer, int tag) override {
    auto transfer = std::make_unique<GlooTransfer>(*context_, bytes, false);
    if (peer != kAnyRank) {
      transfer->buffer().recv(peer, slot_of(tag));
      return std::move(transfer);
    }
    std::vector<int> peers;
    for (int other = 0; other < context_->size; ++other) {
      if (other != context_->rank) peers.push_back(other);
    }
    transfer->buffer().recv(peers, slot_of(tag));
    return transfer;
  }

  void all_reduce(const Bytes& bytes, const Reduction& reduction) override {
    gloo::AllreduceOptions options(context_);
    set_operand(options, bytes, reduction);
    options.setTag(next_tag_++);
    gloo::allreduce(options);
  }

  void reduce(const Bytes& bytes, const Reduction& reduction, int root) override {
    gloo::ReduceOptions options(context_);
    set_operand(options, bytes, reduction);
    options.setRoot(root);
    options.setTag(next_tag_++);
    gloo::reduce(options);
  }

  void broadcast(const Bytes& bytes, int root) override {
    gloo::BroadcastOptions options(context_);
    options.setOutput(bytes.data, bytes.size);
    options.setRoot(root);
    options.setTag(next_tag_++);
    gloo::broadcast(options);
  }

  // A wait that runs out wakes all others, which closing the connections would not.
  void break_off() override {
    try {
      context_->createUnboundBuffer(nullptr, 0)->waitRecv(Milliseconds(1));
    } catch (const gloo::IoException&) {
      return;
    }
  }

 private:
  std::shared_ptr<GlooStore> store_;
  std::shared_ptr<gloo::Context> context_;
  uint32_t next_tag_ = 0;
};

// Gloo's thread spins while another holds a connection's lock. If it could push that thread off its core,
// both would lose a whole time slice, which made a small step seven times as slow. So it inherits a policy
// that does not.
std::shared_ptr<gloo::transport::Device> create_device(const tcp::attr& where) {
  return std::async(std::launch::async,
                    [&] {
                      const sched_param none{};
                      pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
                      pthread_setname_np(pthread_self(), "taper-gloo");
                      return tcp::CreateDevice(where);
                    })
      .get();
}

class GlooBackend : public Backend {
 public:
  std::optional<RankInfo> place() const override { return std::nullopt; }
  int highest_tag() const override { return std::numeric_limits<int>::max(); }

  // A job's communicators share one device, and so one thread.
  std::unique_ptr<Communicator> connect(const Membership& membership) override {
    std::shared_ptr<gloo::transport::Device> device = device_.lock();
    if (!device || store_.lock() != membership.store) {
      tcp::attr where;
      const std::string interfaces =
          std::getenv("GLOO_SOCKET_IFNAME") ? std::getenv("GLOO_SOCKET_IFNAME") : "";
      where.iface = interfaces.substr(0, interfaces.find(','));
      if (where.iface.empty()) where.hostname = membership.address;
      device_ = device = create_device(where);
      store_ = membership.store;
    }
    return std::make_unique<GlooCommunicator>(membership, device);
  }

  void finish() override {}

 private:
  std::weak_ptr<gloo::transport::Device> device_;
  std::weak_ptr<Store> store_;
};

}  // namespace
}  // namespace taper::detail::cluster

taper::detail::cluster::Backend* taper_new_backend_1() { return new taper::detail::cluster::GlooBackend; }
