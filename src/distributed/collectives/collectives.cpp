// The collectives. Reductions and broadcasts are the transport's own. In all others, each rank sends its data
// directly to the rank that needs it, so no byte travels twice.
#include "distributed/collectives/collectives.h"

#include "core/device.h"
#include "distributed/collectives/channel.h"
#include "distributed/collectives/handshake.h"
#include "distributed/collectives/operands.h"

namespace taper::detail::cluster {
namespace {

using distributed::Options;
using distributed::Work;

// Checks the arguments of one collective, and builds its flight recorder entry and its body.
class CollectiveBuilder {
 public:
  // Calls build(collective) and submits the result. An Error from `build` is prefixed with `name`.
  template <class Build>
  static Work start(const char* name, const Options& options, Site site, Build build) {
    const EagerScope eagerly;
    const NoGrad no_grad;
    CollectiveBuilder call(name, options.group.group_(), std::move(site));
    if (call.group->rank < 0) return {};
    const bool on_device_ring = with_error_context(name, [&] {
      build(call);
      return uses_device_ring(*call.group, call.device.value_or(Device()), call.reduction);
    });
    if (on_device_ring) call.entry.detail += call.entry.detail.empty() ? "between GPUs" : " between GPUs";
    if (const std::string_view purpose = call.entry.site.purpose; !purpose.empty())
      call.entry.detail += format("{}({})", call.entry.detail.empty() ? "" : " ", purpose);
    auto whole = [body = std::move(call.body), handoff = StreamHandoff(call.device.value_or(Device())),
                  data_device = on_device_ring ? *call.device : Device()](Task& task) {
      handoff.run([&] { body(CollectiveChannel(task, data_device)); });
    };
    return submit(call.group, std::move(call.entry), options, std::move(whole), call.timeout);
  }

  // input() and output() check a tensor and record it in the entry.
  Tensor input(const Tensor& t) {
    Tensor own = on_common_device(operand(t, false));
    entry.inputs.add(own);
    return own;
  }
  Tensor output(const Tensor& t, bool is_written = true) {
    Tensor own = on_common_device(operand(t, is_written));
    entry.outputs.add(own);
    return own;
  }
  // Takes a list with one tensor for each member.
  TensorList list(const TensorList& tensors, bool is_output) {
    check(std::ssize(tensors) == group->size(),
          "the list must have a tensor for each of {} ranks, but has {}", group->size(), tensors.size());
    TensorList own;
    for (const Tensor& t : tensors) own.push_back(is_output ? output(t) : input(t));
    return own;
  }
  // Like list(), but each tensor must have the dtype and the number of elements of `one`.
  TensorList list_like(const Tensor& one, const TensorList& tensors, bool is_output) {
    TensorList own = list(tensors, is_output);
    for (const Tensor& t : own) {
      if (t.numel() != one.numel() || t.dtype() != one.dtype())
        fail("each tensor must be {}, but one in the list is {}", describe(one), describe(t));
    }
    return own;
  }
  // Like list_like(), for a list that only the root gives. The other ranks get undefined tensors.
  TensorList root_list(int root, const Tensor& one, const TensorList& tensors, bool is_output) {
    if (group->rank == root) return list_like(one, tensors, is_output);
    check(tensors.empty(), "only rank {} may give a list", group->ranks[root]);
    return TensorList(group->size());
  }
  // Returns a list by group rank in which only the entry of `peer` is defined.
  TensorList only_at(int peer, const Tensor& t) const {
    TensorList tensors(group->size());
    tensors[peer] = t;
    return tensors;
  }

  // These three set the body. The lists are indexed by group rank, with undefined tensors where nothing
  // moves.
  void send_and_receive(std::string operand, TensorList sends, TensorList receives);
  void reduce_scatter(const Tensor& result, TensorList parts, ReduceOp op);
  void all_to_all(TensorList receives, TensorList sends);

  std::shared_ptr<Group> group;
  FlightEntry entry;
  std::function<void(const CollectiveChannel&)> body;
  std::optional<Milliseconds> timeout;
  std::optional<Device> device;
  std::optional<Reduction> reduction;

