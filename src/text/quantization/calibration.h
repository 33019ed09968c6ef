// The calibration data of a text model: the user's text, the model's own, or Taper's.
#pragma once

#include <taper/text/quantization.h>

#include "quantization/quantization.h"

namespace taper::text {

struct TextCalibration {
  std::vector<detail::Sample> samples;
  std::string source = "none";  // Or "given text", "the model's own text" or "built-in text".
  int64_t tokens = 0;
};

// The arguments are those of quantize().
TextCalibration make_calibration(const Model& model, const std::string& scheme,
                                 const std::vector<std::string>& texts, const TextQuantizeOptions& options);

// Reads files of UTF-8, with or without a byte-order mark, and with either kind of line break.
std::vector<std::string> read_text_files(const std::vector<std::string>& paths);

// Cuts the end off the last text and returns it, if the texts are long enough to spare that.
std::vector<std::string> hold_out_text(std::vector<std::string>& texts);

// Whether the program is a text model that reads text, and not sound or images.
bool is_reader_of_text(const Program& program);

}  // namespace taper::text
