// Fails each allocation of a load, a run and a training step in turn. It replaces malloc and mmap, so it is a
// program of its own, and cannot run under a sanitizer.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <thread>

#include "base/memory.h"
#include "support/c_handles.h"

extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* block, size_t size);
void* __libc_memalign(size_t alignment, size_t size);
void __libc_free(void* block);
}

namespace {

constinit std::atomic<int64_t> live_blocks{0}, mapped_pages{0};
// Allocation number `first_failure` fails, and if the shortage is `lasting`, so does every later one.
constinit std::atomic<int64_t> attempts{0}, first_failure{INT64_MAX};
constinit std::atomic<bool> is_lasting{false};

bool must_fail() {
  const int64_t number = attempts++;
  const bool fails = number == first_failure || (is_lasting && number > first_failure);
  if (fails) errno = ENOMEM;
  return fails;
}

void* counted(void* block) {
  live_blocks += block ? 1 : 0;
  return block;
}
int64_t pages_in(size_t size) { return static_cast<int64_t>((size + getpagesize() - 1) / getpagesize()); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): those of the C library are reserved.
extern "C" {
void* malloc(size_t size) noexcept { return must_fail() ? nullptr : counted(__libc_malloc(size)); }
void* calloc(size_t count, size_t size) noexcept {
  return must_fail() ? nullptr : counted(__libc_calloc(count, size));
}
void* realloc(void* block, size_t size) noexcept {
  return !block ? malloc(size) : must_fail() ? nullptr : __libc_realloc(block, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return must_fail() ? nullptr : counted(__libc_memalign(alignment, size));
}
int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  return (*block = aligned_alloc(alignment, size)) ? 0 : ENOMEM;
}
void free(void* block) noexcept {
  live_blocks -= block ? 1 : 0;
  __libc_free(block);
}
void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) noexcept {
  if (must_fail()) return MAP_FAILED;
  mapped_pages += pages_in(size);
  return reinterpret_cast<void*>(syscall(SYS_mmap, address, size, protection, flags, file, offset));
}
int munmap(void* address, size_t size) noexcept {
  mapped_pages -= pages_in(size);
  return static_cast<int>(syscall(SYS_munmap, address, size));
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace handles {
namespace {

struct Shortage {
  Shortage(int64_t first, bool lasting) {
    attempts = 0;
    first_failure = first;
    is_lasting = lasting;
  }
  ~Shortage() { first_failure = INT64_MAX; }
};

// `attempt` takes a function that runs its argument short of memory. Each has a new thread, at whose end
// nothing may be left.
void fail_each_in_turn(const auto& attempt) {
  const auto left_after = [&](int64_t first, bool lasting, int64_t& made, taper_status& status) {
    std::jthread([&] {
      attempt([&](const auto& work) {
        {
          const Shortage shortage(first, lasting);
          status = work();
          made = attempts;
        }
        EXPECT_TRUE(status == TAPER_OK || status == TAPER_OUT_OF_MEMORY)
            << "allocation " << first << ": " << taper_last_error();
        return status == TAPER_OK;
      });
    }).join();
    taper::detail::release_cached_memory();
    return std::pair(live_blocks.load(), mapped_pages.load());
  };
  int64_t made = 0;
  taper_status status = TAPER_OK;
  left_after(INT64_MAX, false, made, status);
  const auto before = left_after(INT64_MAX, false, made, status);
  const int64_t count = made;
  int64_t refusals = 0;
  for (int64_t first = 0; first < count && !testing::Test::HasFailure(); ++first) {
    ASSERT_EQ(left_after(first, false, made, status), before) << "allocation " << first;
    refusals += status != TAPER_OK ? 1 : 0;
    if (first % 8 != 0) continue;
    ASSERT_EQ(left_after(first, true, made, status), before) << "allocations from " << first;
  }
  std::printf("%ld of %ld failed allocations ended in an error, and the rest in the right result\n", refusals,
              count);
  EXPECT_GT(refusals, count / 2);
}

// A program with inputs of ones, and the place for one of its outputs.
class Subject {
 public:
  Subject(const char* path, size_t output) : path_(path), output_(output) {}

  taper_status load() { return taper_load(path_, nullptr, &program_.raw); }

  taper_status run() {
    taper_status status = taper_program_reset(program_);
    std::array<CTensor, 2> inputs;
    const size_t count = taper_program_input_count(program_);
    for (size_t i = 0; i < count && status == TAPER_OK; ++i) status = wrap_input(i, inputs[i]);
    std::array<CTensor, 4> outputs;
    if (status == TAPER_OK)
      status = taper_program_run(program_, &inputs[0].raw, count, &outputs[0].raw,
                                 taper_program_output_count(program_));
    std::swap(result_.raw, outputs[output_].raw);
    return status != TAPER_OK ? status : read(result_);
  }

  // Leaves a parameter's gradient in `values`.
  taper_status differentiate() {
    taper_status status = taper_program_set_requires_grad(program_, 1);
    CTensor weight;
    CTensor grad;
    if (status == TAPER_OK) status = run();
    if (status == TAPER_OK) status = taper_program_parameter(program_, 0, &weight.raw);
    if (status == TAPER_OK) status = taper_grad(&result_.raw, &result_.raw, 1, &weight.raw, &grad.raw, 1, 0);
    return status != TAPER_OK ? status : read(grad);
  }

  std::array<float, 128> values{};

 private:
  taper_status wrap_input(size_t index, CTensor& input) const {
    static constexpr float kHalf = 0.5;
    constexpr std::array<int64_t, 4> kExpanded{};
    taper_description description{};
    taper_program_describe_input(program_, index, &description);
    std::array<int64_t, 4> shape{};
    std::replace_copy(description.shape, description.shape + description.rank, shape.begin(), -1, 3);
    return taper_tensor_wrap_const(&kHalf, TAPER_FLOAT32, description.rank, shape.data(), kExpanded.data(),
                                   &input.raw);
  }

  taper_status read(const taper_tensor* tensor) {
    return taper_tensor_read(tensor, TAPER_FLOAT32, values.data(), taper_tensor_numel(tensor));
  }

  const char* path_;
  size_t output_;
  CProgram program_;
  CTensor result_;
};

// After a failure the same step is taken again, and must give the right values.
void fail_step(const char* path, size_t output, taper_status (Subject::*step)()) {
  const bool is_load = step == &Subject::load;
  const auto last = is_load ? &Subject::run : step;
  Subject expected(path, output);
  ASSERT_EQ(expected.load() | (expected.*last)(), TAPER_OK) << taper_last_error();
  fail_each_in_turn([&](const auto& short_of_memory) {
    Subject subject(path, output);
    if (!is_load) subject.load();
    const bool succeeded = short_of_memory([&] { return (subject.*step)(); });
    if (is_load && !succeeded) return;
    ASSERT_EQ(is_load || !succeeded ? (subject.*last)() : TAPER_OK, TAPER_OK) << taper_last_error();
    EXPECT_EQ(subject.values, expected.values);
  });
}

TEST(EachAllocationFails, LoadingConvolutions) { fail_step(DIGITS_MODEL, 0, &Subject::load); }
TEST(EachAllocationFails, RunningConvolutions) { fail_step(DIGITS_MODEL, 0, &Subject::run); }
TEST(EachAllocationFails, LoadingPicklesAndControlFlow) {
  fail_step(TEST_DATA "torch-2.6.pt2", 1, &Subject::load);
}
TEST(EachAllocationFails, RunningControlFlowWithState) {
  fail_step(TEST_DATA "torch-2.9.pt2", 1, &Subject::run);
}
TEST(EachAllocationFails, Differentiating) { fail_step(DIGITS_MODEL, 0, &Subject::differentiate); }

}  // namespace
}  // namespace handles
