// Programs inside a host: its threads, its forks, its floating-point state and its signals.
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/wait.h>
#include <taper/taper.h>
#include <unistd.h>

#include <barrier>
#include <cfenv>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "base/memory.h"

namespace taper {
namespace {

using namespace std::chrono_literals;

constexpr const char* kStateful = TEST_DATA "torch-2.9.pt2";

// What malloc has handed out, and the blocks that Taper maps itself.
int64_t heap_bytes() {
  return static_cast<int64_t>(mallinfo2().uordblks + mallinfo2().hblkhd) + detail::held_memory();
}

class Host : public testing::Test {
 protected:
  void SetUp() override { set_num_threads(4); }
  void TearDown() override { set_num_threads(before_); }

  static void on_threads(int count, const std::function<void(int)>& body) {
    std::vector<std::jthread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
  }

  // The exit status of a child that runs `body`. One that hangs is ended by an alarm.
  static int in_a_child(const std::function<bool()>& body) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      _exit(body() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    return status;
  }

  static std::vector<std::filesystem::path> workers() {
    std::vector<std::filesystem::path> found;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      if (std::string name; std::ifstream(task.path() / "comm") >> name && name == "taper")
        found.push_back(task);
    }
    return found;
  }

  const Program digits_ = load(DIGITS_MODEL);
  const Tensor images_ = rand({256, 1, 16, 16});

