// Binds the distributed library, for taper.distributed and taper.nn.parallel. A collective is started with
// the GIL held, and Work.wait() then waits for it without the GIL.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <taper/data_parallel.h>

#include "bindings.h"
#include "distributed/plugins.h"
#include "distributed/sharding.h"
#include "optional_libraries.h"

namespace taper::python {
namespace {

namespace dist = distributed;
using cluster::Site;
using dist::ProcessGroup;
using dist::ReduceOp;

// Returns a str as UTF-8, or "?" if the str cannot be encoded.
std::string utf8_or_placeholder(PyObject* string) {
  if (const char* utf8 = PyUnicode_AsUTF8(string)) return utf8;
  PyErr_Clear();
  return "?";
}

// Returns the innermost Python frames outside the taper package. Errors and the flight recorder use the
// frames to show where a collective was called.
Site caller() {
  constexpr size_t kMaxFrames = 4;
  static const std::string package_folder = [] {
    const std::string file = utf8_or_placeholder(nb::object(support("__file__")).ptr());
    return file.substr(0, file.rfind('/') + 1);
  }();
  std::vector<Site::Frame> frames;
  nb::object current = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (current.is_valid() && frames.size() < kMaxFrames) {
    auto* const frame = reinterpret_cast<PyFrameObject*>(current.ptr());
    PyCodeObject* code = PyFrame_GetCode(frame);
    const nb::object code_owner = nb::steal(reinterpret_cast<PyObject*>(code));
    std::string file = utf8_or_placeholder(code->co_filename);
    if (!file.starts_with(package_folder))
      frames.push_back({utf8_or_placeholder(code->co_name), std::move(file), PyFrame_GetLineNumber(frame)});
    current = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return Site(std::move(frames));
}

// Converts one argument of a collective. A NumPy array is refused, because converting it may make a copy, and
// the result would then be written to that copy.
template <class T>
T operand(nb::handle object) {
  if constexpr (std::is_same_v<T, Tensor>) {
    if (!tensor_in(object)) fail_type("a collective takes tensors, not a {}", class_of(object));
    return *tensor_in(object);
  } else if constexpr (std::is_same_v<T, TensorList>) {
    if (tensor_in(object)) fail_type("a list of tensors is needed here, not one tensor");
    TensorList tensors;
    for (const nb::handle item : object.is_none() ? nb::list() : nb::list(object))
      tensors.push_back(operand<Tensor>(item));
    return tensors;
  } else {
    T value{};
    if (!nb::try_cast(object, value))
      fail_type("{} is not {}", nb::repr(object).c_str(),
                std::is_enum_v<T> ? "a ReduceOp" : "a rank, a tag or a list of sizes");
    return value;
  }
}

// Binds a collective. The last two parameters of `start` are the options and the call site. Python passes the
// other arguments and then the process group, and the collective is always asynchronous.
template <class... A>
void bind_collective(nb::module_& module, const char* name, dist::Work (*start)(A...)) {
  module.def(name, [start](const nb::args& given) {
    constexpr size_t kCount = sizeof...(A) - 2;
    const dist::Options options{nb::cast<ProcessGroup>(given[kCount]), true};
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return start(operand<std::decay_t<std::tuple_element_t<kIndex, std::tuple<A...>>>>(given[kIndex])...,
                   options, caller());
    }(std::make_index_sequence<kCount>());
  });
}

std::optional<cluster::Milliseconds> to_timeout(std::optional<int64_t> milliseconds) {
  return milliseconds ? std::optional(cluster::Milliseconds(*milliseconds)) : std::nullopt;
}

void bind_groups(nb::module_& module) {
  nb::class_<ProcessGroup>(module, "ProcessGroup", "Ranks that call collectives together.")
      .def(nb::init<>())
      .def("rank", &ProcessGroup::rank)
      .def("size", &ProcessGroup::size)
      .def("ranks", &ProcessGroup::ranks)
      .def("name", &ProcessGroup::name)
      .def("backend", &ProcessGroup::backend)
      .def(
          "__eq__", [](const ProcessGroup& a, const ProcessGroup& b) { return a.group_() == b.group_(); },
          nb::is_operator())
      .def("__hash__", [](const ProcessGroup& self) { return self.group_()->number; })
      .def("__repr__", [](const ProcessGroup& self) {
        return format("<process group {} of [{}]>", self.name(), join(self.ranks()));
      });
  module.def("world", [] { return ProcessGroup(ProcessGroup().group_()); });
  module.def("available_backends", dist::available_backends).def("is_initialized", dist::is_initialized);
  // Returns whether NCCL or RCCL can be used.
  module.def("has_nccl", [] {
    try {
      cluster::require_rings();
      return true;
    } catch (const Error&) {
      return false;
    }
  });
  module.def("init_process_group", [](const std::string& backend, const std::string& method,
                                      std::optional<int64_t> timeout, int size, int rank) {
    dist::InitOptions options{.backend = backend, .init_method = method, .world_size = size, .rank = rank};
    options.timeout = to_timeout(timeout).value_or(options.timeout);
    interruptibly([&] { dist::init_process_group(options); });
  });
  module.def("destroy_process_group", dist::destroy_process_group, nb::call_guard<nb::gil_scoped_release>());
  module.def("abandon_job", cluster::abandon_job);
  module.def("dump_flight_recorder", [] { return to_str(maybe_unlocked(true, dist::dump_flight_recorder)); });
  module.def("new_group", [](const std::vector<int>& ranks, std::optional<int64_t> timeout) {
    return maybe_interruptibly(
        true, [&, site = caller()] { return dist::new_group(ranks, to_timeout(timeout), site); });
  });
}

void bind_collectives(nb::module_& module) {
  nb::enum_<ReduceOp> ops(module, "ReduceOp");
  for (int i = 0; const char* name : {"SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "AVG"})
    ops.value(name, static_cast<ReduceOp>(i++));
  nb::class_<dist::Work>(module, "Work")
      .def("wait",
           [](const dist::Work& self, std::optional<int64_t> timeout) {
             interruptibly([&] { self.wait(to_timeout(timeout)); });
           })
      .def("is_completed", &dist::Work::is_completed)
      .def("source_rank", &dist::Work::source_rank);
  bind_collective(module, "all_reduce", dist::all_reduce);
  bind_collective(module, "reduce", dist::reduce);
  bind_collective(module, "broadcast", dist::broadcast);
  bind_collective(module, "barrier", dist::barrier);
  bind_collective(module, "gather", dist::gather);
  bind_collective(module, "scatter", dist::scatter);
  bind_collective(module, "all_gather", dist::all_gather);
  bind_collective(module, "all_gather_single", dist::all_gather_single);
  bind_collective(module, "reduce_scatter", dist::reduce_scatter);
  bind_collective(module, "reduce_scatter_single", dist::reduce_scatter_single);
  bind_collective(module, "all_to_all", dist::all_to_all);
  bind_collective(module, "all_to_all_single", dist::all_to_all_single);
  bind_collective(module, "send", dist::send);
  bind_collective(module, "recv", dist::recv);
  module.def("monitored_barrier", [](std::optional<int64_t> timeout, const ProcessGroup& group) {
    return cluster::barrier_within(to_timeout(timeout), {group, true}, caller());
  });
}

// Binds what DistributedDataParallel, DistributedSampler and ZeroRedundancyOptimizer are built on.
void bind_training(nb::module_& module) {
  using cluster::Replica;
  nb::class_<Replica>(module, "Replica")
      .def("__init__",
           [](Replica* self, nb::handle parameters, nb::handle buffers, const ProcessGroup& group,
              double bucket_cap_mb, bool broadcast_buffers, bool init_sync) {
             interruptibly([&, named_parameters = from_mapping(parameters),
                            named_buffers = from_mapping(buffers), site = caller()] {
               new (self) Replica(named_parameters, named_buffers,
                                  {group, bucket_cap_mb, broadcast_buffers, init_sync}, site);
             });
           })
      .def("before_forward",
           [](const Replica& self, const TensorList& buffers) {
             interruptibly([&, site = caller()] { self.before_forward(buffers, site); });
           })
      .def("after_forward", &Replica::after_forward)
      .def("set_syncs", &Replica::set_syncs)
      .def("begin_join", &Replica::begin_join)
      .def("cancel_join", &Replica::cancel_join)
      // Returns whether the call had gradients.
      .def("shadow_call",
           [](const Replica& self) {
             return maybe_interruptibly(true, [&, site = caller()] {
               return self.shadow_call(site) == Replica::Shadowed::call_and_gradients;
             });
           })
      .def("end_join", [](const Replica& self, const TensorList& buffers) {
        interruptibly([&, site = caller()] { self.end_join(buffers, site); });
      });
  using Optional = std::optional<Tensor>;
  module.def("sync_batch_norm", [](const Tensor& input, const Optional& mean, const Optional& variance,
                                   const Optional& weight, const Optional& bias, double momentum, double eps,
                                   const ProcessGroup& group) {
    return maybe_interruptibly(true, [&, site = caller()] {
      const Tensor none;
      return dist::sync_batch_norm(input, mean.value_or(none), variance.value_or(none), weight.value_or(none),
                                   bias.value_or(none), momentum, eps, group, site);
    });
  });
  module.def("sample_indices", [](int64_t count, int64_t epoch, int replicas, int rank, bool shuffle,
                                  int64_t seed, bool drop_last) {
    return dist::sample_indices(count, epoch, {replicas, rank, shuffle, seed, drop_last});
  });
  module.def("owners_of", cluster::owners_of);
  module.def("sharded_step",
             [](const std::vector<TensorList>& params, const ProcessGroup& group, nb::handle step) {
               interruptibly([&, site = caller()] {
                 cluster::sharded_step(params, group, site, [&] {
                   const nb::gil_scoped_acquire locked;
                   step();
                 });
               });
             });
}

// Binds what taper.distributed.checkpoint is built on. Paths go to Python as bytes, since they need not be
// UTF-8.
void bind_checkpoints(nb::module_& module) {
  nb::enum_<cluster::Part>(module, "Part")
      .value("NONE", cluster::Part::none)
      .value("COMMON", cluster::Part::common)
      .value("OWN", cluster::Part::own);
  module.def("parts_of", [](const std::vector<std::pair<std::string, TensorList>>& given,
                            const std::optional<ProcessGroup>& group) {
    std::vector<cluster::StateEntry> entries;
    for (const auto& [description, tensors] : given) entries.push_back({description, tensors});
    return maybe_interruptibly(true,
                               [&, site = caller()] { return cluster::parts_of(entries, group, site); });
  });
  module.def("write_shards",
             [](nb::handle folder, const std::optional<ProcessGroup>& group, nb::handle write) {
               interruptibly([&, path = path_of(folder), site = caller()] {
                 cluster::write_shards(path, group, site, [&](const std::string& file) {
                   const nb::gil_scoped_acquire locked;
                   try {
                     write(nb::bytes(file.c_str()));
                   } catch (const nb::python_error& error) {
                     fail("{}", nb::str(error.value()).c_str());
                   }
                 });
               });
             });
  module.def("read_index", [](nb::handle folder) {
    const cluster::CheckpointIndex index = cluster::read_index(path_of(folder));
    nb::list paths;
    for (const std::string& path : index.shards) paths.append(nb::bytes(path.c_str()));
    return nb::make_tuple(paths, index.has_parts);
  });
  module.def("saver_for", cluster::saver_for);
  module.def("refuse_entry", [](nb::handle folder, const std::string& name, int savers) {
    cluster::refuse_entry(path_of(folder), name, savers);
  });
}

}  // namespace

void bind_distributed(nb::module_ module) {
  bind_groups(module);
  bind_collectives(module);
  bind_training(module);
  bind_checkpoints(module);
}

}  // namespace taper::python
