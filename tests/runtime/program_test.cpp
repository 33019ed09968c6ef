// Programs through the public C++ interface, on the model that the repository ships.
#include <gtest/gtest.h>
#include <taper/taper.h>
#include <unistd.h>

#include <thread>

namespace taper {
namespace {

Tensor upright_stroke() {
  Tensor image = zeros({1, 1, 16, 16});
  image.slice(2, 2, 14).slice(3, 7, 9).fill_(1);
  return image;
}

TEST(Program, TakesInputsByPositionAndByName) {
  const Program model = load(DIGITS_MODEL);
  ASSERT_EQ(model.input_names(), std::vector<std::string>{"input"});
  const Tensor scores = model({upright_stroke()})[0];
  EXPECT_EQ(scores.argmax().item<int>(), 1);
  EXPECT_TRUE(equal(scores, model({{"input", upright_stroke()}})[0]));
  EXPECT_TRUE(equal(scores, model(std::map<std::string, Tensor>{{"input", upright_stroke()}})[0]));
  EXPECT_TRUE(allclose(scores, load(DIGITS_MODEL, {.optimize = false, .mmap = false})({upright_stroke()})[0],
                       1e-4, 1e-4));
}

TEST(Program, RunsInLowPrecision) {
  const Program model = load(DIGITS_MODEL);
  const Tensor x = upright_stroke();
  const Tensor scores = model({x})[0];
  const auto error = [&](const Program& other) {
    return ((other({x})[0] - scores).norm() / scores.norm()).item<double>();
  };
  const std::string path = testing::TempDir() + "digits-" + std::to_string(getpid()) + ".taper";
  for (const char* scheme : {"int8-dynamic", "int8-static", "int8-weight", "int4-weight"}) {
    quantize(model, scheme, {{x}}).save(path);
    EXPECT_GT(error(load(path)), 0) << scheme;
    EXPECT_LT(error(load(path)), scheme[3] == '4' ? 0.1 : 0.03) << scheme;
    // Training rounds four bits without error feedback, as quantizing does without data.
    EXPECT_EQ(error(scheme[3] == '4' ? quantize(model, scheme) : load(path)),
              error(ao::quantization::convert(ao::quantization::prepare_qat(model, scheme, {{x}}))));
  }
  std::remove(path.c_str());
  EXPECT_LT(error(load(DIGITS_MODEL, {.precision = DType::bfloat16})), 0.02);
  EXPECT_TRUE(equal(ao::quantization::get_fqn_to_example_inputs(model, {x}).at("0")[0], x));
  const AutocastGuard guard;
  EXPECT_TRUE(is_autocast_enabled());
  EXPECT_EQ(model({x})[0].dtype(), DType::bfloat16);
}

TEST(Program, StaysUsableAfterBadInput) {
  const Program model = load(DIGITS_MODEL);
  EXPECT_THROW(model({zeros({1, 3, 16, 16})}), Error);
  EXPECT_THROW(model({upright_stroke(), upright_stroke()}), Error);
  EXPECT_THROW(model({{"image", upright_stroke()}}), Error);
  EXPECT_THROW(model({Tensor()}), Error);
  EXPECT_EQ(model({upright_stroke()})[0].argmax().item<int>(), 1);
}

TEST(Program, SeesWritesThroughARawPointer) {
  const Program model = load(DIGITS_MODEL);
  auto* bias = model.state_dict().at("9.bias").data<float>();
  for (const int digit : {4, 6}) {
    bias[digit] = 1000.0F * static_cast<float>(digit);
    EXPECT_EQ(model({upright_stroke()})[0].argmax().item<int>(), digit);
  }
}

TEST(Program, GivesEachThreadItsOwnAnswer) {
  const Program model = load(DIGITS_MODEL);
  std::vector<std::jthread> threads;
  for (int64_t batch = 1; batch <= 4; ++batch) {
    const Tensor images = rand({batch * 8, 1, 16, 16});
    threads.emplace_back([&model, images, expected = model({images})[0]] {
      for (int i = 0; i < 50; ++i) EXPECT_TRUE(equal(model({images})[0], expected));
    });
  }
}

}  // namespace
}  // namespace taper
