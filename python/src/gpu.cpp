// Binds the GPU library: devices, streams, events, settings and the jiterator. taper/_devices.py gives them
// PyTorch's names.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <taper/gpu.h>

#include "backends/gpu/codegen/kernel_files.h"
#include "backends/gpu/codegen/prelude.h"
#include "backends/gpu/drivers/compilers.h"
#include "backends/gpu/fallback.h"
#include "bindings.h"
#include "optional_libraries.h"

namespace taper::python {
namespace {

namespace api = taper::gpu;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

// Adapts a function of a Device to take the device's name, which is how Python represents a device.
template <auto kFunction>
auto by_device_name(const std::string& device) {
  return kFunction(Device(device));
}

void bind_streams(nb::module_& module) {
  using api::Event, api::Stream;
  nb::class_<Stream>(module, "Stream")
      .def("__init__", [](Stream* self, const std::string& device) { new (self) Stream(Device(device)); })
      .def_prop_ro("device", [](const Stream& s) { return to_string(s.device()); })
      .def_prop_ro("id", &Stream::id)
      .def("query", &Stream::query, Unlocked())
      .def("synchronize", &Stream::synchronize, Unlocked())
      .def("wait_event", &Stream::wait_event, Unlocked());
  nb::class_<Event>(module, "Event")
      .def(nb::init<>())
      .def("record", &Event::record)
      .def("query", &Event::query)
      .def("synchronize", [](const Event& e) { maybe_unlocked(true, [copy = e] { copy.synchronize(); }); })
      .def("elapsed_time", [](const Event& start, const Event& end) {
        return maybe_unlocked(true, [start, end] { return start.elapsed_time(end); });
      });
  module.def("default_stream", by_device_name<api::default_stream>)
      .def("current_stream", by_device_name<api::current_stream>);
  module.def("set_stream", api::set_stream).def("record_stream", api::record_stream);
}

void bind_settings(nb::module_& module) {
  using api::Attention, api::Settings, api::Statistics;
  nb::enum_<Attention>(module, "Attention")
      .value("automatic", Attention::automatic)
      .value("flash", Attention::flash)
      .value("vendor", Attention::vendor)
      .value("plain", Attention::plain);
  nb::class_<Settings>(module, "Settings")
      .def_rw("vendor_libraries", &Settings::vendor_libraries)
      .def_rw("vendor_convolutions", &Settings::vendor_convolutions)
      .def_rw("allow_tf32", &Settings::allow_tf32)
      .def_rw("matmul_tf32", &Settings::matmul_tf32, nb::for_setter(nb::arg().none()))
      .def_rw("convolution_tf32", &Settings::convolution_tf32, nb::for_setter(nb::arg().none()))
      .def_rw("allow_fast_convolutions", &Settings::allow_fast_convolutions)
      .def_rw("benchmark", &Settings::benchmark)
      .def_rw("benchmark_limit", &Settings::benchmark_limit)
      .def_rw("immediate", &Settings::immediate)
      .def_rw("attention", &Settings::attention)
      .def_rw("graph_warmup", &Settings::graph_warmup, nb::for_setter(nb::arg().none()))
      .def_rw("deterministic", &Settings::deterministic)
      .def_rw("allow_fallback", &Settings::allow_fallback)
      .def_rw("defer_errors", &Settings::defer_errors)
      .def_rw("debug", &Settings::debug)
      .def_rw("cache_directory", &Settings::cache_directory)
      .def_rw("kernel_directory", &Settings::kernel_directory);
  nb::class_<Statistics>(module, "Statistics")
      .def_ro("kernels_compiled", &Statistics::kernels_compiled)
      .def_ro("kernels_read", &Statistics::kernels_read)
      .def_ro("launches", &Statistics::launches)
      .def_ro("graphs_captured", &Statistics::graphs_captured)
      .def_ro("graph_replays", &Statistics::graph_replays)
      .def_ro("fallbacks", &Statistics::fallbacks);
  module.def("get_settings", api::get_settings).def("set_settings", api::set_settings);
  module.def("get_statistics", api::get_statistics);
}

// Tells the GPU library where pip and conda may have installed vendor libraries. The GPU library opens those
// on any thread and with locks held, so it cannot ask Python at that time.
void share_python_folders() {
  const nb::module_ sys = nb::module_::import_("sys");
  std::vector<std::string> path;
  for (const nb::handle entry : sys.attr("path")) {
    if (nb::isinstance<nb::str>(entry)) path.push_back(path_of(entry));
  }
  detail::gpu::set_python_folders(std::move(path), path_of(sys.attr("prefix")));
}

Device::Type device_type_named(const std::string& name) {
  if (name == "cuda") return Device::Type::cuda;
  if (name == "hip") return Device::Type::hip;
  return Device::Type::opencl;
}

}  // namespace

void bind_gpu(nb::module_ module) {
  share_python_folders();
  detail::gpu::warning_handler = [](const std::string& text) {
    const nb::gil_scoped_acquire locked;
    warn(text);
  };
  bind_streams(module);
  bind_settings(module);
  nb::class_<api::DeviceProperties>(module, "DeviceProperties")
      .def_ro("name", &api::DeviceProperties::name)
      .def_ro("architecture", &api::DeviceProperties::architecture)
      .def_ro("total_memory", &api::DeviceProperties::total_memory)
      .def_ro("multi_processor_count", &api::DeviceProperties::multi_processor_count);
  module.def("device_count",
             [](const std::string& kind) { return api::device_count(device_type_named(kind)); });
  module.def("index_of", [](const std::string& device) { return Device(device).index(); });
  module.def("set_device", by_device_name<api::set_device>);
  module.def("get_device_properties", by_device_name<api::get_device_properties>);
  module.def("synchronize", by_device_name<api::synchronize>, Unlocked());
  module.def("memory_allocated", by_device_name<api::memory_allocated>);
  module.def("max_memory_allocated", by_device_name<api::max_memory_allocated>);
  module.def("memory_reserved", by_device_name<api::memory_reserved>);
  module.def("reset_peak_memory_stats", by_device_name<api::reset_peak_memory_stats>);
  module.def("empty_cache", by_device_name<api::empty_cache>, Unlocked());
  nb::class_<api::Jiterator>(module, "Jiterator")
      .def(nb::init<const std::string&, int>())
      .def("__call__",
           [](const api::Jiterator& jiterator, const TensorList& tensors, const nb::list& numbers) {
             std::vector<Scalar> scalars;
             for (const nb::handle number : numbers) scalars.push_back(to_value(number).get<Scalar>());
             return jiterator(tensors, scalars);
           });
  // For tests: compiles a kernel's body after the prelude, and returns the size of the binary.
  module.def("compile_body",
             [](const std::string& name, const std::string& body, const std::string& architecture) {
               using namespace detail::gpu;
               return compile_for({name, prelude(dialect_of(architecture)) + body, ""}, architecture).size();
             });
  // For tests: compiles for a device that is newer than NVRTC, which gives PTX instead of a binary.
  module.def("ptx_of", [](const std::string& source) {
    constexpr int kLatest = std::numeric_limits<int>::max();
    return detail::gpu::compile_for_cuda_device({"kernel", source, ""}, kLatest, kLatest);
  });
  module.def("compile", [](nb::handle model, const std::string& architecture, nb::handle directory,
                           const TensorList& inputs) {
    return maybe_interruptibly(true, [&, from = path_of(model), to = path_of(directory)] {
      return api::compile(from, architecture, to, inputs);
    });
  });
}

}  // namespace taper::python
