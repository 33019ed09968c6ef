// The routes that run a model. Each reads a request whose body has arrived, and responds or throws.
#pragma once

#include "text/server/connection.h"
#include "text/server/options.h"
#include "text/server/served_models.h"

namespace taper::text::server {

// Lets only so many threads in at a time. A CancelGuard can end the wait of the others.
class Turnstile {
 public:
  explicit Turnstile(int places) : free_places_(places) {}

  void lock();
  void unlock();

 private:
  std::mutex mutex_;
  std::condition_variable has_place_;
  int free_places_;
};

// What all requests share.
struct Service {
  const ServerOptions options;
  const ServedModels models;
  // Decoded sound is far larger than its file, so only a few requests may hold it.
  Turnstile transcriptions{4};
};

void answer_chat(Service& service, Connection& connection);
void answer_completions(Service& service, Connection& connection);
void answer_embeddings(Service& service, Connection& connection);
void answer_rerank(Service& service, Connection& connection);
void answer_transcription(Service& service, Connection& connection);
void answer_translation(Service& service, Connection& connection);

// Returns an id for a response that no other response of this process has.
std::string new_response_id(std::string_view prefix);
int64_t unix_seconds();

}  // namespace taper::text::server
