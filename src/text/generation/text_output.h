// The new text as it grows: decoded, cut at a stop string, and settled as far as it can no longer change.
#pragma once

#include "text/generation/settings.h"

namespace taper::text {

// Removes the spaces that transformers' `clean_up_tokenization_spaces` removes.
std::string cleaned_up(std::string text);

// A copy can go another way. If the request wants no text, the text stays empty.
class TextOutput {
 public:
  // Both arguments must outlive this object.
  TextOutput(const Settings& settings, const ModelTraits& model);

  void add(Token token);
  // Settles all that was held back. No token may follow.
  void finish();

  bool has_met_stop_string() const { return has_met_stop_string_; }
  // The start of the final text. It never ends in a possible start of a stop string.
  std::string_view settled() const { return std::string_view(text_).substr(0, settled_); }

 private:
  void append(std::string_view piece, bool is_last);
  void look_for_stop_strings();

  const GenerateOptions* options_;
  const ModelTraits* model_;
  std::optional<DecodeStream> decoder_;
  std::string uncleaned_;  // Decoded text in which a space may yet be removed.
  std::string text_;
  size_t settled_ = 0;
  bool has_met_stop_string_ = false;
};

}  // namespace taper::text
