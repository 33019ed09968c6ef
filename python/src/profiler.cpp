// Binds the profiler's session and events, and traces Python calls. taper/profiler wraps these classes in
// PyTorch's interface.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <frameobject.h>

#include "bindings.h"
#include "profiler/exports.h"

namespace taper::python {
namespace {

using namespace profiling;
using profiler::Event;
using profiler::EventList;

// Converts any str to UTF-8. Lone surrogates, which a file's name may contain, are escaped with backslashes.
std::string text_of(nb::handle text) {
  const nb::object bytes = nb::steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
  if (!bytes) throw nb::python_error();
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// Records an event for each call of a Python function on one thread. The calls that are in progress when the
// tracer is constructed get events too.
class CallTracer {
 public:
  // Functions in files whose paths begin with `hidden` get no events.
  explicit CallTracer(std::string hidden) : hidden_(std::move(hidden)) {
    std::vector<nb::object> frames;
    for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
         frame && !frame.is_none(); frame = frame.attr("f_back"))
      frames.push_back(frame);
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame)
      enter(reinterpret_cast<PyFrameObject*>(frame->ptr()));
  }

  // The callback for PyEval_SetProfile.
  static int trace(PyObject* self, PyFrameObject* frame, int what, PyObject* /*argument*/) {
    CallTracer& tracer = *nb::inst_ptr<CallTracer>(self);
    if (what == PyTrace_RETURN && !tracer.open_.empty()) {
      end_event(tracer.open_.back());
      tracer.open_.pop_back();
    }
    if (what != PyTrace_CALL) return 0;
    try {
      tracer.enter(frame);
      return 0;
    } catch (...) {
      set_python_error();
      return -1;
    }
  }

 private:
  // A script can generate new code without end, so the cache of names is emptied when it reaches this size.
  static constexpr size_t kMaxCachedNames = 100'000;

  void enter(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (!names_.contains(code.ptr())) {
      if (names_.size() >= kMaxCachedNames) names_.clear();
      const auto* info = reinterpret_cast<PyCodeObject*>(code.ptr());
      const std::string file = text_of(info->co_filename);
      std::string label;
      if (!file.starts_with(hidden_))
        label = format("{}({}): {}", file, info->co_firstlineno, text_of(info->co_name));
      names_[code.ptr()] = {code, std::move(label)};
    }
    const std::string& name = names_[code.ptr()].second;
    open_.push_back(name.empty() ? Mark() : begin_event(Kind::python, name));
  }

  std::string hidden_;
  std::vector<Mark> open_;  // The events of the calls in progress, innermost last.
  // The event name for each code object, which is empty for hidden code. An entry keeps its code object
  // alive.
  std::unordered_map<PyObject*, std::pair<nb::object, std::string>> names_;
};

nb::list strings_of(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_str(text));
  return list;
}

std::vector<std::vector<int64_t>> lists_of(const std::vector<Shape>& shapes) {
  std::vector<std::vector<int64_t>> lists;
  for (const Shape& shape : shapes) lists.emplace_back(shape.begin(), shape.end());
  return lists;
}

EventList to_event_list(const nb::list& events, const std::string& dropped) {
  EventList list;
  list.dropped = dropped;
  for (const nb::handle event : events) {
    if (!nb::isinstance<Event>(event)) fail_type("a list of events cannot hold {}", class_of(event));
    list.push_back(nb::cast<const Event&>(event));
  }
  return list;
}

const std::vector<Event>& as_vector(const EventList& events) { return events; }

void bind_events(nb::module_& module) {
  using Self = const Event&;
  nb::class_<Event>(module, "_Event")
      .def(nb::init<const Event&>())
      .def_prop_ro("name", [](Self e) { return to_str(e.name()); })
      .def_prop_ro("kind", [](Self e) { return to_str(name_of(e.description->kind)); })
      .def_prop_ro("overload_name", [](Self e) { return to_str(e.description->overload_name); })
      .def_prop_ro("fused", [](Self e) { return to_str(e.description->fused); })
      .def_prop_ro("stack", [](Self e) { return strings_of(e.description->stack); })
      .def_prop_ro("input_shapes", [](Self e) { return lists_of(e.description->input_shapes); })
      .def_prop_ro("output_shapes", [](Self e) { return lists_of(e.description->output_shapes); })
      .def_prop_ro("input_dtypes", [](Self e) { return e.description->input_dtypes; })
      .def_prop_ro("flops", [](Self e) { return std::llround(e.flops); })
      .def_prop_ro("bytes", [](Self e) { return std::llround(e.bytes); })
      .def("_origins",
           [](Self e) {
             nb::list origins;
             for (const auto& [op, path, source, share] : e.description->origins)
               origins.append(nb::make_tuple(to_str(op), to_str(path), to_str(source), share));
             return origins;
           })
      .def_ro("count", &Event::count)
      .def_ro("thread", &Event::thread)
      .def_ro("is_async", &Event::is_async)
      .def_ro("cpu_time_total", &Event::cpu_time_total)
      .def_ro("self_cpu_time_total", &Event::self_cpu_time_total)
      .def_ro("device_time_total", &Event::device_time_total)
      .def_ro("self_device_time_total", &Event::self_device_time_total)
      .def_ro("cpu_memory_usage", &Event::cpu_memory_usage)
      .def_ro("self_cpu_memory_usage", &Event::self_cpu_memory_usage)
      .def_ro("least_time", &Event::least_time)
      .def_ro("counted_time", &Event::counted_time)
      .def_ro("_start", &Event::start)
      .def_ro("_parent", &Event::parent)
      .def_ro("_forward", &Event::forward);
  module.def("_key_averages", [](const nb::list& events, bool by_shape, int64_t frames, bool by_overload) {
    return std::vector(as_vector(to_event_list(events, "").key_averages({by_shape, frames, by_overload})));
  });
  module.def("_total_average",
             [](const nb::list& events) { return to_event_list(events, "").total_average(); });
  module.def("_table", [](const nb::list& events, const std::string& dropped, const std::string& sort_by,
                          int64_t rows, int64_t source_width, int64_t name_width, int64_t shapes_width,
                          const nb::str& header, bool top_level, const std::string& unit) {
    return to_str(to_event_list(events, dropped)
                      .table({sort_by, rows, source_width, name_width, shapes_width, text_of(header),
                              top_level, unit}));
  });
}

