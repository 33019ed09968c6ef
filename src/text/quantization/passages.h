// The text that Taper holds for quantizing. It was written for this purpose, by a language model.
#pragma once

#include <span>
#include <string_view>

namespace taper::text {

// Short beginnings in many styles, for a model to continue.
std::span<const std::string_view> text_openings();
// Requests in many styles, for a model that chats to answer.
std::span<const std::string_view> chat_requests();
// Paragraphs in many styles, for a model that cannot write its own.
std::string_view calibration_passage();
// Paragraphs on which models are compared. They share nothing with the others.
std::string_view evaluation_passage();

}  // namespace taper::text
