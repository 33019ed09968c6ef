// A program as a tree of C++ modules.
#include <gtest/gtest.h>
#include <taper/taper.h>

namespace taper {
namespace {

Tensor some_digits() {
  manual_seed(0);
  return rand({3, 1, 16, 16});
}

bool is_near(const Tensor& a, const Tensor& b) {
  return a.shape() == b.shape() && allclose(a, b, 1e-4, 1e-4);
}

TEST(ModuleTree, PartsInTurnComputeWhatTheProgramDoes) {
  const Program program = load(DIGITS_MODEL);
  Tensor x = some_digits();
  for (const auto& [name, part] : program.named_children()) x = part(x);
  EXPECT_TRUE(is_near(x, program({some_digits()})[0]));
  EXPECT_EQ(program.named_modules().size(), 11);
  EXPECT_EQ(program.get_submodule("1").layer_name(), "BatchNorm2d");
  EXPECT_TRUE(equal(program.get_submodule("9").get_parameter("weight"), program.state_dict().at("9.weight")));
}

TEST(ModuleTree, ANewHeadTrainsAndIsSaved) {
  const Program program = load(DIGITS_MODEL);
  const Tensor logits = program({some_digits()})[0];
  const nn::Linear extra(10, 2);
  program.set_submodule("9", nn::Sequential({program.get_submodule("9"), nn::ReLU(), extra}));
  const Tensor result = program({some_digits()})[0];
  EXPECT_TRUE(is_near(result, extra(relu(logits))));
  result.sum().backward();
  EXPECT_TRUE(is_near(program.named_parameters().at("9.2.bias").grad(), full({2}, 3.0)));

  const std::string path = testing::TempDir() + "new_head.taper";
  program.save(path);
  const Program saved = load(path);
  EXPECT_TRUE(is_near(saved({some_digits().narrow(0, 0, 1)})[0], result.narrow(0, 0, 1)));
  EXPECT_EQ(saved.get_submodule("9.1").layer_name(), "ReLU");
  EXPECT_TRUE(
      is_near(program.to(DType::float64)({some_digits().to(DType::float64)})[0], result.to(DType::float64)));
}

TEST(ModuleTree, AFrozenBatchNormKeepsItsStatistics) {
  const Program program = load(DIGITS_MODEL).train();
  program.get_submodule("1").eval();
  const Tensor frozen = program.named_buffers().at("1.running_mean").clone();
  const Tensor live = program.named_buffers().at("5.running_mean").clone();
  program({some_digits()});
  EXPECT_TRUE(equal(program.named_buffers().at("1.running_mean"), frozen));
  EXPECT_FALSE(equal(program.named_buffers().at("5.running_mean"), live));
  EXPECT_TRUE(program.train().get_submodule("1").training());
}

TEST(ModuleTree, AHookChangesAResultUntilItIsRemoved) {
  const Program program = load(DIGITS_MODEL);
  const Tensor logits = program({some_digits()})[0];
  const nn::ModuleHook hook = program.get_submodule("9").register_forward_hook(
      [](const TensorList& /*inputs*/, const TensorList& results) { return TensorList{results[0] + 1}; });
  EXPECT_TRUE(is_near(program({some_digits()})[0], logits + 1));
  hook.remove();
  EXPECT_TRUE(is_near(program({some_digits()})[0], logits));
}

TEST(ModuleTree, APartRefusesToOutliveItsProgram) {
  const nn::Module part = load(DIGITS_MODEL).get_submodule("9");
  EXPECT_THROW(part(ones({1, 384})), Error);
}

}  // namespace
}  // namespace taper