 private:
  Tensor on_common_device(const Tensor& t) {
    check(device.value_or(t.device()) == t.device(), "the tensors must be on one device, not on {} and {}",
          device.value_or(Device()), t.device());
    device = t.device();
    return t;
  }

  CollectiveBuilder(const char* name, std::shared_ptr<Group> of, Site site)
      : group(std::move(of)), entry(name, std::move(site)) {}
};

// Turns a sum into a mean. On a device without complex kernels, it divides the real and imaginary parts.
void divide(const Tensor& t, int64_t count) {
  const bool as_pairs = is_complex(t.dtype()) && !backend_of(t.device()).capabilities.complex_kernels;
  (as_pairs ? view_as_real(t) : t).div_(count);
}

// Sends and receives one tensor for each member, and copies this rank's own. Tensors may be undefined or
// strided.
void exchange_tensors(const CollectiveChannel& channel, TensorList sends, const TensorList& receives) {
  const int own = channel.task.group->rank;
  std::vector<StagedOutput> written;
  std::vector<Bytes> outgoing(sends.size());
  std::vector<Bytes> incoming(sends.size());
  for (size_t peer = 0; peer < receives.size(); ++peer) {
    if (!receives[peer].defined()) continue;
    written.emplace_back(receives[peer], false, channel.device);
    incoming[peer] = bytes_of(written.back().flat);
  }
  Tensor flat;
  for (size_t peer = 0; peer < sends.size(); ++peer) {
    const Tensor& t = sends[peer];
    if (!t.defined()) continue;
    // An all_gather sends one tensor to all members, and stages it only once. An input that overlaps an
    // output is copied first.
    if (peer == 0 || !sends[peer - 1].defined() || !is_same(t, sends[peer - 1])) {
      const bool is_overwritten =
          std::ranges::any_of(written, [&](const StagedOutput& w) { return may_overlap(w.target, t); });
      flat = is_overwritten ? contiguous_copy(t, channel.device) : contiguous_on(t, channel.device);
    }
    outgoing[peer] = bytes_of(flat);
  }
  copy_bytes(incoming[own].data, channel.device, outgoing[own].data, channel.device, incoming[own].size);
  channel.exchange(std::move(outgoing), std::move(incoming));
  for (const StagedOutput& each : written) each.finish();
}

void CollectiveBuilder::send_and_receive(std::string operand, TensorList sends, TensorList receives) {
  body = [operand = std::move(operand), sends = std::move(sends),
          receives = std::move(receives)](const CollectiveChannel& channel) {
    handshake(channel.task, operand);
    exchange_tensors(channel, sends, receives);
  };
}

void CollectiveBuilder::reduce_scatter(const Tensor& result, TensorList parts, ReduceOp op) {
  entry.detail = format("by {}", op);
  reduction = reduction_for(result.dtype(), op);
  body = [=, parts = std::move(parts), reduction = *reduction](const CollectiveChannel& channel) {
    handshake(channel.task, describe(result));
    // The table has one row for each member. A GPU reduces it on the ring. Otherwise this rank receives its
    // part from every member into the rows, and combines them.
    const Tensor table = allocate({{std::ssize(parts), result.numel()}, result.dtype()}, channel.device);
    const TensorList rows = table.unbind(0);
    const bool on_device_ring = !has_host_memory(channel.device);
    const Tensor& total = rows[on_device_ring ? channel.task.group->rank : 0];
    if (on_device_ring) {
      for (size_t i = 0; i < rows.size(); ++i) rows[i].view(parts[i].shape()).copy_(parts[i]);
      channel.reduce_scatter(bytes_of(total), bytes_of(table), reduction);
    } else {
      exchange_tensors(channel, parts, rows);
      for (size_t i = 1; i < rows.size(); ++i)
        reduction.combine(pointer(total), pointer(total), pointer(rows[i]), result.numel());
    }
    if (op == ReduceOp::avg) divide(total, std::ssize(rows));
    result.copy_(total.view(result.shape()));
  };
}

void CollectiveBuilder::all_to_all(TensorList receives, TensorList sends) {
  const DType dtype = sends[0].dtype();
  for (size_t peer = 0; peer < sends.size(); ++peer) {
    for (const DType other : {sends[peer].dtype(), receives[peer].dtype()})
      check(other == dtype, "all tensors must have one dtype, not {} and {}", dtype, other);
    entry.sends.push_back(sends[peer].numel());
    entry.receives.push_back(receives[peer].numel());
  }
  check(entry.sends[group->rank] == entry.receives[group->rank],
        "this rank sends {} elements to itself, but expects {}", entry.sends[group->rank],
        entry.receives[group->rank]);
  send_and_receive(to_string(dtype), std::move(sends), std::move(receives));
}

// Splits a tensor into `count` parts along its first dimension: evenly, unless `sizes` are given.
TensorList split_among_ranks(const Tensor& whole, const std::vector<int64_t>& sizes, int count) {
  check(whole.dim() > 0, "a tensor with no dimensions cannot be split among ranks");
  check(!sizes.empty() || whole.size(0) % count == 0, "the first size of {} cannot be divided among {} ranks",
        whole.shape(), count);
  check(sizes.empty() || std::ssize(sizes) == count,
        "there must be a split size for each of {} ranks, not {}", count, sizes.size());
  SizeList parts;
  for (int i = 0; i < count; ++i) parts.push_back(sizes.empty() ? whole.size(0) / count : sizes[i]);
  return whole.split_with_sizes(parts);
}

// Splits `whole` into `count` parts, each with the dtype and the number of elements of `one`.
TensorList split_like(const Tensor& one, const Tensor& whole, int count) {
  check(whole.dtype() == one.dtype() && whole.numel() == one.numel() * count,
        "{} ranks with {} each need {} {} in all, not {}", count, describe(one), one.numel() * count,
        one.dtype(), describe(whole));
  return split_among_ranks(whole.is_contiguous() ? whole.view({-1}) : whole, {}, count);
}

}  // namespace

Work all_reduce_for(const std::string& purpose, const Tensor& tensor, ReduceOp op, const Options& options,
                    Site site, std::function<void(Communicator&)> method) {
  return CollectiveBuilder::start("all_reduce", options, std::move(site), [&](CollectiveBuilder& call) {
    const Tensor t = call.output(call.input(tensor));
    call.entry.detail = format("by {}{}{}", op, purpose.empty() ? "" : " ", purpose);
    call.reduction = reduction_for(t.dtype(), op);
    call.body = [=, method = std::move(method),
                 reduction = *call.reduction](const CollectiveChannel& channel) {
      const Group& group = *channel.task.group;
      handshake(channel.task, describe(t));
      const StagedOutput own(t, true, channel.device);
      if (method && t.numel() > 0) {
        method(*group.communicator);
      } else {
        channel.reduce(bytes_of(own.flat), reduction, {});
      }
      if (op == ReduceOp::avg) divide(own.flat, group.size());
      own.finish();
    };
  });
}

Work barrier_within(std::optional<Milliseconds> timeout, const Options& options, Site site) {
  return CollectiveBuilder::start("barrier", options, std::move(site), [&](CollectiveBuilder& call) {
    if (timeout) call.timeout = checked_timeout(*timeout);
    call.body = [](const CollectiveChannel& channel) { handshake(channel.task); };
  });
}

}  // namespace taper::detail::cluster

