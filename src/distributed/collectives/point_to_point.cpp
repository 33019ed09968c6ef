// Point-to-point sends and receives. A header goes first, under the user's tag, so that a size mismatch is an
// error instead of a buffer overrun. The header's message number gives the tag under which the tensor
// follows. NCCL has no tags, so a GPU's tensors are staged through host memory.
#include "distributed/collectives/channel.h"
#include "distributed/collectives/handshake.h"
#include "distributed/collectives/operands.h"

namespace taper::detail::cluster {
namespace {

struct MessageHeader {
  int64_t sender;         // A group rank.
  int64_t message;        // The message's number among those from this sender to this receiver.
  FixedText<48> content;  // Such as "100 float32".
  SiteText site;
};

int payload_tag(int64_t message) {
  return kFirstPayloadTag + static_cast<int>(message % (kFirstHeaderTag - kFirstPayloadTag));
}

// Checks the arguments of a send or a receive, and returns its flight recorder entry.
FlightEntry message_entry(const char* name, const Group& group, std::optional<int> peer, int tag,
                          const Tensor& t, Site site) {
  FlightEntry entry(name, std::move(site));
  entry.is_p2p = true;
  entry.tag = tag;
  entry.peer = peer ? group.group_rank_of(*peer) : Communicator::kAnyRank;
  check(entry.peer != group.rank && group.size() > 1, "a rank cannot send to itself");
  const int highest = group.job->launch.transport->max_tag() - kFirstHeaderTag;
  check(tag >= 0 && tag <= highest, "the tag is {}, but must be from 0 to {}", tag, highest);
  entry.inputs.add(t);
  entry.outputs.add(t);
  return entry;
}

// Transfers that start on the caller's thread, so that they are posted in the order of the calls. If posting
// fails, the error is kept until the task waits for them.
class PostedTransfers {
 public:
  // Calls post(communicator, keep), which must pass each transfer that it starts to keep().
  template <class Post>
  PostedTransfers(Group& group, int peer, Post post) {
    Lock lock = group.job->lock();
    if (!group.job->cause.empty() && group.job->error_message.empty()) return;
    group.job->check_health(lock);
    const std::shared_ptr<Communicator> communicator = group.communicator;
    lock.unlock();
    try {
      const Lock in_order(group.post_mutex);
      post(*communicator,
           [&](std::unique_ptr<Transfer> transfer) { transfers_.push_back({peer, std::move(transfer)}); });
    } catch (const std::runtime_error& error) {
      failure_ = peer < 0 ? error.what() : group.lost_connection_message(peer, error);
    }
  }

  void await(const Task& task, const char* pending_action) {
    check(failure_.empty(), "{}", failure_);
    task.await(std::move(transfers_), pending_action);
  }

 private:
  std::vector<Task::PendingTransfer> transfers_;
  std::string failure_;
};

}  // namespace
}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

Work send(const Tensor& tensor, int dst, int tag, const Options& options, Site site) {
  const EagerScope eagerly;
  const std::shared_ptr<Group> group = options.group.group_();
  if (group->rank < 0) return {};
  const Tensor t = with_error_context("send", [&] { return contiguous_on(operand(tensor, false), {}); });
  FlightEntry entry =
      with_error_context("send", [&] { return message_entry("send", *group, dst, tag, t, std::move(site)); });
  const auto posted = std::make_shared<PostedTransfers>(
      *group, entry.peer, [&](Communicator& communicator, const auto& keep) {
        const SharedArray<MessageHeader> header;
        header[0].sender = group->rank;
        header[0].content.set(describe(t));
        header[0].site = site_text(entry.site);
        entry.message = group->messages_sent[entry.peer]++;
        header[0].message = entry.message;
        keep(communicator.send(header.bytes(), entry.peer, kFirstHeaderTag + tag));
        if (t.numel() > 0) keep(communicator.send(bytes_of(t), entry.peer, payload_tag(entry.message)));
      });
  return submit(group, std::move(entry), options,
                [posted](Task& task) { posted->await(task, "received it"); });
}

Work recv(const Tensor& tensor, std::optional<int> src, int tag, const Options& options, Site site) {
  const EagerScope eagerly;
  const std::shared_ptr<Group> group = options.group.group_();
  if (group->rank < 0) return {};
  const Tensor t = with_error_context("recv", [&] { return operand(tensor, true); });
  FlightEntry entry =
      with_error_context("recv", [&] { return message_entry("recv", *group, src, tag, t, std::move(site)); });
  const SharedArray<MessageHeader> header;
  const auto posted = std::make_shared<PostedTransfers>(
      *group, entry.peer, [&](Communicator& communicator, const auto& keep) {
        keep(communicator.receive(header.bytes(), entry.peer, kFirstHeaderTag + tag));
      });
  return submit(group, std::move(entry), options, [=, handoff = StreamHandoff(t.device())](Task& task) {
    posted->await(task, "sent it");
    const auto sender = static_cast<int>(header[0].sender);
    Lock lock(group->job->mutex);
    task.entry->peer = sender;
    task.entry->message = header[0].message;
    lock.unlock();
    if (header[0].content.get() != describe(t)) {
      const flight::Side from{{group->ranks.at(sender)}, header[0].site.get()};
      const flight::Side to{{group->ranks[group->rank]}, site_text(task.entry->site).get()};
      fail("rank {} sent {}, but rank {} expects {}{}", from.ranks[0], header[0].content.get(), to.ranks[0],
           describe(t), format_sides({from, to}));
    }
    const StagedOutput own(t, false, {});
    std::vector<Task::PendingTransfer> payload;
    if (t.numel() > 0)
      payload.push_back(
          {sender, group->communicator->receive(bytes_of(own.flat), sender, payload_tag(header[0].message))});
    task.await(std::move(payload), "finished sending it");
    handoff.run([&] { own.finish(); });
  });
}

}  // namespace taper::distributed
