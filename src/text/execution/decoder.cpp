#include "text/execution/decoder.h"

#include "text/execution/network.h"

namespace taper::text {

std::shared_ptr<Decoder> make_decoder(const Program& program, const Manifest& manifest) {
  if (manifest.execution == Execution::stepwise) return make_stepwise_decoder(program, manifest);
  if (manifest.execution == Execution::packed && Network::is_available(program))
    return make_packed_decoder(program, manifest);
  return make_whole_decoder(program);
}

}  // namespace taper::text
