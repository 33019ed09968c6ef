// What stands behind a Model. Each job's methods are in that job's folder, and reach the parts through this.
#pragma once

#include <initializer_list>
#include <memory>
#include <mutex>
#include <optional>

#include "base/mutex.h"
#include "text/execution/decoder.h"
#include "text/manifest.h"

namespace taper::text {

// A part that is made on its first use, so that a job pays only for the parts that it needs.
template <class Part>
class LazyPart {
 public:
  // `make` returns a std::shared_ptr<Part>. It is called again if `is_current` refuses the present part.
  template <class Make, class IsCurrent>
  std::shared_ptr<Part> get(Make make, IsCurrent is_current) {
    const std::lock_guard lock(mutex_);
    if (!part_ || !is_current(*part_)) part_ = make();
    return part_;
  }
  template <class Make>
  std::shared_ptr<Part> get(Make make) {
    return get(make, [](const Part&) { return true; });
  }

 private:
  Mutex mutex_;
  std::shared_ptr<Part> part_;
};

class ChatTemplate;
class Encoder;
class Pooling;
class Scheduler;
class Transcriber;

struct ModelParts {
  // Refuses a job, such as "embed", unless the model has one of those tasks.
  void check_task(const char* job, std::initializer_list<Task> tasks) const;

  Program program;
  Manifest manifest;
  ModelOptions options;
  int64_t max_length;  // The manifest's, or the options' if that is less.
  std::optional<Tokenizer> tokenizer = {};

  LazyPart<const ChatTemplate> chat_template = {};
  LazyPart<const Encoder> encoder = {};
  LazyPart<const Pooling> pooling = {};
  LazyPart<Scheduler> scheduler = {};
  LazyPart<const Transcriber> transcriber = {};
};

}  // namespace taper::text
