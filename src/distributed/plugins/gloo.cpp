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

#include "distributed/threads.h"
#include "distributed/transport.h"

namespace taper::detail::cluster {
namespace {

namespace tcp = gloo::transport::tcp;

// Gloo's own collectives use slot prefixes up to 8, so 0x40 cannot collide with them.
uint64_t slot_of(int tag) { return gloo::Slot::build(0x40, static_cast<uint32_t>(tag)); }

// Gloo closes every connection when one of its own waits times out. So its waits are given no timeout, and
// this timer's thread interrupts them instead.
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
  // A forked process lacks its parent's timer thread, so each process has its own timer.
  static Timer& of_this_process() {
    static std::mutex mutex;
    static auto& timers = *new std::map<pid_t, Timer*>;
    const std::lock_guard lock(mutex);
    Timer*& timer = timers[getpid()];
    if (!timer) timer = new Timer;
    return *timer;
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
    if (has_marker()) std::memcpy(bytes.data + bytes.size - kMarker.size(), kMarker.data(), kMarker.size());
  }

  gloo::transport::UnboundBuffer& buffer() const { return *buffer_; }

  bool wait(Milliseconds limit) override {
    if (is_done_) return true;
    const auto interrupt = [&] {
      if (is_send_) {
        buffer_->abortWaitSend();
      } else {
        buffer_->abortWaitRecv();
      }
    };
    const auto wait = [&] { return is_send_ ? buffer_->waitSend(kForEver) : buffer_->waitRecv(kForEver); };
    // The marker shows that nothing has arrived. A wait that is aborted beforehand returns at once, and still
    // throws if the peer is lost.
    if (limit == Milliseconds(0) && has_marker() && bytes_.text().ends_with(kMarker)) {
      interrupt();
      return wait();
    }
    is_done_ = Timer::within(std::max(limit, Milliseconds(1)), interrupt, wait);
    return is_done_;
  }

 private:
  static constexpr Milliseconds kForEver = std::chrono::days(3650);
  // Gloo cannot test a transfer without waiting. So this marker is written at the end of a receive's buffer,
  // and a poll takes the receive as unfinished while the marker is still there.
  static constexpr std::string_view kMarker = "\x9D\x41\xF7\x0B\xC2\x6E\x38\xA5";

  bool has_marker() const { return !is_send_ && bytes_.size >= std::ssize(kMarker); }

  Bytes bytes_;
  // Declared after `bytes_`, so that it is destroyed first. From then on Gloo does not touch the bytes.
  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  bool is_send_;
  bool is_done_ = false;
};

// Presents the job's store to Gloo, with the keys under the communicator's name.
class GlooStore : public gloo::rendezvous::Store {
 public:
  explicit GlooStore(GroupSpec spec) : spec_(std::move(spec)) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    spec_.store->set(spec_.name + "/" + key, {data.begin(), data.end()});
  }
  std::vector<char> get(const std::string& key) override {
    const std::string value = spec_.store->get(spec_.name + "/" + key, spec_.timeout);
    return {value.begin(), value.end()};
  }
  using Store::wait;
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

 private:
  GroupSpec spec_;
};

// Gloo takes the element size from a C++ type. Any type of the right size will do, because the reduce
// function is Taper's.
template <class Options>
void set_operand(Options& options, const Bytes& bytes, const Reduction& reduction) {
  const auto set_output_as = [&]<class T>(T) {
    options.setOutput(reinterpret_cast<T*>(bytes.data), bytes.size / sizeof(T));
  };
  switch (itemsize(reduction.dtype)) {
    case 1:
      set_output_as(uint8_t{});
      break;
    case 2:
      set_output_as(uint16_t{});
      break;
    case 4:
      set_output_as(uint32_t{});
      break;
    case 8:
      set_output_as(uint64_t{});
      break;
    default:
      set_output_as(std::array<uint64_t, 2>{});
  }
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
  GlooCommunicator(const GroupSpec& spec, std::shared_ptr<gloo::transport::Device> device)
      : store_(std::make_shared<GlooStore>(spec)) {
    const auto context =
        std::make_shared<gloo::rendezvous::Context>(spec.rank, static_cast<int>(spec.ranks.size()));
    // Gloo's timeout is longer than the task's, because the task's error says more.
    context->setTimeout(spec.timeout + std::chrono::seconds(10));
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
      return transfer;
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

  // When one of Gloo's waits times out, all its other waits wake up. Closing the connections would not wake
  // them.
  void abort_calls() override {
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

// Gloo's thread spins while another thread holds a connection's lock. If it could preempt that thread, both
// would lose a whole time slice, which made a small training step seven times as slow. So the device is
// created from a thread with the SCHED_BATCH policy, which Gloo's thread inherits and which does not preempt.
std::shared_ptr<gloo::transport::Device> create_device(const tcp::attr& attributes) {
  return std::async(std::launch::async,
                    [&] {
                      const sched_param none{};
                      pthread_setschedparam(pthread_self(), SCHED_BATCH, &none);
                      pthread_setname_np(pthread_self(), "taper-gloo");
                      return tcp::CreateDevice(attributes);
                    })
      .get();
}

class GlooTransport : public Transport {
 public:
  std::optional<RankInfo> launcher_rank() const override { return std::nullopt; }
  int max_tag() const override { return std::numeric_limits<int>::max(); }

  // A job's communicators share one device, and so one thread.
  std::unique_ptr<Communicator> connect(const GroupSpec& spec) override {
    std::shared_ptr<gloo::transport::Device> device = device_.lock();
    if (!device || store_.lock() != spec.store) {
      tcp::attr attributes;
      const char* setting = std::getenv("GLOO_SOCKET_IFNAME");
      const std::string interfaces = setting ? setting : "";
      attributes.iface = interfaces.substr(0, interfaces.find(','));
      if (attributes.iface.empty()) attributes.hostname = spec.address;
      device = create_device(attributes);
      device_ = device;
      store_ = spec.store;
    }
    return std::make_unique<GlooCommunicator>(spec, device);
  }

  void finish() override {}

 private:
  std::weak_ptr<gloo::transport::Device> device_;
  std::weak_ptr<Store> store_;
};

}  // namespace
}  // namespace taper::detail::cluster

taper::detail::cluster::Transport* taper_new_backend_1() { return new taper::detail::cluster::GlooTransport; }
