// PyTorch's view of a profile: key_averages(), which sums events by name, and the table of events.
#include "profiler/report/text.h"
#include "profiler/timeline.h"

namespace taper::profiler {
namespace {

using namespace detail;
using namespace detail::profiling;

// Returns the parts of a description by which events are grouped.
EventInfo group_of(const Description& description, const Grouping& grouping) {
  EventInfo group{{description.kind, grouping_name(description)}};
  if (grouping.group_by_overload_name) group.overload_name = description.overload_name;
  if (grouping.group_by_input_shape) group.input_shapes = description.input_shapes;
  const int64_t depth = std::clamp<int64_t>(grouping.group_by_stack_n, 0, std::ssize(description.stack));
  group.stack.assign(description.stack.begin(), description.stack.begin() + depth);
  return group;
}

using Measure = double (*)(const Event&);

template <auto kField>
double read(const Event& event) {
  return static_cast<double>(event.*kField);
}

// Returns the value that `sort_by` names. As in PyTorch, "cuda" and "xpu" stand for "device".
Measure measure_named(std::string name) {
  for (const std::string_view device : {"cuda", "xpu"}) {
    if (const size_t at = name.find(device); at != std::string::npos)
      name.replace(at, device.size(), "device");
  }
  const std::map<std::string_view, Measure> measures{
    {"count", read<&Event::count>},
    {"cpu_time", [](const Event& e) { return e.cpu_time_total / static_cast<double>(e.count); }},
    {"cpu_time_total", read<&Event::cpu_time_total>},
    {"self_cpu_time_total", read<&Event::self_cpu_time_total>},
    {"device_time", [](const Event& e) { return e.device_time_total / static_cast<double>(e.count); }},
    {"device_time_total", read<&Event::device_time_total>},
    {"self_device_time_total", read<&Event::self_device_time_total>},
    {"cpu_memory_usage", read<&Event::cpu_memory_usage>},
    {"self_cpu_memory_usage", read<&Event::self_cpu_memory_usage>},
    {"flops", read<&Event::flops>},
    {"bytes", read<&Event::bytes>},
    {"least_time", read<&Event::least_time>},
    {"counted_time", read<&Event::counted_time>},
  };
  if (const auto found = measures.find(name); found != measures.end()) return found->second;
  std::vector<std::string_view> names;
  for (const auto& [known, measure] : measures) names.push_back(known);
  fail("cannot sort by '{}', only by: {}", name, join(names));
}

struct Field {
  TextTable::Column column;
  std::function<std::string(const Event&)> show;
};

// Returns the table's columns, leaving out those for which no event has a value.
std::vector<Field> fields_for(const EventList& events, const Event& total, const TableOptions& options) {
  const auto any = [&](auto has) { return std::ranges::any_of(events, has); };
  const auto time = [&](double Event::* field) {
    return [=, unit = options.time_unit](const Event& e) { return show_time(e.*field, unit); };
  };
  const auto share = [&](double Event::* field, double whole) {
    return [=](const Event& e) { return show_percent(e.*field / whole, 2); };
  };
  const auto memory = [](int64_t Event::* field) {
    return [=](const Event& e) { return show_amount(static_cast<double>(e.*field), "B"); };
  };
  const auto amount = [](double Event::* field, const char* unit) {
    return [=](const Event& e) { return e.*field > 0 ? show_amount(e.*field, unit) : "--"; };
  };
  std::vector<Field> fields;
  const auto add = [&](bool is_shown, std::initializer_list<Field> more) {
    if (is_shown) fields.insert(fields.end(), more);
  };
  add(true, {{{"Name", true, options.max_name_column_width}, [](const Event& e) { return e.name(); }}});
  add(any([](const Event& e) { return !e.description->overload_name.empty(); }),
      {{{"Overload Name", true}, [](const Event& e) { return e.description->overload_name; }}});
  add(true, {{{"Self CPU %"}, share(&Event::self_cpu_time_total, total.self_cpu_time_total)},
             {{"Self CPU"}, time(&Event::self_cpu_time_total)},
             {{"CPU total %"}, share(&Event::cpu_time_total, total.self_cpu_time_total)},
             {{"CPU total"}, time(&Event::cpu_time_total)},
             {{"CPU time avg"}, [unit = options.time_unit](const Event& e) {
                return show_time(e.cpu_time_total / static_cast<double>(e.count), unit);
              }}});
  add(total.self_device_time_total > 0,
      {{{"Self device"}, time(&Event::self_device_time_total)},
       {{"Self device %"}, share(&Event::self_device_time_total, total.self_device_time_total)},
       {{"Device total"}, time(&Event::device_time_total)}});
  add(any([](const Event& e) { return e.self_cpu_memory_usage != 0; }),
      {{{"CPU Mem"}, memory(&Event::cpu_memory_usage)},
       {{"Self CPU Mem"}, memory(&Event::self_cpu_memory_usage)}});
  add(true, {{{"# of Calls"}, [](const Event& e) { return std::to_string(e.count); }}});
  add(total.counted_time > 0, {{{"Total FLOPs"}, amount(&Event::flops, "FLOP")},
                               {{"Bytes moved"}, amount(&Event::bytes, "B")},
                               {{"% of limit"}, [](const Event& e) {
                                  return e.least_time > 0 ? show_percent(e.least_time / e.counted_time)
                                                          : "--";
                                }}});
  add(any([](const Event& e) { return !e.description->input_shapes.empty(); }),
      {{{"Input Shapes", true, options.max_shapes_column_width},
        [](const Event& e) { return show_shapes(e.description->input_shapes); }}});
  return fields;
}

// Shortens a frame from the front, because its file and function say more than its folders.
std::string shortened(const std::string& frame, int64_t max_width) {
  if (max_width < 4 || std::ssize(frame) <= max_width) return frame;
  size_t first = frame.size() - max_width + 3;
  // Do not cut inside a UTF-8 character.
  while ((static_cast<unsigned char>(frame[first]) & 0xC0) == 0x80) ++first;
  return "..." + frame.substr(first);
}

}  // namespace

EventList EventList::key_averages(const Grouping& grouping) const {
  EventList rows;
  rows.dropped = dropped;
  std::unordered_map<const Description*, size_t> by_description;
  std::map<std::tuple<Kind, std::string, std::string, std::string, std::vector<std::string>>, size_t> by_key;
  for (const Event& event : *this) {
    const auto [known, is_new] = by_description.try_emplace(event.description.get());
    if (is_new) {
      EventInfo group = group_of(*event.description, grouping);
      // An operator has one row, whether it ran eagerly or as a plan's kernel.
      const Kind kind = group.kind == Kind::kernel ? Kind::op : group.kind;
      known->second = by_key
                          .try_emplace({kind, group.name, group.overload_name,
                                        show_shapes(group.input_shapes), group.stack},
                                       rows.size())
                          .first->second;
      if (known->second == rows.size()) {
        rows.push_back({.description = std::make_shared<const EventInfo>(std::move(group)),
                        .count = 0,
                        .start = event.start,
                        .thread = event.thread,
                        .parent = event.parent});
      }
    }
    accumulate(rows[known->second], event);
  }
  return rows;
}

Event EventList::total_average() const {
  Event total{.description = std::make_shared<const EventInfo>(EventInfo{{Kind::range, "Total"}}),
              .count = 0};
  for (const Event& event : *this) accumulate(total, event);
  return total;
}

std::string EventList::table(const TableOptions& options) const {
  const std::string& unit = options.time_unit;
  check(unit.empty() || unit == "s" || unit == "ms" || unit == "us",
        "time_unit must be s, ms or us, not '{}'", unit);
  std::vector<const Event*> rows;
  for (const Event& event : *this) {
    if (!options.top_level_events_only || event.parent < 0) rows.push_back(&event);
  }
  if (!options.sort_by.empty()) {
    const Measure measure = measure_named(options.sort_by);
    std::ranges::stable_sort(rows, std::greater(), [&](const Event* event) { return measure(*event); });
  }
  if (options.row_limit >= 0 && std::ssize(rows) > options.row_limit) rows.resize(options.row_limit);
  std::string note = dropped.empty() ? "" : dropped + "\n";
  if (empty()) return note;

  const Event total = total_average();
  const std::vector<Field> fields = fields_for(*this, total, options);
  std::vector<TextTable::Column> columns;
  for (const Field& field : fields) columns.push_back(field.column);
  if (std::ranges::any_of(rows, [](const Event* e) { return !e->description->stack.empty(); }))
    columns.push_back({"Source Location", true});
  TextTable table(columns);
  for (const Event* event : rows) {
    std::vector<std::string> cells;
    for (const Field& field : fields) cells.push_back(field.show(*event));
    if (event->description->stack.empty()) table.add(cells);
    for (const std::string& frame : event->description->stack) {
      cells.resize(fields.size());
      cells.push_back(shortened(frame, options.max_src_column_width));
      table.add(std::exchange(cells, {}));
    }
  }
  std::string text = (options.header.empty() ? "" : options.header + "\n") + table.text();
  text += format("Self CPU time total: {}\n", show_time(total.self_cpu_time_total, unit));
  if (total.self_device_time_total > 0)
    text += format("Self device time total: {}\n", show_time(total.self_device_time_total, unit));
  return text + note;
}

}  // namespace taper::profiler
