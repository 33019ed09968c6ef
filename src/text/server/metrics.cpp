#include "text/server/metrics.h"

#include "base/memory.h"
#include "base/platform/process.h"
#include "base/text.h"
#include "text/server/api_error.h"

namespace taper::text::server {
namespace {

// By Prometheus's convention, the name of a counter ends in _total.
std::string metric_head(std::string_view name, std::string_view help, const char* type = nullptr) {
  if (!type) type = name.ends_with("_total") ? "counter" : "gauge";
  return format("# HELP taper_{} {}\n# TYPE taper_{} {}\n", name, help, name, type);
}

std::string metric_label(std::string_view name, std::string_view value) {
  const std::string escaped = replace_all(replace_all(to_valid_utf8(value), "\\", "\\\\"), "\"", "\\\"");
  return format("{}=\"{}\"", name, replace_all(escaped, "\n", "\\n"));
}

std::string metric_sample(std::string_view name, const std::string& labels, FormatArgument value) {
  return format("taper_{}{} {}\n", name, labels.empty() ? "" : "{" + labels + "}", value.text());
}

std::string single_gauge(std::string_view name, std::string_view help, int64_t value) {
  return metric_head(name, help) + metric_sample(name, "", value);
}

// An embedder or a reranker has two of them too.
GenerationStatistics statistics_of(const ServedModel& served) {
  if (!served.batcher) return served.model.generation_statistics();
  return {.steps = served.batcher->calls(), .prompt_tokens = served.batcher->tokens()};
}

std::string models_text(const ServedModels& models) {
  using Statistics = GenerationStatistics;
  struct Row {
    const char* name;
    int64_t Statistics::* value;
    bool is_for_encoders_too;
    const char* help;
  };
  constexpr Row kRows[] = {
    {"model_calls_total", &Statistics::steps, true, "Calls of the network, each for a whole batch."},
    {"prompt_tokens_total", &Statistics::prompt_tokens, true, "Tokens of inputs that the network read."},
    {"cached_tokens_total", &Statistics::cached_tokens, false, "Tokens of prompts that the cache had."},
    {"generated_tokens_total", &Statistics::generated_tokens, false, "New tokens."},
    {"conversations_running", &Statistics::running, false, "Conversations in the batch."},
    {"conversations_waiting", &Statistics::waiting, false, "Conversations that wait for the batch."},
    {"cache_bytes", &Statistics::cache_bytes, false, "Memory of keys and values."},
  };
  std::string text;
  for (const Row& row : kRows) {
    text += metric_head(row.name, row.help);
    for (const ServedModel& served : models.all()) {
      if (served.generates() || (served.batcher && row.is_for_encoders_too))
        text += metric_sample(row.name, metric_label("model", served.id), statistics_of(served).*row.value);
    }
  }
  text += metric_head("encoded_texts_total", "Texts that were embedded or reranked.");
  for (const ServedModel& served : models.all()) {
    if (served.batcher)
      text += metric_sample("encoded_texts_total", metric_label("model", served.id), served.batcher->texts());
  }
  return text;
}

}  // namespace

void Metrics::count(std::string_view route, int status, double seconds) {
  const std::lock_guard lock(mutex_);
  RouteCounts& counts = routes_[route];
  ++counts.by_status[status];
  ++counts.total;
  counts.seconds += seconds;
  for (size_t i = 0; i < kBucketSeconds.size(); ++i)
    counts.at_most[i] += seconds <= kBucketSeconds[i] ? 1 : 0;
}

std::string Metrics::requests_text() const {
  std::string totals =
      metric_head("requests_total", "Finished requests. Status 499 means that the client left.");
  std::string times =
      metric_head("request_seconds", "Time from a request's first byte to its end.", "histogram");
  const std::lock_guard lock(mutex_);
  for (const auto& [route, counts] : routes_) {
    const std::string label = metric_label("route", route);
    for (const auto& [status, count] : counts.by_status)
      totals += metric_sample("requests_total", format("{},status=\"{}\"", label, status), count);
    for (size_t i = 0; i < kBucketSeconds.size(); ++i) {
      times += metric_sample("request_seconds_bucket", format("{},le=\"{}\"", label, kBucketSeconds[i]),
                             counts.at_most[i]);
    }
    times += metric_sample("request_seconds_bucket", label + ",le=\"+Inf\"", counts.total);
    times += metric_sample("request_seconds_sum", label, counts.seconds);
    times += metric_sample("request_seconds_count", label, counts.total);
  }
  return totals + times;
}

std::string Metrics::text(const Load& load, const ServedModels& models) const {
  return requests_text() + single_gauge("connections", "Open connections.", load.connections) +
         single_gauge("requests_in_progress", "Requests that are being read, waiting or running.",
                      load.requests) +
         single_gauge("body_bytes", "Memory of those requests' bodies.", load.body_bytes) +
         single_gauge("tensor_bytes", "Memory of tensors, and of freed ones that is kept for reuse.",
                      held_memory()) +
         single_gauge("peak_resident_bytes", "The most memory that the process has held.",
                      platform::peak_resident_bytes()) +
         models_text(models);
}

}  // namespace taper::text::server
