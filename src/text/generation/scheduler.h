// The running batch, which conversations join and leave. Any number of threads may call it at once.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "text/generation/request.h"

namespace taper::text {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  // Adds a request to the batch, and returns at once. It throws a RequestError for a bad request.
  Stream submit(Request request);
  // Runs the requests as one batch, and waits for all. If one is bad, none is run.
  std::vector<Completion> run(std::vector<Request> requests);

  // These call the decoder between two steps of the batch. See Decoder for their meaning.
  std::vector<std::shared_ptr<const Source>> encode(const TensorList& inputs);
  Tensor step(std::span<const Feed> feeds);
};

// Returns the scheduler for the model's present weights. A Source or a Sequence belongs to one scheduler, so
// keep the result for as long as those.
std::shared_ptr<Scheduler> scheduler_of(ModelParts& parts);

}  // namespace taper::text
