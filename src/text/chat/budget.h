// The limits on a template, which comes from an untrusted file, and what one rendering has used of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/check.h"

namespace taper::text::jinja {

using namespace detail;

inline constexpr size_t kMaxTemplateBytes = size_t{1} << 20;
// How deep tags, expressions, lists and dicts may be nested.
inline constexpr int kMaxNesting = 256;
// How many tags and expressions may be under way at once, through all calls of macros.
inline constexpr int kMaxRenderDepth = 1000;

struct RenderLimits {
  // A step is about the work of one operator, one item of a list or one character.
  int64_t steps = 100'000'000;
  // The size of the output, and of any other string.
  size_t text_bytes = size_t{64} << 20;
  // The size of all the values that exist at once.
  size_t memory_bytes = size_t{512} << 20;
};

// While a Budget lives, the functions below charge it for its thread's work. Without one, they do nothing.
struct Budget {
  explicit Budget(const RenderLimits& limits);
  Budget(const Budget&) = delete;
  ~Budget();

  RenderLimits limits;
  int64_t steps = 0;
  int64_t next_check = 0;
  size_t memory_bytes = 0;
  Budget* outer;
};

// Throws if the steps have run out, or the work is cancelled.
void spend(size_t steps = 1);
// For bytes that are only copied or compared.
inline void spend_on_bytes(size_t bytes) { spend(1 + bytes / 32); }
void check_text_size(size_t bytes);

// Counts memory against the budget while it lives. It must not outlive the budget.
class MemoryCharge {
 public:
  explicit MemoryCharge(size_t bytes = 0) { add(bytes); }
  MemoryCharge(const MemoryCharge&) = delete;
  ~MemoryCharge();
  void add(size_t bytes);

 private:
  Budget* budget_ = nullptr;
  size_t bytes_ = 0;
};

// Counts one level of recursion while it lives.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit) : depth_(depth) {
    check(depth < limit, "the nesting is deeper than {} levels", limit);
    ++depth;
  }
  DepthGuard(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

 private:
  int& depth_;
};

}  // namespace taper::text::jinja
