// The one exception type that Taper throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace taper {

// Every failure that Taper reports. what() says what was expected and what was found.
class Error : public std::runtime_error {
 public:
  // The class of a failure. `index` is an index or a dimension out of range, and `type` an argument of the
  // wrong type. `memory` means that an allocation failed or passed a limit. `cancelled` comes from a
  // CancelGuard. Everything else is `runtime`.
  enum class Kind : uint8_t { runtime, index, type, memory, cancelled };

  // Makes an error, for example to throw from a custom operator.
  explicit Error(const std::string& message, Kind kind = Kind::runtime)
      : std::runtime_error(message), kind_(kind) {}
  // Returns the class of the failure.
  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace taper
