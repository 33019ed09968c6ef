// Translates one source.
#include <taper/hipify.h>

#include "hipify/lexer.h"
#include "hipify/names.h"

namespace taper::hipify {

Translation translate(std::string_view source, const Options& /*options*/, std::string_view /*file_name*/) {
  using namespace detail::hipify;
  const Tokens tokens(source);
  Translation result;
  size_t done = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const auto name = tokens.is(i, Token::word) ? find_name(tokens.text(i)) : std::nullopt;
    if (!name) continue;
    result.text.append(source.substr(done, tokens[i].begin - done))
        .append(name->hip)
        .append(tokens.splices(i));
    done = tokens[i].end;
  }
  result.text += source.substr(done);
  return result;
}

}  // namespace taper::hipify
