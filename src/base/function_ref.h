// A reference to a callable, for use as a parameter. Unlike std::function it never allocates, and it does not
// own the callable, which must outlive the FunctionRef.
#pragma once

#include <type_traits>
#include <utility>

namespace taper::detail {

template <class Signature>
class FunctionRef;

template <class R, class... A>
class FunctionRef<R(A...)> {
 public:
  template <class F>
    requires std::is_invocable_r_v<R, const F&, A...>
  FunctionRef(const F& f)
      : object_(&f), call_([](const void* object, A... args) -> R {
          return static_cast<R>((*static_cast<const F*>(object))(std::forward<A>(args)...));
        }) {}

  R operator()(A... args) const { return call_(object_, std::forward<A>(args)...); }

 private:
  const void* object_;
  R (*call_)(const void*, A...);
};

}  // namespace taper::detail
