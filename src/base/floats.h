// A host may trap on invalid operations, flush subnormals or round another way, and may read the exception
// flags. Taper computes with the defaults, and leaves all of that as it was.
#pragma once

#include <cfenv>
#include <cstdint>

namespace taper::detail {

class DefaultFloats {
 public:
  DefaultFloats() {
    if (!is_default_) [[unlikely]] {
      std::fegetenv(&whole_);
      std::fesetenv(FE_DFL_ENV);
    }
  }
  DefaultFloats(const DefaultFloats&) = delete;
  DefaultFloats& operator=(const DefaultFloats&) = delete;
  ~DefaultFloats() {
    if (!is_default_) [[unlikely]]
      std::fesetenv(&whole_);
    else
      before_.restore_flags();
  }

 private:
  // Every operator passes here, and saving the whole environment would take as long as a small one.
  struct Registers {
#ifdef __x86_64__
    static constexpr int kFlags = 0x3F;
    Registers() {
      asm volatile("stmxcsr %0; fnstcw %1; fnstsw %2" : "=m"(sse), "=m"(x87_control), "=a"(x87_status));
    }
    bool is_default() const { return (sse & ~kFlags) == 0x1F80 && x87_control == 0x37F; }
    void restore_flags() const {
      const Registers now;
      const int raised = now.x87_status & ~x87_status & FE_ALL_EXCEPT;
      if (raised != 0) std::feclearexcept(raised);
      if (raised != 0 || now.sse != sse) asm volatile("ldmxcsr %0" : : "m"(sse));
    }
    uint32_t sse;
    uint16_t x87_control, x87_status;
#elif defined(__aarch64__)
    Registers() { asm volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(control), "=r"(status)); }
    bool is_default() const { return control == 0; }
    void restore_flags() const {
      if (Registers().status != status) asm volatile("msr fpsr, %0" : : "r"(status));
    }
    uint64_t control, status;
#else
    bool is_default() const { return false; }
    void restore_flags() const {}
#endif
  };

  Registers before_;
  bool is_default_ = before_.is_default();
  std::fenv_t whole_;
};

}  // namespace taper::detail
