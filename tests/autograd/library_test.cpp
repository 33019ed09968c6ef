// Operators that users define, and the FLOP counter, through the public C++ interface.
#include <gtest/gtest.h>
#include <taper/taper.h>

namespace taper {
namespace {

Tensor without_data(const Shape& shape) { return empty(shape, DType::float32, std::nullopt, "meta"); }

TEST(Library, RunsAKernelItsShapeFunctionAndItsGradient) {
  library::define({
    .schema = "tests::power(Tensor x, int n=2) -> Tensor",
    .kernel = [](const library::Arguments& a) { return TensorList{pow(a[0].tensor(), a[1].number())}; },
    .shape = [](const library::Arguments& a) { return TensorList{empty_like(a[0].tensor())}; },
    .gradient =
        [](const library::Arguments& a, const TensorList& results, const TensorList& grads) {
          return TensorList{grads[0] * results[0] / a[0].tensor() * a[1].number()};
        },
  });
  const Tensor x = scalar_tensor(3).requires_grad_();
  EXPECT_EQ(library::call("tests::power", {x})[0].item<float>(), 9);
  library::call("tests::power", {x, 3})[0].backward();
  EXPECT_EQ(x.grad().item<float>(), 27);
  EXPECT_EQ(library::call("tests::power", {without_data({2, 5})})[0].shape(), Shape({2, 5}));
  EXPECT_THROW(library::call("tests::power", {x, "three"}), Error);
  EXPECT_THROW(library::define({.schema = "tests::power(Tensor x) -> Tensor", .kernel = {}}), Error);
}

TEST(Flops, AreCountedForwardAndBackwardWithoutData) {
  const Tensor a = without_data({2, 3}).requires_grad_();
  EXPECT_EQ(count_flops([&] { sum(mm(a, a.t())).backward(); }), 3 * 2 * 2 * 3 * 2);
}

}  // namespace
}  // namespace taper
