// Writes a profile as one HTML file: page.html, with page.js and the data inserted.
#include "base/text.h"
#include "profiler/exports.h"

namespace taper::detail::profiling {
namespace {

#include "page.inc"

using profiler::Event;

// More than these would make the page slow to open. The longest events are kept, so an event's parent is kept
// too.
constexpr size_t kMaxEvents = 50'000;
constexpr size_t kMaxPoints = 2000;
constexpr size_t kMaxRows = 2000;

// Returns the start and end of the step of median length, or of the whole profile if it has no steps.
std::pair<double, double> typical_span(const Timeline& timeline) {
  std::vector<const Event*> steps;
  double end = 0;
  for (const Event& event : timeline.events) {
    if (is_step(*event.description)) steps.push_back(&event);
    end = std::max(end, event.start + event.cpu_time_total);
  }
  if (steps.empty()) return {0, end};
  std::ranges::sort(steps, {}, &Event::cpu_time_total);
  const Event& median = *steps[steps.size() / 2];
  return {median.start, median.start + median.cpu_time_total};
}

std::string info_json(const EventInfo& info) {
  JsonObject json;
  json.add("name", info.name)
      .add("kind", name_of(info.kind))
      .add("fuses", fused_operators(info))
      .add("shapes", shapes_of(info));
  std::vector<std::string> modules;  // The modules that have a share of the time.
  for (const profiler::Origin& origin : info.origins) {
    if (origin.share > 0 && std::ranges::count(modules, origin.module) == 0) modules.push_back(origin.module);
  }
  const profiler::Origin* origin = costliest_origin(info);
  json.add("modules", modules).add("source", origin ? origin->source : "");
  return json.add("is_matmul", info.cost.flops > 0).text();
}

// The flame chart's data. Each event is [index into "infos", parent, start, length, thread, least time,
// FLOPs, bytes].
JsonObject flame_json(const Timeline& timeline, double begin, double end) {
  std::vector<const Event*> kept;
  for (const Event& event : timeline.events) {
    if (event.start >= begin && event.start <= end && event.cpu_time_total > 0) kept.push_back(&event);
  }
  const size_t all = kept.size();
  std::ranges::stable_sort(kept, std::greater(), &Event::cpu_time_total);
  kept.resize(std::min(all, kMaxEvents));
  std::ranges::sort(kept);
  std::vector<const EventInfo*> infos;
  std::unordered_map<const EventInfo*, size_t> indices;
  const std::string events = json_array(kept, [&](const Event* event) {
    const auto [info, is_new] = indices.try_emplace(&info_of(*event), infos.size());
    if (is_new) infos.push_back(info->first);
    const Event* parent = event->parent < 0 ? nullptr : &timeline.events[event->parent];
    const auto found = std::ranges::lower_bound(kept, parent);
    const int64_t parent_index = parent && *found == parent ? found - kept.begin() : -1;
    return json_list(
        {json_unsigned(info->second), json_integer(parent_index), json_fixed(event->start - begin, 3),
         json_fixed(event->cpu_time_total, 3), json_integer(event->is_async ? -event->thread : event->thread),
         json_fixed(event->least_time, 3), json_number(event->flops), json_number(event->bytes)});
  });
  return JsonObject()
      .add("length", end - begin)
      .add("left_out", all - kept.size())
      .encoded("events", events)
      .encoded("infos", json_array(infos, [](const EventInfo* info) { return info_json(*info); }));
}

// The memory chart's data, over the step that has the peak, or else the whole profile. Allocations that are
// close in time become one point, with their highest and their last total.
JsonObject memory_json(const Timeline& timeline, const Summary& summary, double begin, double end) {
  for (const Event& event : timeline.events) {
    const double last = event.start + event.cpu_time_total;
    if (is_step(*event.description) && event.start <= summary.peak_time && summary.peak_time <= last) {
      begin = event.start;
      end = last;
    }
  }
  if (summary.peak_time < begin || summary.peak_time > end) {
    begin = 0;
    end = std::max(end, summary.peak_time);
  }
  struct Point {
    double time;
    int64_t highest, last;
  };
  std::vector<Point> points{{0, 0, 0}};
  for (const profiler::Allocation& a : timeline.allocations) {
    if (a.time < begin) points[0] = {0, a.total, a.total};
    if (a.time < begin || a.time > end) continue;
    if (a.time - begin - points.back().time > (end - begin) / kMaxPoints)
      points.push_back({a.time - begin, 0, 0});
    points.back().last = a.total;
    points.back().highest = std::max(points.back().highest, a.total);
  }
  return JsonObject()
      .add("length", end - begin)
      .add("peak_time", summary.peak_time - begin)
      .encoded("points", json_array(points, [](const Point& p) {
                 return json_list({json_fixed(p.time, 3), json_integer(p.highest), json_integer(p.last)});
               }));
}

}  // namespace

void write_page(const Timeline& timeline, const Summary& summary, const Comparison* comparison,
                AtomicFile& file) {
  const auto [begin, end] = typical_span(timeline);
  Summary shown = summary;
  for (std::vector<SummaryRow>* rows : {&shown.operators, &shown.sources, &shown.kernels})
    rows->resize(std::min(rows->size(), kMaxRows));
  JsonObject data;
  data.add("summary", to_json(shown)).add("flame", flame_json(timeline, begin, end));
  if (summary.peak_bytes > 0) data.add("memory", memory_json(timeline, summary, begin, end));
  if (comparison) data.add("comparison", to_json(*comparison));
  // Escaping '<' keeps a name in the data from closing the script element or opening a comment.
  const std::string json = replace_all(data.text(), "<", "\\u003c");

  std::string_view rest = kPage;
  for (const auto& [mark, text] :
       {std::pair<std::string_view, std::string_view>("/* data */", json), {"/* script */", kScript}}) {
    const size_t at = rest.find(mark);
    file.write(rest.substr(0, at));
    file.write(text);
    rest.remove_prefix(at + mark.size());
  }
  file.write(rest);
  file.commit();
}

void export_page(Session& session, const std::string& path) {
  const auto timeline = session.results();
  const Summary summary = summarize(*timeline, path.substr(path.rfind('/') + 1));
  with_error_context(path, [&] {
    AtomicFile file(path);
    write_page(*timeline, summary, nullptr, file);
  });
}

}  // namespace taper::detail::profiling
