// Formatting text and throwing errors. A pattern has fmt's syntax, with {} for each argument. The arguments
// are type-erased, so that only check.cpp compiles fmt.
#pragma once

#include <taper/error.h>

#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>

namespace taper::detail {

// These three ignore the locale.

// The shortest text that reads back as `value`. A whole number ends in ".0", as in Python.
std::string show_number(double value);
// With that many significant digits, like printf's %g.
std::string show_digits(double value, int digits);
// With that many decimals, like printf's %f.
std::string show_fixed(double value, int decimals);

// Refers to one argument of format(): a number, a string, or any value that has a to_string() function. The
// value is turned into text only on demand, so a check that passes costs nothing.
class FormatArgument {
 public:
  template <class T>
  FormatArgument(const T& value) : value_(&value), show_(&show<T>) {}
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

std::string format_arguments(const char* pattern, std::initializer_list<FormatArgument> arguments);
[[noreturn, gnu::cold]] void raise(Error::Kind kind, const char* pattern,
                                   std::initializer_list<FormatArgument> arguments);

// This is an object and not a function, so that argument-dependent lookup never finds std::format instead.
inline constexpr auto format = [](const char* pattern, const auto&... values) {
  return format_arguments(pattern, {values...});
};

// fail() and check() throw an Error of the kind `runtime`, which is a RuntimeError in Python. fail_type()
// throws the kind `type`, and check_index() the kind `index`.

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

// Call this inside a catch block. It returns the current exception as an Error, if that exception is an Error
// or means that memory ran out. It rethrows any other exception.
Error caught_error();

// Runs `body`, and puts "subject: " before the message of any Error that `body` throws.
template <class Body>
decltype(auto) with_error_context(std::string_view subject, Body&& body) {
  try {
    return body();
  } catch (const std::exception&) {
    const Error error = caught_error();
    raise(error.kind(), "{}: {}", {subject, error.what()});
  }
}

// Call this in a catch block that takes an Error to mean bad input. Running out of memory and being cancelled
// say nothing about the input, so it rethrows those two kinds.
inline void rethrow_if_interrupted(const Error& error) {
  if (error.kind() == Error::Kind::memory || error.kind() == Error::Kind::cancelled) throw;
}

// Formats each item as format() would, with `separator` between the items.
template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text.append(before).append(FormatArgument(item).text());
    before = separator;
  }
  return text;
}

}  // namespace taper::detail
