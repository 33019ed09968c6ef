#include "base/check.h"

#include <fmt/args.h>
#include <fmt/format.h>
#include <taper/shape.h>

namespace taper::detail {

std::string show_number(double value) {
  std::string text = fmt::format("{}", value);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

std::string show_digits(double value, int digits) { return fmt::format("{:.{}g}", value, digits); }

std::string show_fixed(double value, int decimals) { return fmt::format("{:.{}f}", value, decimals); }

std::string format_pieces(const char* pattern, std::initializer_list<Piece> pieces) {
  fmt::dynamic_format_arg_store<fmt::format_context> store;
  for (const Piece& piece : pieces) store.push_back(piece.text());
  return fmt::vformat(pattern, store);
}

void raise(Error::Kind kind, const char* pattern, std::initializer_list<Piece> pieces) {
  throw Error(format_pieces(pattern, pieces), kind);
}

Error caught_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return Error("out of memory", Error::Kind::memory);
  } catch (const std::length_error&) {
    return Error("out of memory: a list is too long", Error::Kind::memory);
  }
}

void fail_entry(int64_t index, int64_t size) {
  raise(Error::Kind::index, "a shape or list of length {} has no entry {}", {size, index});
}

std::string to_string(const Shape& shape) { return "[" + join(shape) + "]"; }

}  // namespace taper::detail
