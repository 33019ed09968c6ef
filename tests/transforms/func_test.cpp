// The function transforms through the public C++ interface.
#include <gtest/gtest.h>
#include <taper/taper.h>

namespace taper {
namespace {

TensorList squared_scores(const TensorList& in) { return {square(matmul(in[0], in[1])).sum()}; }

TEST(Func, GivesPerSampleGradients) {
  const Tensor weight = randn({2, 3});
  const Tensor samples = randn({5, 3});
  const TensorList grads = func::vmap(func::grad(squared_scores), {.in_dims = {None, 0}})({weight, samples});
  const Tensor scores = matmul(samples, weight.t());
  EXPECT_TRUE(allclose(grads[0], 2 * scores.unsqueeze(2) * samples.unsqueeze(1), 1e-4, 1e-5));
  EXPECT_TRUE(allclose(grads[1], 2 * matmul(scores, weight), 1e-4, 1e-5));
}

TEST(Func, AgreesOnEachKindOfDerivative) {
  const Tensor x = randn({4}, DType::float64);
  const Tensor v = randn({4}, DType::float64);
  const TensorFunction sine = [](const TensorList& in) { return TensorList{in[0].clone().sin_()}; };
  const TensorFunction total = [&](const TensorList& in) { return TensorList{sine(in)[0].sum()}; };
  EXPECT_TRUE(allclose(func::jacrev(sine, 3)({x})[0], diag(cos(x))));
  EXPECT_TRUE(allclose(func::jacfwd(func::functionalize(sine))({x})[0], diag(cos(x))));
  EXPECT_TRUE(allclose(func::hessian(total)({x})[0], diag(-sin(x))));
  EXPECT_TRUE(allclose(func::jvp(sine, {x}, {v}).tangents[0], cos(x) * v));
  EXPECT_TRUE(allclose(func::vjp(sine, {x}).product({v})[0], cos(x) * v));
  EXPECT_TRUE(allclose(func::linearize(sine, {x}).product({v})[0], cos(x) * v));
  EXPECT_TRUE(allclose(func::grad_and_value(total)({x})[1], sin(x).sum()));
}

TEST(Func, RunsACustomFunctionThatReadsItsElements) {
  const auto scaled = [](const autograd::FunctionContext& context, const TensorList& vectors) {
    return TensorList{vectors[0] * context.saved_tensors()[0]};
  };
  const auto forward = [](const autograd::FunctionContext& context, const TensorList& in) {
    const auto x = in[0].item<float>();
    context.save_for_backward({scalar_tensor(2 * x)});
    return TensorList{scalar_tensor(x * x)};
  };
  const TensorFunction squared = autograd::Function{"squared", forward, scaled, scaled};
  const Tensor x = tensor({1.F, 2.F, 3.F});
  EXPECT_TRUE(equal(func::vmap(func::grad(squared))({x})[0], 2 * x));
  EXPECT_TRUE(equal(func::jacfwd(func::vmap(squared))({x})[0], diag(2 * x)));
  EXPECT_THROW(func::jacfwd(autograd::Function{"squared", forward, scaled})({x[0]}), Error);
}

}  // namespace
}  // namespace taper
