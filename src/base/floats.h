// Keeps Taper's floating-point environment apart from the host program's. The host may trap on invalid
// operations, flush subnormals to zero or round another way, and it may read the exception flags.
#pragma once

#include <cfenv>
#include <cstdint>

namespace taper::detail {

// While this object lives, the thread computes with the default floating-point environment. Afterwards the
// environment and its exception flags are as the host left them.
class DefaultFloats {
 public:
  DefaultFloats() {
    if (!is_default_) [[unlikely]] {
      std::fegetenv(&saved_environment_);
      std::fesetenv(FE_DFL_ENV);
    }
  }
  DefaultFloats(const DefaultFloats&) = delete;
  DefaultFloats& operator=(const DefaultFloats&) = delete;
  ~DefaultFloats() {
    if (!is_default_) [[unlikely]]
      std::fesetenv(&saved_environment_);
    else
      before_.restore_flags();
  }

 private:
  // A snapshot of the control and status registers. Every operator call makes a DefaultFloats, and fegetenv()
  // takes as long as a small operator. So the usual case, a default environment, reads only these registers.
  struct Registers {
#ifdef __x86_64__
    static constexpr int kFlags = 0x3F;  // The six exception flags in MXCSR.
    // Both defaults mask every exception and round to nearest.
    static constexpr uint32_t kDefaultSse = 0x1F80;
    static constexpr uint16_t kDefaultX87Control = 0x37F;

    Registers() {
      asm volatile("stmxcsr %0; fnstcw %1; fnstsw %2" : "=m"(sse), "=m"(x87_control), "=a"(x87_status));
    }
    bool is_default() const { return (sse & ~kFlags) == kDefaultSse && x87_control == kDefaultX87Control; }
    void restore_flags() const {
      const Registers now;
      const int raised = now.x87_status & ~x87_status & FE_ALL_EXCEPT;
      if (raised != 0) std::feclearexcept(raised);
      if (raised != 0 || now.sse != sse) asm volatile("ldmxcsr %0" : : "m"(sse));
    }
    uint32_t sse;
    uint16_t x87_control;
    uint16_t x87_status;
#elif defined(__aarch64__)
    Registers() { asm volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(control), "=r"(status)); }
    bool is_default() const { return control == 0; }
    void restore_flags() const {
      if (Registers().status != status) asm volatile("msr fpsr, %0" : : "r"(status));
    }
    uint64_t control;
    uint64_t status;
#else
    bool is_default() const { return false; }
    void restore_flags() const {}
#endif
  };

  Registers before_;
  bool is_default_ = before_.is_default();
  std::fenv_t saved_environment_;  // Set only if the host's environment is not the default.
};

}  // namespace taper::detail
