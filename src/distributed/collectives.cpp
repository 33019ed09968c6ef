// The collectives. Reductions and broadcasts are the engine's own. In the rest, each rank sends each other
// one what it is to have, which moves no byte twice.
#include "distributed/collectives.h"

#include "core/device.h"
#include "distributed/carrier.h"
#include "distributed/greeting.h"
#include "distributed/operands.h"

namespace taper::detail::cluster {
namespace {

using distributed::Options;
using distributed::Work;

// Builds one call. Any Error on the way gets the collective's name.
class Collective {
 public:
  template <class Build>
  static Work start(const char* name, const Options& options, Site site, Build build) {
    const Eagerly eagerly;
    const NoGrad no_grad;
    Collective call(name, options.group.group_(), std::move(site));
    if (call.group->rank < 0) return {};
    const bool by_ring = about(name, [&] {
      build(call);
      return goes_by_ring(*call.group, call.device.value_or(Device()), call.reduction);
    });
    if (by_ring) call.entry.detail += call.entry.detail.empty() ? "between GPUs" : " between GPUs";
    if (const std::string_view purpose = call.entry.site.purpose; !purpose.empty())
      call.entry.detail += format("{}({})", call.entry.detail.empty() ? "" : " ", purpose);
    auto whole = [body = std::move(call.body), handover = Handover(call.device.value_or(Device())),
                  where = by_ring ? *call.device : Device()](Task& task) {
      handover.run([&] { body(Carrier(task, where)); });
    };
    return submit(call.group, std::move(call.entry), options, std::move(whole), call.timeout);
  }

  Tensor input(const Tensor& t) {
    Tensor own = placed(operand(t, false));
    entry.inputs.add(own);
    return own;
  }
  Tensor output(const Tensor& t, bool is_written = true) {
    Tensor own = placed(operand(t, is_written));
    entry.outputs.add(own);
    return own;
  }
  // One for each member.
  TensorList list(const TensorList& tensors, bool is_output) {
    check(std::ssize(tensors) == group->size(),
          "the list must have a tensor for each of {} ranks, but has {}", group->size(), tensors.size());
    TensorList own;
    for (const Tensor& t : tensors) own.push_back(is_output ? output(t) : input(t));
    return own;
  }
  // The same, where all must be like `one`.
  TensorList list_like(const Tensor& one, const TensorList& tensors, bool is_output) {
    TensorList own = list(tensors, is_output);
    for (const Tensor& t : own) {
      if (t.numel() != one.numel() || t.dtype() != one.dtype())
        fail("each tensor must be {}, but one in the list is {}", describe(one), describe(t));
    }
    return own;
  }
  // The same for a list that only the root has.
  TensorList root_list(int root, const Tensor& one, const TensorList& tensors, bool is_output) {
    if (group->rank == root) return list_like(one, tensors, is_output);
    check(tensors.empty(), "only rank {} may give a list", group->ranks[root]);
    return TensorList(group->size());
  }
  TensorList only_at(int peer, const Tensor& t) const {
    TensorList tensors(group->size());
    tensors[peer] = t;
    return tensors;
  }

  // By member, with undefined tensors where nothing moves.
  void route(std::string operand, TensorList sends, TensorList receives);
  void reduce_scatter(const Tensor& result, TensorList parts, ReduceOp op);
  void all_to_all(TensorList receives, TensorList sends);

  std::shared_ptr<Group> group;
  Entry entry;
  std::function<void(const Carrier&)> body;
  std::optional<Milliseconds> timeout;
  std::optional<Device> device;
  std::optional<Reduction> reduction;

 private:
  Tensor placed(const Tensor& t) {
    check(device.value_or(t.device()) == t.device(), "the tensors must be on one device, not on {} and {}",
          device.value_or(Device()), t.device());
    device = t.device();
    return t;
  }

