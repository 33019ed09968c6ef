// The names of the languages that speech models know.
#pragma once

#include <string>
#include <string_view>

namespace taper::text {

// Returns the code, such as "en", for a code, an English name or a token such as "<|en|>", in either case.
// What is none of those comes back in lower case.
std::string language_code(std::string_view language);

}  // namespace taper::text