 private:
  int before_ = get_num_threads();
};

TEST_F(Host, EightThreadsMakeAHundredThousandCallsOfChangingShapes) {
  constexpr int kThreads = 8;
  constexpr int kRounds = 5;
  const Tensor expected = load(DIGITS_MODEL, {.optimize = false})({images_})[0];
  std::vector<int64_t> held;
  std::barrier round_end(kThreads, [&]() noexcept {
    detail::release_cached_memory();
    held.push_back(heap_bytes());
  });
  std::atomic<int> wrong = 0;
  on_threads(kThreads, [&](int seed) {
    std::minstd_rand random(seed + 1);
    for (int call = 1; call <= 100'000 / kThreads; ++call) {
      const auto rows = static_cast<int64_t>(1 + random() % (call % 100 == 0 ? 128 : 3));
      const auto first = static_cast<int64_t>(random() % 128);
      const Tensor error = digits_({images_.narrow(0, first, rows)})[0] - expected.narrow(0, first, rows);
      wrong += error.abs().max().item<float>() < 1e-3 ? 0 : 1;
      if (call % (100'000 / kThreads / kRounds) == 0) round_end.arrive_and_wait();
    }
  });
  EXPECT_EQ(wrong, 0);
  ASSERT_EQ(std::ssize(held), kRounds);
  EXPECT_LT(held.back() - held[1], 4 << 20);
}

TEST_F(Host, ClonesHaveTheirOwnStateAndOneCopyOfTheWeights) {
  const Program original = load(kStateful);
  const TensorList inputs{zeros({2, 3}), ones({3})};
  const Tensor first = original.clone()(inputs)[1];
  on_threads(4, [&](int) {
    const Program clone = original.clone();
    EXPECT_EQ(clone.parameters()[0].data<const float>(), original.parameters()[0].data<const float>());
    for (int call = 0; call < 100; ++call) EXPECT_TRUE(allclose(clone(inputs)[1], first + call));
  });
  on_threads(4, [&](int) {
    for (int call = 0; call < 100; ++call) original(inputs);
  });
  EXPECT_TRUE(allclose(original(inputs)[1], first + 400));
}

TEST_F(Host, ThreadsDifferentiateOneProgramAtOnce) {
  const auto slope = [&](const Program& program, int row) {
    const Tensor x = images_.narrow(0, row, 1 + row).clone().requires_grad_();
    return autograd::grad({program({x})[0].square().sum()}, {x})[0];
  };
  const Program alone = load(DIGITS_MODEL, {.optimize = false});
  on_threads(4, [&](int row) {
    for (int call = 0; call < 10; ++call)
      EXPECT_TRUE(allclose(slope(digits_, row), slope(alone, row), 1e-3, 1e-3));
  });
}

TEST_F(Host, EachProgramHasItsNumberOfThreads) {
  EXPECT_EQ(in_a_child([&] {
              const auto workers_after = [&](int threads) {
                const Program program = load(DIGITS_MODEL, {.threads = threads}).requires_grad_();
                const Tensor scores = program({images_})[0];
                set_num_threads(1);  // For the engine's own sums.
                scores.backward(scores.detach());
                set_num_threads(4);
                return std::pair(program.get_num_threads(), std::ssize(workers()));
              };
              using Counts = std::pair<int, ptrdiff_t>;
              return workers_after(1) == Counts(1, 0) && workers_after(2) == Counts(2, 1) &&
                     workers_after(0) == Counts(4, 3) && workers_after(6) == Counts(6, 5);
            }),
            0);
}

TEST_F(Host, IdleWorkersSleepAndTakeNoSignals) {
  digits_({images_});
  ASSERT_FALSE(workers().empty());
  const auto field = [](const std::filesystem::path& task, std::string_view name) {
    std::ifstream status(task / "status");
    std::string word;
    while (status >> word && word != name) continue;
    status >> word;
    return word;
  };
  for (const auto& task : workers()) {
    for (int waits = 0; waits < 1000 && field(task, "State:") != "S"; ++waits)
      std::this_thread::sleep_for(10ms);
    std::this_thread::sleep_for(20ms);
    const std::string switches = field(task, "voluntary_ctxt_switches:");
    std::this_thread::sleep_for(50ms);
    EXPECT_EQ(field(task, "State:"), "S");
    EXPECT_EQ(field(task, "voluntary_ctxt_switches:"), switches);
    EXPECT_NE(std::stoull(field(task, "SigBlk:"), nullptr, 16) & 1 << (SIGINT - 1), 0U);
  }
}

TEST_F(Host, ForksWhileOtherThreadsCall) {
  const Program stateful = load(kStateful);
  const TensorList inputs{zeros({2, 3}), ones({3})};
  const Tensor expected = digits_({images_})[0];
  std::vector<std::jthread> callers;
  for (int i = 0; i < 2; ++i) {
    callers.emplace_back([&](const std::stop_token& token) {
      for (int64_t call = 0; !token.stop_requested(); ++call) {
        digits_({images_.narrow(0, 0, 1 + call % 50)});
        stateful(inputs);
      }
    });
  }
  for (int forks = 0; forks < 10; ++forks)
    EXPECT_EQ(in_a_child([&] {
                return allclose(digits_({images_})[0], expected, 1e-4, 1e-4) && stateful(inputs).size() == 4;
              }),
              0);
}

TEST_F(Host, KeepsItsFloatingPointStateAndSignalHandlers) {
  const Tensor awkward = tensor({0.0F, -1.0F, 1e-41F, 3.0F, 1e38F}).repeat({20'000});
  const auto compute = [&] {
    const Program program = load(DIGITS_MODEL).requires_grad_();
    const Tensor scores = program({images_})[0];
    scores.backward(ones_like(scores));
    optim::Adam(program.parameters()).step();
    return TensorList{
      scores.detach(), program.parameters()[0].detach(), awkward.log().nan_to_num(), awkward.reciprocal(),
      awkward * 7,     awkward.to(DType::float16)};
  };
  const auto handlers = [] {
    std::vector<void*> all;
    struct sigaction action{};
    for (int signal = 1; signal < 32; ++signal) {
      sigaction(signal, nullptr, &action);
      all.push_back(reinterpret_cast<void*>(action.sa_handler));
    }
    return all;
  };
  const std::vector<void*> before = handlers();
  std::feclearexcept(FE_ALL_EXCEPT);
  const TensorList expected = compute();
  EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);

  std::feraiseexcept(FE_UNDERFLOW);
  std::fesetround(FE_UPWARD);
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);  // As gfortran's -ffpe-trap does.
  const int traps = fegetexcept();
  const TensorList actual = compute();
  const std::tuple state(std::fetestexcept(FE_ALL_EXCEPT) & ~FE_INEXACT, std::fegetround(), fegetexcept());
  std::fesetenv(FE_DFL_ENV);
  EXPECT_EQ(state, std::tuple(FE_UNDERFLOW, FE_UPWARD, traps));
  for (size_t i = 0; i < actual.size(); ++i)
    EXPECT_TRUE(i < 2 ? allclose(actual[i], expected[i], 1e-5, 1e-5) : equal(actual[i], expected[i])) << i;
  EXPECT_EQ(handlers(), before);
}

// Whether `work` was cancelled on being asked for that many times.
bool is_cancelled_at(int question, const std::function<void()>& work) {
  const CancelGuard guard([&] { return question-- <= 0; });
  try {
    work();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::cancelled) << error.what();
    return true;
  }
  return false;
}

TEST_F(Host, CancelsAtAnyPointAndGoesOn) {
  const Tensor x = images_.narrow(0, 0, 2).clone().requires_grad_();
  const auto slope = [&](const Program& program) { return autograd::grad({program({x})[0].sum()}, {x})[0]; };
  const Tensor expected = slope(digits_);
  int question = 0;
  for (bool cancelled = true; cancelled; question += 1 + question / 8) {
    const Program program = load(DIGITS_MODEL);
    cancelled = is_cancelled_at(question, [&] { slope(program); });
    EXPECT_TRUE(equal(slope(program), expected)) << question;
  }
  EXPECT_GT(question, 20);
}

// Each would take from seconds to hours.
TEST_F(Host, CancelsInsideOneLongKernel) {
  const Tensor one = ones({1});
  const auto huge = [&](const Shape& shape) { return one.expand(shape); };
  const Tensor square = ones({6000, 6000});
  const std::function<void()> works[] = {
    [&] { max_pool2d(ones({1, 16, 1000, 1000}), {300, 300}, {1, 1}); },
    [&] { mm(square, square); },
    [&] { empty({1 << 28}, DType::float16).normal_(); },
    [&] { conv2d(ones({1, 8, 1500, 1500}), ones({8, 8, 200, 200})); },
    [&] {
      scaled_dot_product_attention(huge({1, 1, 1 << 18, 16}), huge({1, 1, 1 << 18, 16}),
                                   huge({1, 1, 1 << 18, 16}));
    },
  };
  for (const int threads : {1, 4}) {
    set_num_threads(threads);
    for (const auto& work : works) {
      const auto deadline = std::chrono::steady_clock::now() + 30ms;
      const CancelGuard guard([&] { return std::chrono::steady_clock::now() > deadline; });
      EXPECT_TRUE(is_cancelled_at(INT_MAX, work)) << &work - works;
    }
  }
}

TEST_F(Host, RunsAgainAfterPassingTheMemoryLimit) {
  const int64_t limit = get_limit(Limit::memory_bytes);
  const Tensor expected = digits_({images_})[0];
  set_limit(Limit::memory_bytes, int64_t{64} << 20);
  try {
    digits_({images_.narrow(0, 0, 1).expand({20'000, 1, 16, 16})});
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), Error::Kind::memory);
    EXPECT_TRUE(std::string_view(error.what()).ends_with("raise the limit 'memory_bytes'")) << error.what();
  }
  EXPECT_TRUE(equal(digits_({images_})[0], expected));
  set_limit(Limit::memory_bytes, limit);
}

}  // namespace
}  // namespace taper
