// The C API, beside the C++ one.
#include <gtest/gtest.h>
#include <taper/taper.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "support/c_handles.h"

namespace handles {
namespace {

using Sizes = std::vector<int64_t>;
using Numbers = std::vector<float>;

// It takes x [rows, 3] and shift [3], and gives trail [4, 3], y [3 * rows], x + shift and None. Each call
// adds 1 to y.
constexpr const char* kCounting = TEST_DATA "torch-2.9.pt2";

void ok(taper_status status) { EXPECT_EQ(status, TAPER_OK) << taper_last_error(); }

void refused(taper_status status, taper_status expected, std::string_view words) {
  EXPECT_EQ(status, expected);
  EXPECT_NE(std::string_view(taper_last_error()).find(words), std::string_view::npos) << taper_last_error();
}

CProgram opened(const char* path) {
  CProgram program;
  ok(taper_load(path, nullptr, &program.raw));
  return program;
}

CTensor over(Numbers& numbers, const Sizes& shape, const Sizes& strides = {}) {
  CTensor tensor;
  ok(taper_tensor_wrap(numbers.data(), TAPER_FLOAT32, static_cast<int32_t>(shape.size()), shape.data(),
                       strides.empty() ? nullptr : strides.data(), &tensor.raw));
  return tensor;
}

Numbers numbers_in(const taper_tensor* tensor) {
  Numbers numbers(taper_tensor_numel(tensor));
  ok(taper_tensor_read(tensor, TAPER_FLOAT32, numbers.data(), std::ssize(numbers)));
  return numbers;
}

taper_argument passed(taper_tensor* tensor) {
  return {TAPER_ARGUMENT_TENSOR, {.tensor = tensor}, 0, nullptr};
}

CTensor called(const char* name, const std::vector<taper_argument>& arguments) {
  CTensor result;
  ok(taper_call(name, arguments.data(), arguments.size(), &result.raw, 1));
  return result;
}

std::string scratch_path(const char* name) {
  return std::filesystem::temp_directory_path() / (std::to_string(getpid()) + name);
}

TEST(CApi, DescribesAProgramFromMemory) {
  std::string bytes(std::istreambuf_iterator<char>(std::ifstream(kCounting).rdbuf()), {});
  CProgram program;
  ok(taper_load_from_memory(bytes.data(), bytes.size(), nullptr, &program.raw));
  std::ranges::fill(bytes, 0);
  const auto described = [&](auto describe, size_t index) {
    taper_description d{};
    ok(describe(program, index, &d));
    return std::tuple(std::string(d.name), d.dtype, Sizes(d.shape, d.shape + d.rank));
  };
  EXPECT_EQ(taper_program_input_count(program), 2U);
  EXPECT_EQ(taper_program_output_count(program), 4U);
  EXPECT_EQ(taper_program_parameter_count(program), 2U);
  EXPECT_EQ(described(taper_program_describe_input, 0), std::tuple("x", TAPER_FLOAT32, Sizes{-1, 3}));
  EXPECT_EQ(std::get<Sizes>(described(taper_program_describe_output, 0)), (Sizes{4, 3}));
  EXPECT_EQ(std::get<Sizes>(described(taper_program_describe_output, 1)), Sizes{-1});
  EXPECT_EQ(std::get<taper_dtype>(described(taper_program_describe_output, 3)), TAPER_NO_DTYPE);
  EXPECT_EQ(described(taper_program_describe_parameter, 1),
            std::tuple("first.bias", TAPER_FLOAT32, Sizes{3}));
  CTensor bias;
  ok(taper_program_parameter(program, 1, &bias.raw));
  EXPECT_EQ(numbers_in(bias), (Numbers{0.5, -1, 2}));
  const char* note = nullptr;
  size_t size = 0;
  ok(taper_program_extra_file(program, "note.txt", &note, &size));
  EXPECT_EQ(std::string(note, size), "hello");
  refused(taper_program_extra_file(program, "other", &note, &size), TAPER_ERROR, "no extra file 'other'");
  refused(taper_program_parameter(program, 2, CTensor().place()), TAPER_INDEX_ERROR, "there are 2");
}

TEST(CApi, RunsOnTheCallersColumnMajorArrays) {
  const CProgram program = opened(kCounting);
  Numbers x{0, -3, -1, -4, -2, -5};
  Numbers shift{10, 20, 30};
  Numbers y(6);
  const CTensor columns = over(x, {2, 3}, {1, 2});
  const CTensor shifts = over(shift, {3});
  const CTensor ys = over(y, {6});
  const void* data = nullptr;
  ok(taper_tensor_data(columns, &data));
  EXPECT_EQ(data, x.data());
  const std::array inputs{columns.raw, shifts.raw};

  std::array<taper_tensor*, 4> outputs{};
  ok(taper_program_run(program, inputs.data(), 2, outputs.data(), 4));
  EXPECT_EQ(numbers_in(outputs[2]), (Numbers{10, 19, 28, 7, 16, 25}));
  EXPECT_EQ(Sizes(taper_tensor_strides(outputs[2]), taper_tensor_strides(outputs[2]) + 2), (Sizes{3, 1}));
  EXPECT_EQ(outputs[3], nullptr);
  const Numbers first = numbers_in(outputs[1]);
  std::ranges::for_each(outputs, taper_tensor_free);

  // A refusal neither writes nor counts as a call.
  refused(taper_program_run_into(program, inputs.data(), 2,
                                 std::array{shifts.raw, ys.raw, columns.raw, outputs[3]}.data(), 4),
          TAPER_ERROR, "is float32 of shape [4, 3], but the tensor for it is float32 of shape [3]");
  EXPECT_EQ(y, Numbers(6));
  ok(taper_program_reset(program));
  ok(taper_program_run_into(program, inputs.data(), 2,
                            std::array{outputs[3], ys.raw, columns.raw, outputs[3]}.data(), 4));
  EXPECT_EQ(y, first);
  EXPECT_EQ(x, (Numbers{10, 7, 19, 16, 28, 25}));
}

TEST(CApi, NeverWritesToConstMemory) {
  static constexpr std::array<float, 2> kFixed{1, 2};
  CTensor fixed;
  ok(taper_tensor_wrap_const(kFixed.data(), TAPER_FLOAT32, 1, Sizes{2}.data(), nullptr, &fixed.raw));
  refused(taper_call("aten::zero_", std::array{passed(fixed)}.data(), 1, CTensor().place(), 1), TAPER_ERROR,
          "read-only");
  refused(taper_tensor_copy(fixed, called("aten::neg", {passed(fixed)})), TAPER_ERROR, "read-only");
}

TEST(CApi, CallsOperatorsWithEveryKindOfArgument) {
  Numbers x{1, 2, 3, 4};
  const CTensor t = over(x, {1, 1, 4});
  const std::array pair{t.raw, t.raw};
  const int64_t last = -1;
  const double scale = 0.5;
  const taper_argument none{};
  const CTensor joined = called("aten::cat", {{TAPER_ARGUMENT_TENSORS, {.tensors = pair.data()}, 2, nullptr},
                                              {TAPER_ARGUMENT_INTEGER, {.integer = 2}, 0, "dim"}});
  const CTensor total =
      called("aten::sum.dim_IntList", {passed(joined),
                                       {TAPER_ARGUMENT_INTEGERS, {.integers = &last}, 1, nullptr},
                                       {TAPER_ARGUMENT_BOOL, {.integer = 1}, 0, nullptr},
                                       {TAPER_ARGUMENT_DTYPE, {.integer = TAPER_INT16}, 0, "dtype"}});
  EXPECT_EQ(std::tuple(numbers_in(total), taper_tensor_rank(total), taper_tensor_dtype(total)),
            std::tuple(Numbers{20}, 3, TAPER_INT16));
  EXPECT_EQ(numbers_in(called("aten::upsample_nearest1d.vec",
                              {passed(t), none, {TAPER_ARGUMENT_NUMBERS, {.numbers = &scale}, 1, nullptr}})),
            (Numbers{1, 3}));
  EXPECT_EQ(numbers_in(called("aten::div.Scalar_mode",
                              {passed(t),
                               {TAPER_ARGUMENT_NUMBER, {.number = 1.5}, 0, nullptr},
                               {TAPER_ARGUMENT_TEXT, {.text = "floor"}, 0, "rounding_mode"}})),
            (Numbers{0, 1, 2, 2}));
  refused(taper_call("aten::neg", &none, 1, CTensor().place(), 1), TAPER_TYPE_ERROR, "'self' cannot be None");
  refused(taper_call("taper::pack_weight", nullptr, 0, nullptr, 0), TAPER_ERROR, "there is no operator");
  refused(taper_call("aten::sort", std::array{passed(t)}.data(), 1, CTensor().place(), 1), TAPER_ERROR,
          "gave 2 results, not 1");
}

TEST(CApi, TakesFirstAndSecondDerivatives) {
  Numbers values{1, 2};
  Numbers weights{1, 10};
  const CTensor x = over(values, {2});
  const CTensor seed = over(weights, {2});
  ok(taper_tensor_set_requires_grad(x, 1));
  const CTensor cube =
      called("aten::pow.Tensor_Scalar", {passed(x), {TAPER_ARGUMENT_INTEGER, {.integer = 3}, 0, nullptr}});
  CTensor slope;
  ok(taper_grad(&cube.raw, &seed.raw, 1, &x.raw, &slope.raw, 1, TAPER_CREATE_GRAPH));
  EXPECT_EQ(numbers_in(slope), (Numbers{3, 120}));
  const CTensor total = called("aten::sum", {passed(slope)});
  ok(taper_backward(&total.raw, nullptr, 1, 0));
  CTensor grad;
  ok(taper_tensor_grad(x, &grad.raw));
  EXPECT_EQ(numbers_in(grad), (Numbers{6, 120}));
  ok(taper_tensor_zero_grad(x));
  taper_tensor* none = x;
  ok(taper_tensor_grad(x, &none));
  EXPECT_EQ(none, nullptr);

  EXPECT_EQ(taper_set_grad_enabled(0), 1);
  const CTensor unrecorded = called("aten::sum", {passed(x)});
  EXPECT_EQ(taper_set_grad_enabled(1), 0);
  refused(taper_backward(&unrecorded.raw, nullptr, 1, 0), TAPER_ERROR, "grad");
}

TEST(CApi, StepsAndResumesAnOptimizer) {
  Numbers value{1};
  const CTensor x = over(value, {});
  ok(taper_tensor_set_requires_grad(x, 1));
  const auto step = [&](taper_optimizer* optimizer) {
    ok(taper_optimizer_zero_grad(optimizer));
    ok(taper_backward(&x.raw, nullptr, 1, 0));
    ok(taper_optimizer_step(optimizer));
  };
  std::array<COptimizer, 2> optimizers;
  for (COptimizer& optimizer : optimizers) ok(taper_optimizer_create("sgd", &x.raw, 1, &optimizer.raw));
  ok(taper_optimizer_set_option(optimizers[0], "lr", 0.25));
  ok(taper_optimizer_set_option(optimizers[0], "momentum", 0.5));
  refused(taper_optimizer_set_option(optimizers[0], "lr", -1), TAPER_ERROR, "must not be negative");
  refused(taper_optimizer_set_option(optimizers[0], "eps", 1), TAPER_ERROR, "no option 'eps', only: lr");
  step(optimizers[0]);
  const std::string path = scratch_path("-optimizer.safetensors");
  ok(taper_optimizer_save(optimizers[0], path.c_str()));
  ok(taper_optimizer_load(optimizers[1], path.c_str()));
  std::filesystem::remove(path);
  step(optimizers[1]);
  EXPECT_EQ(value[0], 1 - 0.25 - 0.25 * 1.5);
}

TEST(CApi, LoadsAStateDictIntoAProgramAndItsClones) {
  const CProgram program = opened(kCounting);
  CProgram clone;
  ok(taper_program_clone(program, &clone.raw));
  const std::string path = scratch_path("-state.pt");
  taper::save_tensors({{"first.bias", taper::ones({3})}}, path);
  refused(taper_program_load_state_dict(program, path.c_str(), 1), TAPER_ERROR, "'first.weight' is missing");
  ok(taper_program_load_state_dict(program, path.c_str(), 0));
  std::filesystem::remove(path);
  CTensor bias;
  ok(taper_program_parameter(clone, 1, &bias.raw));
  EXPECT_EQ(numbers_in(bias), Numbers(3, 1));
}

TEST(CApi, RefusesWhatItIsWronglyGiven) {
  const CProgram program = opened(DIGITS_MODEL);
  taper_program* stale = program;
  refused(taper_load("missing.pt2", nullptr, &stale), TAPER_ERROR, "missing.pt2: cannot open the file");
  EXPECT_EQ(stale, nullptr);
  refused(taper_load(nullptr, nullptr, &stale), TAPER_TYPE_ERROR, "'path' is NULL");
  refused(taper_load(DIGITS_MODEL, nullptr, nullptr), TAPER_TYPE_ERROR, "'program' is NULL");
  refused(taper_load_from_memory(nullptr, 9, nullptr, &stale), TAPER_ERROR, "empty");
  refused(taper_program_run(nullptr, nullptr, 0, nullptr, 0), TAPER_TYPE_ERROR, "'program' is NULL");
  refused(taper_program_run(program, nullptr, 1, CTensor().place(), 1), TAPER_TYPE_ERROR, "'inputs' is NULL");
  refused(taper_program_run(program, CTensor().place(), 1, CTensor().place(), 1), TAPER_TYPE_ERROR,
          "must be a tensor");
  refused(taper_program_run(program, nullptr, 0, nullptr, 0), TAPER_TYPE_ERROR, "the model has 1 outputs");
  refused(taper_program_set_num_threads(program, -1), TAPER_ERROR, "from 0 to 1024");
  refused(taper_backward(CTensor().place(), nullptr, 1, 0), TAPER_ERROR, "output 0");
  refused(taper_backward(nullptr, nullptr, 0, 8), TAPER_ERROR, "flags 8 are unknown");
  refused(taper_optimizer_create("lion", nullptr, 0, COptimizer().place()), TAPER_ERROR, "not 'lion'");
  refused(taper_set_limit("none", 1), TAPER_ERROR, "there is no limit 'none'");

  std::array<float, 2> data{};
  const auto wrapped = [&](void* first, taper_dtype dtype, int32_t rank, int64_t size, int64_t stride) {
    return taper_tensor_wrap(first, dtype, rank, &size, &stride, CTensor().place());
  };
  refused(wrapped(data.data(), 15, 1, 1, 1), TAPER_TYPE_ERROR, "15 is not a taper_dtype");
  refused(wrapped(data.data(), TAPER_FLOAT32, -1, 1, 1), TAPER_ERROR, "from 0 to 64, not -1");
  refused(wrapped(data.data(), TAPER_FLOAT32, 1, -1, 1), TAPER_ERROR, "negative size");
  refused(wrapped(data.data(), TAPER_FLOAT32, 1, 2, -1), TAPER_ERROR, "negative");
  refused(wrapped(nullptr, TAPER_FLOAT32, 1, 1, 1), TAPER_ERROR, "null");
  refused(wrapped(reinterpret_cast<char*>(data.data()) + 1, TAPER_FLOAT32, 1, 1, 1), TAPER_ERROR,
          "not aligned");
}

TEST(CApi, TakesTheOptionsOfALaterReleaseWhileTheyAreZero) {
  struct {
    taper_load_options known;
    int64_t added;
  } later{{sizeof later, nullptr, TAPER_LOAD_UNOPTIMIZED | TAPER_LOAD_NO_MMAP | TAPER_LOAD_VERIFY, 1}, 0};
  ok(taper_load(DIGITS_MODEL, &later.known, CProgram().place()));
  later.added = 1;
  refused(taper_load(DIGITS_MODEL, &later.known, CProgram().place()), TAPER_ERROR, "unknown to Taper");
  later.known.size = 0;
  refused(taper_load(DIGITS_MODEL, &later.known, CProgram().place()), TAPER_ERROR,
          "sizeof(taper_load_options)");
}

TEST(CApi, MapsAFileOnlyWhenAsked) {
  const auto is_mapped = [](uint32_t flags) {
    const taper_load_options options{sizeof options, nullptr, flags, 0};
    CProgram program;
    ok(taper_load(TEST_DATA "packed-2-float32.taper", &options, program.place()));
    std::string maps;
    std::getline(std::ifstream("/proc/self/maps"), maps, '\0');
    return maps.find("packed-2-float32.taper") != std::string::npos;
  };
  EXPECT_FALSE(is_mapped(0));
  EXPECT_TRUE(is_mapped(TAPER_LOAD_MMAP));
  const taper_load_options both{sizeof both, nullptr, TAPER_LOAD_MMAP | TAPER_LOAD_NO_MMAP, 0};
  refused(taper_load(DIGITS_MODEL, &both, CProgram().place()), TAPER_ERROR, "both to map");
}

TEST(CApi, GivesTheWarningsOfALoad) {
  for (const uint32_t flags : {0U, uint32_t{TAPER_LOAD_QUIET}}) {
    const taper_load_options options{sizeof options, nullptr, flags, 0};
    CProgram program;
    testing::internal::CaptureStderr();
    ok(taper_load(TEST_DATA "packed-2-training.taper", &options, program.place()));
    const std::string printed = testing::internal::GetCapturedStderr();
    ASSERT_EQ(taper_program_warning_count(program), 1U);
    const std::string_view warning = taper_program_warning(program, 0);
    EXPECT_TRUE(warning.starts_with("the model was exported in training mode"));
    EXPECT_EQ(printed.find(warning) != std::string::npos, flags == 0);
    EXPECT_EQ(taper_program_warning(program, 1), nullptr);
  }
}

TEST(CApi, KeepsErrorsAndCancellingToOneThread) {
  int asked = 0;
  taper_set_cancel_callback([](void* count) { return ++*static_cast<int*>(count) > 3 ? 1 : 0; }, &asked);
  refused(taper_load(DIGITS_MODEL, nullptr, CProgram().place()), TAPER_CANCELLED, "cancelled");
  std::jthread([] {
    opened(DIGITS_MODEL);
    EXPECT_STREQ(taper_last_error(), "");
  }).join();
  taper_set_cancel_callback(nullptr, nullptr);
  opened(DIGITS_MODEL);
}

TEST(CApi, CutsALongMessageBetweenCharacters) {
  for (std::string path : {"", "x"}) {
    while (path.size() < 9000) path += "é";
    refused(taper_load(path.c_str(), nullptr, CProgram().place()), TAPER_ERROR, "é");
    EXPECT_TRUE(std::string_view(taper_last_error()).ends_with("é"));
  }
}

}  // namespace
}  // namespace handles
