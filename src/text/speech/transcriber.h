// What Model::transcribe() does differently for each kind of speech model.
#pragma once

#include <span>

#include "base/function_ref.h"
#include "text/model_parts.h"

namespace taper::text {

// It never changes, so threads may share one.
class Transcriber {
 public:
  // Gives the checked samples of one sound at sampling_rate(). They last until its next call, so that a list
  // of sounds is never resampled all at once.
  using SamplesOf = FunctionRef<std::span<const float>(size_t index)>;

  virtual ~Transcriber() = default;

  virtual int64_t sampling_rate() const = 0;
  // Returns the program's input for one sound, without the axis of the batch.
  virtual Tensor features(std::span<const float> samples) const = 0;
  // Fills the text, the language and the segments of each transcript. Model::transcribe() tidies them.
  virtual void transcribe(ModelParts& parts, SamplesOf samples_of, const TranscribeOptions& options,
                          std::span<Transcript> transcripts) const = 0;
};

// For an encoder and a decoder, which read a window of sound at a time.
std::shared_ptr<const Transcriber> make_windowed_transcriber(const ModelParts& parts, const Json& audio);
// For a model that gives a token or a blank for each frame.
std::shared_ptr<const Transcriber> make_ctc_transcriber(const ModelParts& parts, const Json& audio);

// Returns the model's transcriber, or refuses a model that is not for speech.
std::shared_ptr<const Transcriber> transcriber_of(ModelParts& parts);

// Returns the text without the ASCII white space around it.
std::string_view without_outer_space(std::string_view text);

}  // namespace taper::text