  Collective(const char* name, std::shared_ptr<Group> of, Site site)
      : group(std::move(of)), entry(name, std::move(site)) {}
};

void divide(const Tensor& t, int64_t count) {
  const bool as_pairs = is_complex(t.dtype()) && !backend_of(t.device()).capabilities.complex_kernels;
  (as_pairs ? view_as_real(t) : t).div_(count);
}

void move_all(const Carrier& carrier, TensorList sends, const TensorList& receives) {
  const int own = carrier.task.group->rank;
  std::vector<Written> written;
  std::vector<Bytes> outgoing(sends.size());
  std::vector<Bytes> incoming(sends.size());
  for (size_t peer = 0; peer < receives.size(); ++peer) {
    if (!receives[peer].defined()) continue;
    incoming[peer] = bytes_of(written.emplace_back(receives[peer], false, carrier.device).flat);
  }
  Tensor flat;
  for (size_t peer = 0; peer < sends.size(); ++peer) {
    const Tensor& t = sends[peer];
    if (!t.defined()) continue;
    if (peer == 0 || !sends[peer - 1].defined() || !is_same(t, sends[peer - 1])) {
      const bool is_overwritten =
          std::ranges::any_of(written, [&](const Written& w) { return may_overlap(w.target, t); });
      flat = is_overwritten ? flat_copy(t, carrier.device) : flat_on(t, carrier.device);
    }
    outgoing[peer] = bytes_of(flat);
  }
  copy_bytes(incoming[own].data, carrier.device, outgoing[own].data, carrier.device, incoming[own].size);
  carrier.exchange(std::move(outgoing), std::move(incoming));
  for (const Written& each : written) each.finish();
}

void Collective::route(std::string operand, TensorList sends, TensorList receives) {
  body = [operand = std::move(operand), sends = std::move(sends),
          receives = std::move(receives)](const Carrier& carrier) {
    greet(carrier.task, operand);
    move_all(carrier, sends, receives);
  };
}

void Collective::reduce_scatter(const Tensor& result, TensorList parts, ReduceOp op) {
  entry.detail = format("by {}", op);
  reduction = reduction_for(result.dtype(), op);
  body = [=, parts = std::move(parts), reduction = *reduction](const Carrier& carrier) {
    greet(carrier.task, describe(result));
    const Tensor table = allocate({{std::ssize(parts), result.numel()}, result.dtype()}, carrier.device);
    const TensorList rows = table.unbind(0);
    const bool by_ring = !has_host_memory(carrier.device);
    const Tensor& total = rows[by_ring ? carrier.task.group->rank : 0];
    if (by_ring) {
      for (size_t i = 0; i < rows.size(); ++i) rows[i].view(parts[i].shape()).copy_(parts[i]);
      carrier.reduce_scatter(bytes_of(total), bytes_of(table), reduction);
    } else {
      move_all(carrier, parts, rows);
      for (size_t i = 1; i < rows.size(); ++i)
        reduction.combine(pointer(total), pointer(total), pointer(rows[i]), result.numel());
    }
    if (op == ReduceOp::avg) divide(total, std::ssize(rows));
    result.copy_(total.view(result.shape()));
  };
}

void Collective::all_to_all(TensorList receives, TensorList sends) {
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
  route(to_string(dtype), std::move(sends), std::move(receives));
}

// Along the first dimension.
TensorList cut(const Tensor& whole, const std::vector<int64_t>& sizes, int count) {
  check(whole.dim() > 0, "a tensor with no dimension cannot be cut");
  check(!sizes.empty() || whole.size(0) % count == 0, "the first size of {} cannot be divided among {} ranks",
        whole.shape(), count);
  check(sizes.empty() || std::ssize(sizes) == count,
        "there must be a split size for each of {} ranks, not {}", count, sizes.size());
  SizeList parts;
  for (int i = 0; i < count; ++i) parts.push_back(sizes.empty() ? whole.size(0) / count : sizes[i]);
  return whole.split_with_sizes(parts);
}

TensorList cut_like(const Tensor& one, const Tensor& whole, int count) {
  check(whole.dtype() == one.dtype() && whole.numel() == one.numel() * count,
        "{} ranks with {} each need {} {} in all, not {}", count, describe(one), one.numel() * count,
        one.dtype(), describe(whole));
  return cut(whole.is_contiguous() ? whole.view({-1}) : whole, {}, count);
}

}  // namespace

Work all_reduce_for(const std::string& purpose, const Tensor& tensor, ReduceOp op, const Options& options,
                    Site site, std::function<void(Communicator&)> method) {
  return Collective::start("all_reduce", options, std::move(site), [&](Collective& call) {
    const Tensor t = call.output(call.input(tensor));
    call.entry.detail = format("by {}{}{}", op, purpose.empty() ? "" : " ", purpose);
    call.reduction = reduction_for(t.dtype(), op);
    call.body = [=, method = std::move(method), reduction = *call.reduction](const Carrier& carrier) {
      const Group& group = *carrier.task.group;
      greet(carrier.task, describe(t));
      const Written own(t, true, carrier.device);
      method&& t.numel() > 0 ? method(*group.communicator)
                             : carrier.reduce(bytes_of(own.flat), reduction, {});
      if (op == ReduceOp::avg) divide(own.flat, group.size());
      own.finish();
    };
  });
}

Work barrier_within(std::optional<Milliseconds> timeout, const Options& options, Site site) {
  return Collective::start("barrier", options, std::move(site), [&](Collective& call) {
    if (timeout) call.timeout = checked_timeout(*timeout);
    call.body = [](const Carrier& carrier) { greet(carrier.task); };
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
  return Collective::start("reduce", options, std::move(site), [&](Collective& call) {
    const int root = call.group->place_of(dst);
    const bool is_root = root == call.group->rank;
    const Tensor t = call.output(call.input(tensor), is_root);
    call.entry.detail = format("by {} to rank {}", op, dst);
    call.reduction = reduction_for(t.dtype(), op);
    call.body = [=, reduction = *call.reduction](const Carrier& carrier) {
      greet(carrier.task, describe(t));
      const Written own(is_root ? t : flat_copy(t, carrier.device), true, carrier.device);
      carrier.reduce(bytes_of(own.flat), reduction, root);
      if (op == ReduceOp::avg && is_root) divide(own.flat, carrier.task.group->size());
      own.finish();
    };
  });
}

Work broadcast(const Tensor& tensor, int src, const Options& options, Site site) {
  return Collective::start("broadcast", options, std::move(site), [&](Collective& call) {
    const int root = call.group->place_of(src);
    const bool is_root = root == call.group->rank;
    const Tensor t = call.output(call.input(tensor), !is_root);
    call.entry.detail = format("from rank {}", src);
    call.body = [=](const Carrier& carrier) {
      greet(carrier.task, describe(t));
      const Written own(t, is_root, carrier.device);
      carrier.broadcast(bytes_of(own.flat), root);
      if (!is_root) own.finish();
    };
  });
}

Work gather(const Tensor& tensor, const TensorList& gather_list, int dst, const Options& options, Site site) {
  return Collective::start("gather", options, std::move(site), [&](Collective& call) {
    const int root = call.group->place_of(dst);
    const Tensor t = call.input(tensor);
    call.entry.detail = format("to rank {}", dst);
    call.route(describe(t), call.only_at(root, t), call.root_list(root, t, gather_list, true));
  });
}

Work scatter(const Tensor& tensor, const TensorList& scatter_list, int src, const Options& options,
             Site site) {
  return Collective::start("scatter", options, std::move(site), [&](Collective& call) {
    const int root = call.group->place_of(src);
    const Tensor t = call.output(tensor);
    call.entry.detail = format("from rank {}", src);
    call.route(describe(t), call.root_list(root, t, scatter_list, false), call.only_at(root, t));
  });
}

Work all_gather(const TensorList& tensor_list, const Tensor& tensor, const Options& options, Site site) {
  return Collective::start("all_gather", options, std::move(site), [&](Collective& call) {
    const Tensor t = call.input(tensor);
    call.route(describe(t), TensorList(call.group->size(), t), call.list_like(t, tensor_list, true));
  });
}

Work all_gather_single(const Tensor& output, const Tensor& input, const Options& options, Site site) {
  return Collective::start("all_gather", options, std::move(site), [&](Collective& call) {
    const Tensor t = call.input(input);
    call.route(describe(t), TensorList(call.group->size(), t),
               cut_like(t, call.output(output), call.group->size()));
  });
}

Work reduce_scatter(const Tensor& output, const TensorList& input_list, ReduceOp op, const Options& options,
                    Site site) {
  return Collective::start("reduce_scatter", options, std::move(site), [&](Collective& call) {
    const Tensor t = call.output(output);
    call.reduce_scatter(t, call.list_like(t, input_list, false), op);
  });
}

Work reduce_scatter_single(const Tensor& output, const Tensor& input, ReduceOp op, const Options& options,
                           Site site) {
  return Collective::start("reduce_scatter", options, std::move(site), [&](Collective& call) {
    const Tensor t = call.output(output);
    call.reduce_scatter(t, cut_like(t, call.input(input), call.group->size()), op);
  });
}

Work all_to_all(const TensorList& output_list, const TensorList& input_list, const Options& options,
                Site site) {
  return Collective::start("all_to_all", options, std::move(site), [&](Collective& call) {
    call.all_to_all(call.list(output_list, true), call.list(input_list, false));
  });
}

Work all_to_all_single(const Tensor& output, const Tensor& input,
                       const std::vector<int64_t>& output_split_sizes,
                       const std::vector<int64_t>& input_split_sizes, const Options& options, Site site) {
  return Collective::start("all_to_all", options, std::move(site), [&](Collective& call) {
    const int count = call.group->size();
    call.all_to_all(cut(call.output(output), output_split_sizes, count),
                    cut(call.input(input), input_split_sizes, count));
  });
}

Work barrier(const Options& options, Site site) { return barrier_within({}, options, std::move(site)); }

}  // namespace taper::distributed
