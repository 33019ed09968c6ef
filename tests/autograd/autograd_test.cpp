// Differentiation through the public C++ interface.
#include <gtest/gtest.h>
#include <taper/taper.h>

#include <thread>

namespace taper {
namespace {

Tensor variable(const Shape& shape) { return randn(shape, DType::float64).requires_grad_(); }

TEST(Autograd, GivesDerivativesOfAnyOrder) {
  const Tensor x = scalar_tensor(2, DType::float64).requires_grad_();
  Tensor y = pow(x, 4);
  for (const double expected : {32, 48, 48, 24}) {
    y = autograd::grad({y}, {x}, {.create_graph = true})[0];
    EXPECT_EQ(y.item<double>(), expected);
  }
  EXPECT_FALSE(x.grad().defined());
}

TEST(Autograd, TakesAndFreesADeepGraphWithoutRecursion) {
  const Tensor x = ones({}).requires_grad_();
  Tensor y = x;
  for (int i = 0; i < 200000; ++i) y = y + x;
  y.backward();
  EXPECT_EQ(x.grad().item<float>(), 200001);
}

TEST(Autograd, RunsHooksUntilTheyAreRemoved) {
  const Tensor x = ones({}).requires_grad_();
  const HookHandle handle = x.register_hook([](const Tensor& grad) { return grad * 10; });
  (x * 2).backward();
  handle.remove();
  (x * 2).backward();
  EXPECT_EQ(x.grad().item<float>(), 22);
}

TEST(Autograd, RefusesASavedTensorThatWasChanged) {
  const Tensor y = exp(variable({3}));
  const Tensor loss = y.sum();
  y.slice(0, 1).mul_(2);
  EXPECT_THROW(loss.backward(), Error);
}

TEST(Autograd, ChecksACustomFunction) {
  const auto cube = [](double slope) {
    return autograd::Function{"Cube",
                              [](const autograd::FunctionContext& context, const TensorList& in) {
                                context.save_for_backward(in);
                                return TensorList{pow(in[0], 3)};
                              },
                              [slope](const autograd::FunctionContext& context, const TensorList& grads) {
                                return TensorList{grads[0] * square(context.saved_tensors()[0]) * slope};
                              }};
  };
  EXPECT_NO_THROW(autograd::gradcheck(cube(3), {variable({4})}));
  EXPECT_NO_THROW(autograd::gradgradcheck(cube(3), {variable({4})}));
  EXPECT_THROW(autograd::gradcheck(cube(2), {variable({4})}), Error);
}

TEST(Autograd, CompilesAndCheckpointsToTheSameGradients) {
  const TensorFunction plain = [](const TensorList& in) {
    return TensorList{tanh(matmul(in[0], in[1])).sin().sum()};
  };
  const TensorList inputs{variable({5, 7}), variable({7, 3})};
  const TensorList expected = autograd::grad(plain(inputs), inputs);
  for (const TensorList& outputs :
       {compile(plain)(inputs), compile(plain, 0)(inputs), checkpoint(plain, inputs)}) {
    const TensorList found = autograd::grad(outputs, inputs);
    for (size_t i = 0; i < found.size(); ++i) EXPECT_TRUE(allclose(found[i], expected[i], 1e-12, 1e-12));
  }
}

TEST(Autograd, GivesEachThreadItsOwnGradientFromOneProgram) {
  const Program model = load(DIGITS_MODEL);
  const auto saliency = [&](const Tensor& images) {
    return autograd::grad({model({images})[0].sum()}, {images})[0];
  };
  std::vector<std::jthread> threads;
  for (int64_t batch = 2; batch <= 5; ++batch) {
    const Tensor images = rand({batch, 1, 16, 16}).requires_grad_();
    threads.emplace_back([&, images, expected = saliency(images)] {
      for (int i = 0; i < 20; ++i) EXPECT_TRUE(equal(saliency(images), expected));
    });
  }
}

// The float32 backward kernels of the active instruction set, against the refs in float64.
TEST(Autograd, TunedKernelsAgreeWithFloat64) {
  const std::pair<std::vector<Shape>, std::function<Tensor(const TensorList&)>> cases[] = {
    {{{70, 45}, {37, 45}, {37}}, [](const TensorList& x) { return gelu(linear(x[0], x[1], x[2])); }},
    {{{2, 19, 13, 11}, {35, 19, 3, 3}}, [](const TensorList& x) { return conv2d(x[0], x[1], {}, {1}, {1}); }},
    {{{2, 19, 13, 11}, {35, 19, 3, 3}}, [](const TensorList& x) { return conv2d(x[0], x[1], {}, {2}, {1}); }},
    {{{2, 19, 13, 11}, {19, 1, 3, 3}},
     [](const TensorList& x) { return conv2d(x[0], x[1], {}, {1}, {1}, {1}, 19); }},
    {{{2, 19, 13, 11}}, [](const TensorList& x) { return silu(max_pool2d(x[0], {3}, {2})); }},
    {{{2, 19, 13, 11}, {19}, {19}},
     [](const TensorList& x) { return batch_norm(x[0], x[1], x[2], {}, {}, true, 0.1, 1e-5, false); }},
    {{{9, 77}, {77}, {77}}, [](const TensorList& x) { return layer_norm(x[0], {77}, x[1], x[2]); }},
    {{{2, 3, 61, 20}, {2, 3, 61, 20}, {2, 3, 61, 20}},
     [](const TensorList& x) { return scaled_dot_product_attention(x[0], x[1], x[2], {}, 0, true); }},
    {{{9, 77}}, [](const TensorList& x) { return cross_entropy_loss(x[0], arange(9) * 8); }},
  };
  manual_seed(0);
  for (int number = 0; const auto& [shapes, function] : cases) {
    SCOPED_TRACE(number++);
    TensorList singles;
    TensorList doubles;
    for (const Shape& shape : shapes) {
      doubles.push_back(randn(shape).to(DType::float64).requires_grad_());
      singles.push_back(doubles.back().detach().to(DType::float32).requires_grad_());
    }
    const TensorFunction loss = [&](const TensorList& x) {
      const Tensor y = function(x);
      return TensorList{(y.flatten() * arange(y.numel()).cos()).sum()};
    };
    const TensorList expected = autograd::grad(loss(doubles), doubles);
    for (const TensorFunction& run : {loss, compile(loss)}) {
      const TensorList found = autograd::grad(run(singles), singles);
      for (size_t i = 0; i < found.size(); ++i)
        EXPECT_LT(((found[i] - expected[i]).abs().max() / expected[i].abs().max()).item<double>(), 1e-4);
    }
  }
}

}  // namespace
}  // namespace taper
