// The transcribers, which need the tokenizer and the scheduler.
#include "text/speech/transcriber.h"

namespace taper::text {

std::shared_ptr<const Transcriber> make_windowed_transcriber(const ModelParts&, const Json&) {
  fail("this build cannot transcribe");
}
std::shared_ptr<const Transcriber> make_ctc_transcriber(const ModelParts&, const Json&) {
  fail("this build cannot transcribe");
}

}  // namespace taper::text