void bind_session(nb::module_& module) {
  const auto action = [](int number) { return static_cast<profiler::Action>(number); };
  nb::class_<Session>(module, "_ProfileSession")
      .def("__init__",
           [](Session* self, bool shapes, bool memory, bool stacks, bool flops, bool accumulates,
              int64_t max_events) {
             new (self) Session({{}, {}, shapes, memory, stacks, flops, accumulates, max_events});
           })
      .def(
          "begin_step",
          [=](Session& self, int current, std::optional<int64_t> step_number) {
            self.begin_step(action(current), step_number);
          },
          nb::arg(), nb::arg().none())
      .def("end_step", [=](Session& self, int next) { return self.end_step(action(next)); })
      .def("collect", &Session::collect)
      .def_prop_ro("is_started", &Session::is_started)
      .def_prop_ro("is_recording", &Session::is_recording)
      .def("events", [](Session& self) { return std::vector(as_vector(self.results()->events)); })
      .def("key_averages",
           [](Session& self, bool by_shape, int64_t frames, bool by_overload) {
             return std::vector(
                 as_vector(self.results()->events.key_averages({by_shape, frames, by_overload})));
           })
      .def("allocations",
           [](Session& self) {
             nb::list list;
             for (const profiler::Allocation& a : self.results()->allocations)
               list.append(nb::make_tuple(a.time, a.bytes, a.total, a.event));
             return list;
           })
      .def("dropped", [](Session& self) { return self.results()->events.dropped; })
      .def("dropped_events",
           [](Session& self) {
             nb::dict counts;
             for (size_t kind = 0; kind < kKinds; ++kind) {
               if (const int64_t count = self.results()->dropped[kind])
                 counts[to_str(name_of(static_cast<Kind>(kind)))] = count;
             }
             return counts;
           })
      .def("add_metadata", [](Session& self, const nb::str& key,
                              const nb::str& json) { self.add_metadata(text_of(key), text_of(json)); })
      .def("export_trace", [](Session& self, nb::handle path) { export_trace(self, path_of(path)); })
      .def("export_page", [](Session& self, nb::handle path) { export_page(self, path_of(path)); });
  module.def("_schedule",
             [](int64_t wait, int64_t warmup, int64_t active, int64_t repeat, int64_t skip, bool skips_wait) {
               const auto cycle = profiler::schedule({wait, warmup, active, repeat, skip, skips_wait});
               return std::function([cycle](int64_t step) { return static_cast<int>(cycle(step)); });
             });
}

// The base class of record_function. Its __enter__ and __exit__ run no Python code, so a range costs little,
// and the tracer records no call that would overlap the range's ends.
struct Range {
  nb::str name;
  std::vector<Mark> open = {};
};

}  // namespace

void bind_profiler(nb::module_& module) {
  bind_events(module);
  bind_session(module);
  nb::class_<Range>(module, "_Range")
      .def("__init__", [](Range* self, const nb::str& name) { new (self) Range{name}; })
      .def_ro("name", &Range::name)
      .def("__enter__",
           [](nb::pointer_and_handle<Range> self) {
             self.p->open.push_back(profiler_hooks() ? begin_event(Kind::range, text_of(self.p->name))
                                                     : Mark());
             return nb::borrow(self.h);
           })
      .def("__exit__", [](Range& self, const nb::args&) {
        if (!self.open.empty()) {
          end_event(self.open.back());
          self.open.pop_back();
        }
      });
  const nb::class_<CallTracer> opaque(module, "_CallTracer");
  module.def("_trace_calls", [](const nb::str& hidden) {
    const nb::object tracer =
        nb::cast(std::make_unique<CallTracer>(text_of(hidden)).release(), nb::rv_policy::take_ownership);
    PyEval_SetProfile(CallTracer::trace, tracer.ptr());
    return tracer;
  });
}

}  // namespace taper::python
