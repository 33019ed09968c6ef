#include "base/check.h"

#include <fmt/args.h>
#include <fmt/format.h>
#include <taper/shape.h>

namespace taper::detail {

std::string show_number(double value) {
  std::string text = fmt::format("{}", value);
  const bool looks_whole = text.find_first_of(".en") == std::string::npos;  // "inf" and "nan" have an n.
  return looks_whole ? text + ".0" : text;
}

std::string show_digits(double value, int digits) { return fmt::format("{:.{}g}", value, digits); }

std::string show_fixed(double value, int decimals) { return fmt::format("{:.{}f}", value, decimals); }

std::string format_arguments(const char* pattern, std::initializer_list<FormatArgument> arguments) {
  fmt::dynamic_format_arg_store<fmt::format_context> store;
  for (const FormatArgument& argument : arguments) store.push_back(argument.text());
  return fmt::vformat(pattern, store);
}

void raise(Error::Kind kind, const char* pattern, std::initializer_list<FormatArgument> arguments) {
  throw Error(format_arguments(pattern, arguments), kind);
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
