// Adapters from C++ and from C. tests/lora/test_lora.py compares them with PEFT.
#include <gtest/gtest.h>
#include <taper/taper.h>
#include <unistd.h>

#include <filesystem>

#include "support/c_handles.h"

namespace taper {
namespace {

class Lora : public testing::Test {
 protected:
  Lora() { manual_seed(0); }
  ~Lora() override { std::filesystem::remove_all(folder_); }

  const std::string folder_ = testing::TempDir() + "lora-" + std::to_string(getpid());
};

TEST_F(Lora, TrainsSavesAndMergesOverFloatAndQuantizedLayers) {
  const Tensor images = rand({8, 1, 16, 16});
  const Tensor labels = arange(8);
  for (const std::string scheme : {"", "int8-dynamic", "int4-weight"}) {
    SCOPED_TRACE(scheme);
    const Program base = scheme.empty() ? load(DIGITS_MODEL) : quantize(load(DIGITS_MODEL), scheme);
    const Tensor before = base({images})[0];
    const Program model = lora::add(base.clone(), {"9"}, {.rank = 4});
    const Program with_loss = lora::with_cross_entropy(model);
    optim::AdamW optimizer(model.parameters(), {.lr = 1e-2});
    for (int step = 0; step < 30; ++step) {
      optimizer.zero_grad();
      with_loss({images, labels})[0].backward();
      optimizer.step();
    }
    const Tensor after = model({images})[0].detach();
    EXPECT_LT(cross_entropy_loss(after, labels).item<double>(),
              cross_entropy_loss(before, labels).item<double>() / 2);
    EXPECT_TRUE(equal(base({images})[0], before));

    lora::save(model, folder_);
    const Program again = lora::load(base.clone(), folder_);
    EXPECT_TRUE(allclose(again({images})[0], after, 1e-3, 1e-3));
    EXPECT_LT(norm(lora::merge(again)({images})[0] - after).item<double>(),
              0.05 * norm(after).item<double>());
    EXPECT_EQ(again.state_dict().size(), base.state_dict().size());
  }
}

TEST_F(Lora, TheCApiGivesNewHandles) {
  using handles::CProgram;
  const taper_load_options trainable{sizeof trainable, nullptr, TAPER_LOAD_TRAINABLE, 0};
  const auto trained_count = [](const CProgram& program) {
    size_t count = 0;
    for (size_t i = 0; i < taper_program_parameter_count(program); ++i) {
      handles::CTensor parameter;
      EXPECT_EQ(taper_program_parameter(program, i, parameter.place()), TAPER_OK);
      count += taper_tensor_requires_grad(parameter);
    }
    return count;
  };
  CProgram base, adapted, loaded, merged, with_loss, refused;
  ASSERT_EQ(taper_load(DIGITS_MODEL, &trainable, base.place()), TAPER_OK);
  const size_t count = taper_program_parameter_count(base);
  EXPECT_EQ(trained_count(base), count);

  const std::array targets{"9", "missing"};
  const taper_lora_options options{sizeof options, 3, 0, 0, 0};
  ASSERT_EQ(taper_lora_add(base, targets.data(), 1, &options, adapted.place()), TAPER_OK)
      << taper_last_error();
  EXPECT_EQ(taper_program_parameter_count(base), count);
  EXPECT_EQ(trained_count(adapted), 2U);
  taper_description down;
  ASSERT_EQ(taper_program_describe_parameter(adapted, count, &down), TAPER_OK);
  EXPECT_STREQ(down.name, "9.lora_A.weight");
  EXPECT_EQ(down.shape[0], 3);

  ASSERT_EQ(taper_lora_save(adapted, folder_.c_str()), TAPER_OK) << taper_last_error();
  ASSERT_EQ(taper_lora_load(base, folder_.c_str(), 0, loaded.place()), TAPER_OK) << taper_last_error();
  EXPECT_EQ(taper_program_parameter_count(loaded), count + 2);
  EXPECT_EQ(trained_count(loaded), 0U);
  ASSERT_EQ(taper_lora_merge(loaded, 0, merged.place()), TAPER_OK) << taper_last_error();
  EXPECT_EQ(taper_program_parameter_count(merged), count);
  ASSERT_EQ(taper_lora_with_cross_entropy(adapted, -100, with_loss.place()), TAPER_OK) << taper_last_error();
  EXPECT_EQ(taper_program_input_count(with_loss), 2U);

  EXPECT_EQ(taper_lora_add(base, targets.data(), 2, nullptr, refused.place()), TAPER_ERROR);
  EXPECT_NE(std::string_view(taper_last_error()).find("'missing'"), std::string_view::npos);
  EXPECT_EQ(taper_lora_add(base, nullptr, 1, nullptr, refused.place()), TAPER_TYPE_ERROR);
  EXPECT_EQ(taper_lora_save(adapted, nullptr), TAPER_TYPE_ERROR);
  EXPECT_EQ(refused.raw, nullptr);
}

}  // namespace
}  // namespace taper
