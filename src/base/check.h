// Formatting and raising errors. Arguments are type-erased, so that only one file compiles fmt.
#pragma once

#include <taper/error.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

namespace taper::detail {

std::string show_number(double value);
// As printf's %g does.
std::string show_digits(double value, int digits);
// As its %f does, in any locale.
std::string show_fixed(double value, int decimals);

// An argument of format(): a number, a string, or anything with a to_string().
class Piece {
 public:
  template <class T>
  Piece(const T& value) : value_(&value), show_(&show<T>) {}
  std::string text() const { return show_(value_); }

 private:
  template <class T>
  static std::string show(const void* erased) {
    const T& value = *static_cast<const T*>(erased);
    if constexpr (std::is_integral_v<T>) {
      return std::to_string(value);
    } else if constexpr (std::is_floating_point_v<T>) {
      return show_number(value);
    } else if constexpr (std::is_convertible_v<const T&, std::string_view>) {
      return std::string(std::string_view(value));
    } else {
      return to_string(value);
    }
  }

  const void* value_;
  std::string (*show_)(const void*);
};

std::string format_pieces(const char* pattern, std::initializer_list<Piece> pieces);
[[noreturn, gnu::cold]] void raise(Error::Kind kind, const char* pattern,
                                   std::initializer_list<Piece> pieces);

// An object, so that a call never finds std::format through its arguments.
inline constexpr auto format = [](const char* pattern, const auto&... values) {
  return format_pieces(pattern, {values...});
};

template <class... A>
[[noreturn]] void fail(const char* pattern, const A&... values) {
  raise(Error::Kind::runtime, pattern, {values...});
}

template <class... A>
[[noreturn]] void fail_type(const char* pattern, const A&... values) {
  raise(Error::Kind::type, pattern, {values...});
}

template <class... A>
void check(bool ok, const char* pattern, const A&... values) {
  if (!ok) [[unlikely]]
    raise(Error::Kind::runtime, pattern, {values...});
}

template <class... A>
void check_index(bool ok, const char* pattern, const A&... values) {
  if (!ok) [[unlikely]]
    raise(Error::Kind::index, pattern, {values...});
}

// In a handler: the exception as an Error, if it is one or means that memory ran out. Any other is rethrown.
Error caught_error();

// Runs `body`, and puts "subject: " before the message of any Error that leaves it.
template <class Body>
decltype(auto) about(std::string_view subject, Body&& body) {
  try {
    return body();
  } catch (const std::exception&) {
    const Error error = caught_error();
    raise(error.kind(), "{}: {}", {subject, error.what()});
  }
}

// For a handler that takes an Error to mean that the input is wrong, which these two kinds do not.
inline void rethrow_if_interrupted(const Error& error) {
  if (error.kind() == Error::Kind::memory || error.kind() == Error::Kind::cancelled) throw;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text.append(before).append(Piece(item).text());
    before = separator;
  }
  return text;
}

}  // namespace taper::detail
