// Scoped gives a variable another value, and restores the old value at the end of the scope.
#pragma once

#include <type_traits>
#include <utility>

namespace taper::detail {

template <class T>
class Scoped {
 public:
  Scoped(T& variable, std::type_identity_t<T> value)
      : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = std::move(before_); }

 private:
  T& variable_;
  T before_;
};

}  // namespace taper::detail
