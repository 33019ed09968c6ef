// The penalties and bans that change a row of scores before a token is chosen.
#pragma once

#include "text/generation/settings.h"

namespace taper::text {

// Applies them in transformers' order, and then the request's own processors. `tokens` has the prompt and
// the new tokens so far.
void apply_penalties(const Settings& settings, std::span<const Token> tokens, std::span<float> scores);

}  // namespace taper::text
