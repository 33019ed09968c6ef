#include "base/check.h"

#include <fmt/args.h>
#include <fmt/format.h>
#include <taper/shape.h>

namespace taper::detail {

std::string show_number(double value) {
  std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string format_pieces(const char* pattern, std::initializer_list<Piece> pieces) {
  fmt::dynamic_format_arg_store<fmt::format_context> store;
  for (const Piece& piece : pieces) store.push_back(piece.text());
  return fmt::vformat(pattern, store);
}

void raise(Error::Kind kind, const char* pattern, std::initializer_list<Piece> pieces) {
  throw Error(format_pieces(pattern, pieces), kind);
}

std::string to_string(const Shape& shape) { return "[" + join(shape) + "]"; }

}  // namespace taper::detail
