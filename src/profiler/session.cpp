#include "profiler/session.h"

#include "formats/containers/json.h"
#include "formats/containers/json_writer.h"
#include "profiler/exports.h"
#include "profiler/hooks.h"

namespace taper {
namespace detail::profiling {

Session::Session(const profiler::Options& options)
    : recording_options_{options.record_shapes, options.with_flops, options.with_stack,
                         options.profile_memory},
      accumulates_(options.acc_events),
      max_events_(options.max_events),
      budget_{max_events_} {
  check(max_events_ >= 1 && max_events_ <= INT32_MAX, "max_events must be from 1 to {}, not {}", INT32_MAX,
        max_events_);
}

Session::~Session() {
  try {
    collect(false);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the recording is closed by then.
  }
}

void Session::begin_step(Action action, std::optional<int64_t> step_number) {
  check(!action_, "the profile has already started");
  if (action >= Action::record && !in_cycle_) {
    const int64_t start = now();
    const RecordingBudget budget = accumulates_ ? budget_ : RecordingBudget{max_events_};
    threads_ = get_num_threads();
    recording_ = start_recording(recording_options_, budget);
    if (!accumulates_) recordings_.clear();
    in_cycle_ = true;
    cycle_start_ = start;
    timeline_ = nullptr;
  }
  action_ = action;
  if (step_number && recording_ != 0)
    step_ = begin_event(Kind::range, format("{}{}", kStepPrefix, *step_number));
}

bool Session::end_step(Action next) {
  check(action_.has_value(), "the profile has not started");
  end_event(std::exchange(step_, {}));
  const bool saves = std::exchange(action_, std::nullopt) == Action::record_and_save;
  if (!in_cycle_ || (!saves && next >= Action::record)) return false;
  in_cycle_ = false;
  collect(false);
  return true;
}

void Session::collect(bool enable) {
  if (enable && in_cycle_ && recording_ == 0) {
    recording_ = start_recording(recording_options_, budget_);
    timeline_ = nullptr;
  }
  if (enable || recording_ == 0) return;
  Recording result = close_recording(std::exchange(recording_, 0), budget_);
  if (!result.logs.empty() || recordings_.empty()) return recordings_.push_back(std::move(result));
  // An empty recording is merged into the previous one, so that any number of them take no memory.
  Recording& last = recordings_.back();
  last.idle_time += result.end - result.start;
  last.dropped_time += result.dropped_time;
  for (size_t kind = 0; kind < kKinds; ++kind) last.dropped[kind] += result.dropped[kind];
}

std::shared_ptr<const Timeline> Session::results() {
  check(recording_ == 0, "the profile is still recording. Read it once it has stopped, or in on_trace_ready");
  if (!timeline_)
    timeline_ = std::make_shared<const Timeline>(build_timeline(recordings_, recording_options_, threads_));
  return timeline_;
}

double Session::cycle_start() const {
  return recordings_.empty() ? 0 : static_cast<double>(cycle_start_ - recordings_[0].start) / 1e3;
}

void Session::add_metadata(const std::string& key, const std::string& json) {
  with_error_context(format("the metadata '{}'", key), [&] {
    check(!is_reserved_key(key), "the trace already has an entry of that name");
    check(is_strict_json(json), "its value is not JSON");
  });
  metadata_[key] = json;
}

}  // namespace detail::profiling

namespace profiler {

std::function<Action(int64_t)> schedule(const Schedule& cycle) {
  constexpr int64_t kMaxSteps = int64_t{1} << 60;
  const auto& [wait, warmup, active, repeat, skip_first, skip_first_wait] = cycle;
  detail::check(
      std::min({wait, warmup, active - 1, repeat, skip_first}) >= 0 &&
          std::max({wait, warmup, active, skip_first}) <= kMaxSteps,
      "a schedule needs active of 1 or more, and wait, warmup, repeat and skip_first of 0 or more, not "
      "{}, {}, {}, {} and {}",
      active, wait, warmup, repeat, skip_first);
  return [c = cycle](int64_t step) {
    detail::check(step >= 0, "a schedule has no step {}", step);
    if (step < c.skip_first) return Action::none;
    const auto length = static_cast<uint64_t>(c.wait + c.warmup + c.active);
    const uint64_t counted = static_cast<uint64_t>(step - c.skip_first) + (c.skip_first_wait ? c.wait : 0);
    const auto within = static_cast<int64_t>(counted % length);
    if (within < c.wait || (c.repeat > 0 && std::cmp_greater_equal(counted / length, c.repeat)))
      return Action::none;
    if (within < c.wait + c.warmup) return Action::warmup;
    return std::cmp_equal(within + 1, length) ? Action::record_and_save : Action::record;
  };
}

Profile::Profile(Options options)
    : options_(std::move(options)), state_(std::make_unique<detail::profiling::Session>(options_)) {}
Profile::Profile(Profile&& other) noexcept = default;
Profile& Profile::operator=(Profile&& other) noexcept = default;
Profile::~Profile() = default;

void Profile::start() {
  if (options_.schedule) {
    state_->begin_step(options_.schedule(step_), step_);
  } else {
    state_->begin_step(Action::record, std::nullopt);
  }
}

void Profile::step() {
  const Action next = options_.schedule ? options_.schedule(step_ + 1) : Action::record;
  const bool is_ready = state_->end_step(next);
  ++step_;
  if (is_ready && options_.on_trace_ready) options_.on_trace_ready(*this);
  state_->begin_step(next, options_.schedule ? std::optional(step_) : std::nullopt);
}

void Profile::stop() {
  if (!state_->is_started()) return;
  const bool is_ready = state_->end_step(Action::none);
  if (is_ready && options_.on_trace_ready) options_.on_trace_ready(*this);
}

const EventList& Profile::events() const { return state_->results()->events; }
const std::vector<Allocation>& Profile::allocations() const { return state_->results()->allocations; }

std::vector<int64_t> Profile::dropped_events() const {
  const auto& dropped = state_->results()->dropped;
  return {dropped.begin(), dropped.end()};
}

void Profile::add_metadata(const std::string& key, const std::string& value) {
  state_->add_metadata(key, detail::json_string(value));
}
void Profile::add_metadata_json(const std::string& key, const std::string& value) {
  state_->add_metadata(key, value);
}

void Profile::export_chrome_trace(const std::string& path) const {
  detail::profiling::export_trace(*state_, path);
}
void Profile::export_html(const std::string& path) const { detail::profiling::export_page(*state_, path); }

Profile profile(Options options) {
  Profile result(std::move(options));
  result.start();
  return result;
}

}  // namespace profiler
}  // namespace taper
