// The one exception type that Taper throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace taper {

class Error : public std::runtime_error {
 public:
  // `memory`: an allocation failed or passed a limit. `cancelled`: see CancelGuard.
  enum class Kind : uint8_t { runtime, index, type, memory, cancelled };

  explicit Error(const std::string& message, Kind kind = Kind::runtime)
      : std::runtime_error(message), kind_(kind) {}
  Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace taper