namespace taper::distributed {

using namespace detail;
using namespace detail::cluster;

Work all_reduce(const Tensor& tensor, ReduceOp op, const Options& options, Site site) {
  return all_reduce_for("", tensor, op, options, std::move(site));
}

Work reduce(const Tensor& tensor, int dst, ReduceOp op, const Options& options, Site site) {
  return CollectiveBuilder::start("reduce", options, std::move(site), [&](CollectiveBuilder& call) {
    const int root = call.group->group_rank_of(dst);
    const bool is_root = root == call.group->rank;
    const Tensor t = call.output(call.input(tensor), is_root);
    call.entry.detail = format("by {} to rank {}", op, dst);
    call.reduction = reduction_for(t.dtype(), op);
    call.body = [=, reduction = *call.reduction](const CollectiveChannel& channel) {
      handshake(channel.task, describe(t));
      // A transport may overwrite the bytes on any rank, so the ranks other than the root reduce a copy.
      const StagedOutput own(is_root ? t : contiguous_copy(t, channel.device), true, channel.device);
      channel.reduce(bytes_of(own.flat), reduction, root);
      if (op == ReduceOp::avg && is_root) divide(own.flat, channel.task.group->size());
      own.finish();
    };
  });
}

Work broadcast(const Tensor& tensor, int src, const Options& options, Site site) {
  return CollectiveBuilder::start("broadcast", options, std::move(site), [&](CollectiveBuilder& call) {
    const int root = call.group->group_rank_of(src);
    const bool is_root = root == call.group->rank;
    const Tensor t = call.output(call.input(tensor), !is_root);
    call.entry.detail = format("from rank {}", src);
    call.body = [=](const CollectiveChannel& channel) {
      handshake(channel.task, describe(t));
      const StagedOutput own(t, is_root, channel.device);
      channel.broadcast(bytes_of(own.flat), root);
      if (!is_root) own.finish();
    };
  });
}

Work gather(const Tensor& tensor, const TensorList& gather_list, int dst, const Options& options, Site site) {
  return CollectiveBuilder::start("gather", options, std::move(site), [&](CollectiveBuilder& call) {
    const int root = call.group->group_rank_of(dst);
    const Tensor t = call.input(tensor);
    call.entry.detail = format("to rank {}", dst);
    call.send_and_receive(describe(t), call.only_at(root, t), call.root_list(root, t, gather_list, true));
  });
}

Work scatter(const Tensor& tensor, const TensorList& scatter_list, int src, const Options& options,
             Site site) {
  return CollectiveBuilder::start("scatter", options, std::move(site), [&](CollectiveBuilder& call) {
    const int root = call.group->group_rank_of(src);
    const Tensor t = call.output(tensor);
    call.entry.detail = format("from rank {}", src);
    call.send_and_receive(describe(t), call.root_list(root, t, scatter_list, false), call.only_at(root, t));
  });
}

Work all_gather(const TensorList& tensor_list, const Tensor& tensor, const Options& options, Site site) {
  return CollectiveBuilder::start("all_gather", options, std::move(site), [&](CollectiveBuilder& call) {
    const Tensor t = call.input(tensor);
    call.send_and_receive(describe(t), TensorList(call.group->size(), t),
                          call.list_like(t, tensor_list, true));
  });
}

Work all_gather_single(const Tensor& output, const Tensor& input, const Options& options, Site site) {
  return CollectiveBuilder::start("all_gather", options, std::move(site), [&](CollectiveBuilder& call) {
    const Tensor t = call.input(input);
    call.send_and_receive(describe(t), TensorList(call.group->size(), t),
                          split_like(t, call.output(output), call.group->size()));
  });
}

Work reduce_scatter(const Tensor& output, const TensorList& input_list, ReduceOp op, const Options& options,
                    Site site) {
  return CollectiveBuilder::start("reduce_scatter", options, std::move(site), [&](CollectiveBuilder& call) {
    const Tensor t = call.output(output);
    call.reduce_scatter(t, call.list_like(t, input_list, false), op);
  });
}

Work reduce_scatter_single(const Tensor& output, const Tensor& input, ReduceOp op, const Options& options,
                           Site site) {
  return CollectiveBuilder::start("reduce_scatter", options, std::move(site), [&](CollectiveBuilder& call) {
    const Tensor t = call.output(output);
    call.reduce_scatter(t, split_like(t, call.input(input), call.group->size()), op);
  });
}

Work all_to_all(const TensorList& output_list, const TensorList& input_list, const Options& options,
                Site site) {
  return CollectiveBuilder::start("all_to_all", options, std::move(site), [&](CollectiveBuilder& call) {
    call.all_to_all(call.list(output_list, true), call.list(input_list, false));
  });
}

Work all_to_all_single(const Tensor& output, const Tensor& input,
                       const std::vector<int64_t>& output_split_sizes,
                       const std::vector<int64_t>& input_split_sizes, const Options& options, Site site) {
  return CollectiveBuilder::start("all_to_all", options, std::move(site), [&](CollectiveBuilder& call) {
    const int count = call.group->size();
    call.all_to_all(split_among_ranks(call.output(output), output_split_sizes, count),
                    split_among_ranks(call.input(input), input_split_sizes, count));
  });
}

Work barrier(const Options& options, Site site) { return barrier_within({}, options, std::move(site)); }

}  // namespace taper::distributed
