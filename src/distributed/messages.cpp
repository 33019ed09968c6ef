// Sends and receives. A header goes first, under the user's tag, so that a wrong size is an error and not an
// overrun. It names the tag under which the tensor follows. NCCL has no tags, so a GPU's tensors go by the
// CPU.
#include "distributed/carrier.h"
#include "distributed/greeting.h"
#include "distributed/operands.h"

namespace taper::detail::cluster {
namespace {

struct Header {
  int64_t sender, message;
  FixedText<48> content;
  SiteText site;
};

int payload_tag(int64_t message) {
  return kFirstPayloadTag + static_cast<int>(message % (kFirstHeaderTag - kFirstPayloadTag));
}

Entry message_entry(const char* name, const Group& group, std::optional<int> peer, int tag, const Tensor& t,
                    Site site) {
  Entry entry(name, std::move(site));
  entry.is_p2p = true;
  entry.tag = tag;
  entry.peer = peer ? group.place_of(*peer) : Communicator::kAnyRank;
  check(entry.peer != group.rank && group.size() > 1, "a rank cannot send to itself");
  const int highest = group.job->launch.backend->highest_tag() - kFirstHeaderTag;
  check(tag >= 0 && tag <= highest, "the tag is {}, but must be from 0 to {}", tag, highest);
  entry.inputs.add(t);
  entry.outputs.add(t);
  return entry;
}

// Transfers that begin on the caller's thread, which keeps them in order. A failure waits for the task.
class Posted {
 public:
  template <class Post>
  Posted(Group& group, int peer, Post post) {
    Lock lock = group.job->lock();
    if (!group.job->cause.empty() && group.job->verdict.empty()) return;
    group.job->check_health(lock);
    const std::shared_ptr<Communicator> engine = group.communicator;
    lock.unlock();
    try {
      const Lock in_order(group.posting);
      post(*engine,
           [&](std::unique_ptr<Transfer> transfer) { transfers_.push_back({peer, std::move(transfer)}); });
    } catch (const std::runtime_error& error) {
      failure_ = peer < 0 ? error.what() : group.lost_connection(peer, error);
    }
  }

  void await(const Task& task, const char* lack) {
    check(failure_.empty(), "{}", failure_);
    task.await(std::move(transfers_), lack);
  }

 private:
  std::vector<Task::Awaited> transfers_;
  std::string failure_;
};

}  // namespace
}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

Work send(const Tensor& tensor, int dst, int tag, const Options& options, Site site) {
  const Eagerly eagerly;
  const std::shared_ptr<Group> group = options.group.group_();
  if (group->rank < 0) return {};
  const Tensor t = about("send", [&] { return flat_on(operand(tensor, false), {}); });
  Entry entry = about("send", [&] { return message_entry("send", *group, dst, tag, t, std::move(site)); });
  const auto posted =
      std::make_shared<Posted>(*group, entry.peer, [&](Communicator& engine, const auto& keep) {
        const Shared<Header> header;
        header[0].sender = group->rank;
        header[0].content.set(describe(t));
        header[0].site = text_of(entry.site);
        header[0].message = entry.message = group->messages_sent[entry.peer]++;
        keep(engine.send(header.bytes(), entry.peer, kFirstHeaderTag + tag));
        if (t.numel() > 0) keep(engine.send(bytes_of(t), entry.peer, payload_tag(entry.message)));
      });
  return submit(group, std::move(entry), options,
                [posted](Task& task) { posted->await(task, "received it"); });
}

Work recv(const Tensor& tensor, std::optional<int> src, int tag, const Options& options, Site site) {
  const Eagerly eagerly;
  const std::shared_ptr<Group> group = options.group.group_();
  if (group->rank < 0) return {};
  const Tensor t = about("recv", [&] { return operand(tensor, true); });
  Entry entry = about("recv", [&] { return message_entry("recv", *group, src, tag, t, std::move(site)); });
  const Shared<Header> header;
  const auto posted =
      std::make_shared<Posted>(*group, entry.peer, [&](Communicator& engine, const auto& keep) {
        keep(engine.receive(header.bytes(), entry.peer, kFirstHeaderTag + tag));
      });
  return submit(group, std::move(entry), options, [=, handover = Handover(t.device())](Task& task) {
    posted->await(task, "sent it");
    const auto sender = static_cast<int>(header[0].sender);
    Lock lock(group->job->mutex);
    task.entry->peer = sender;
    task.entry->message = header[0].message;
    lock.unlock();
    if (header[0].content.get() != describe(t)) {
      const flight::Side from{{group->ranks.at(sender)}, header[0].site.get()};
      const flight::Side to{{group->ranks[group->rank]}, text_of(task.entry->site).get()};
      fail("rank {} sent {}, but rank {} expects {}{}", from.ranks[0], header[0].content.get(), to.ranks[0],
           describe(t), name_sites({from, to}));
    }
    const Written own(t, false, {});
    std::vector<Task::Awaited> payload;
    if (t.numel() > 0)
      payload.push_back(
          {sender, group->communicator->receive(bytes_of(own.flat), sender, payload_tag(header[0].message))});
    task.await(std::move(payload), "finished sending it");
    handover.run([&] { own.finish(); });
  });
}

}  // namespace taper::distributed
