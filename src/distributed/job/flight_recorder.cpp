#include "distributed/job/flight_recorder.h"

#include <filesystem>

#include "base/dtype_names.h"
#include "base/numbers.h"
#include "distributed/flight/common.h"
#include "distributed/rendezvous/launch.h"

namespace taper::detail::cluster {
namespace {

namespace fs = std::filesystem;

int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::string scalar_type_json(DType dtype) { return json_string(names_of(dtype).scalar_type); }

std::string group_description(int number) { return number == 0 ? "default_pg" : "undefined"; }

}  // namespace

void FlightEntry::set_state(State next) {
  state = next;
  if (next != State::failed) times[static_cast<size_t>(next)] = nanoseconds_now();
}

FlightRecorder::FlightRecorder(std::string job, std::string backend, int rank, int size)
    : job_(std::move(job)),
      backend_(std::move(backend)),
      rank_(rank),
      size_(size),
      capacity_(std::clamp(env_number("TORCH_FR_BUFFER_SIZE").value_or(2000), 1, 1'000'000)) {
  const std::string folder = env_string("TAPER_FLIGHT_DIR");
  const std::string prefix = folder.empty() ? env_string("TORCH_FR_DUMP_TEMP_FILE") : "";
  const fs::path given =
      prefix.empty() ? fs::path(folder.empty() ? "taper-flight" : folder) / job_ : fs::path(prefix);
  // The path is made absolute now, because the process may change its working directory later.
  std::error_code error;
  const std::string absolute = (fs::current_path(error) / given).string();
  path_ = format(prefix.empty() ? "{}/rank_{}.json" : "{}{}", absolute, rank);
  all_paths_ = prefix.empty() ? absolute : absolute + "*";
}

void FlightRecorder::add(int group, std::shared_ptr<FlightEntry> entry) {
  Group& counts = groups_.at(group);
  if (ring_.size() == capacity_) ring_.pop_front();
  FlightEntry& added = *ring_.emplace_back(std::move(entry));
  ++(added.is_p2p ? counts.messages : counts.collectives);
  added.group = group;
  added.id = count_++;
  added.sequence = counts.collectives;
  added.p2p_sequence = counts.messages;
  added.set_state(FlightEntry::State::scheduled);
}

std::string FlightRecorder::entry_json(const FlightEntry& entry) const {
  const Group& group = groups_.at(entry.group);
  std::string name = backend_ + ":" + entry.op;
  if (entry.is_p2p) name += format(entry.op == "send" ? " {}->{}" : " {}<-{}", group.rank, entry.peer);
  JsonObject json;
  json.add("record_id", entry.id).add("pg_id", entry.group);
  json.add("process_group", std::vector{std::to_string(entry.group), group_description(entry.group)});
  json.add("collective_seq_id", entry.sequence)
      .add("p2p_seq_id", entry.p2p_sequence)
      .add("is_p2p", entry.is_p2p);
  json.add("profiling_name", name).add("detail", entry.detail);
  for (const auto& [side, operands] : {std::pair("input", &entry.inputs), {"output", &entry.outputs}}) {
    json.encoded(format("{}_sizes", side), json_array(operands->shapes, json_integers<Shape>));
    json.encoded(format("{}_dtypes", side), json_array(operands->dtypes, scalar_type_json));
  }
  if (!entry.sends.empty())
    json.encoded("sends", json_integers(entry.sends)).encoded("receives", json_integers(entry.receives));
  if (entry.is_p2p) json.add("tag", entry.tag).add("message", entry.message);
  constexpr std::array kStateNames{"scheduled", "started", "completed", "failed"};
  json.add("state", kStateNames[static_cast<size_t>(entry.state)]);
  json.add("retired", entry.state == FlightEntry::State::completed).add("timeout_ms", group.timeout.count());
  json.add("time_created_ns", entry.times[0]).add("time_discovered_started_ns", entry.times[1]);
  json.add("time_discovered_completed_ns", entry.times[2]);
  json.encoded("frames", json_array(entry.site.frames, [](const Site::Frame& frame) {
                 return JsonObject()
                     .add("name", frame.function)
                     .add("filename", frame.file)
                     .add("line", frame.line)
                     .text();
               }));
  return "\n" + json.text();
}

std::string FlightRecorder::dump(JsonObject header) const {
  JsonObject config;
  for (const auto& [number, group] : groups_) {
    config.add(std::to_string(number), JsonObject()
                                           .add("name", std::to_string(number))
                                           .add("desc", group_description(number))
                                           .add("ranks", json_integers(group.ranks))
                                           .add("collectives", group.collectives));
  }
  header.add("job", job_)
      .add("rank", rank_)
      .add("world_size", size_)
      .add("time_ns", nanoseconds_now())
      .add("pg_config", config);
  header.encoded("entries", json_array(ring_, [&](const auto& entry) { return entry_json(*entry); }));
  JsonObject json;
  json.add("format", flight::kFormat).add("version", flight::kVersion).add_members(header);
  return json.text() + "\n";
}

void FlightRecorder::write(const std::string& dump) const {
  with_error_context(path_, [&] {
    std::error_code error;
    fs::create_directories(fs::path(path_).parent_path(), error);
    check(!error, "cannot make its folder: {}", error.message());
    AtomicFile file(path_);
    file.write(dump);
    // A launcher may kill the process within a second, so there is no time to sync the file.
    file.commit(AtomicFile::Sync::no);
  });
}

}  // namespace taper::detail::cluster
