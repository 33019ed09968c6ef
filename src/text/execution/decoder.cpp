#include "text/execution/decoder.h"

namespace taper::text {

std::shared_ptr<Decoder> make_decoder(const Program& program, const Manifest& /*manifest*/) {
  return make_whole_decoder(program);
}

}  // namespace taper::text
