// Layers, optimizers and checkpoints through the public C++ interface.
#include <gtest/gtest.h>
#include <taper/taper.h>

#include <filesystem>
#include <random>

#include "core/random.h"

namespace taper {
namespace {

struct Net : nn::Module {
  nn::Conv2d conv = register_module("conv", nn::Conv2d(1, 4, 3, nn::arg("padding", 1)));
  nn::Sequential head = register_module("head", nn::Sequential{nn::BatchNorm2d(4), nn::ReLU(), nn::Flatten(),
                                                               nn::Dropout(0.1), nn::Linear(64, 2)});
  Tensor forward(const Tensor& x) const { return head(conv(x)); }
};

struct Trainer {
  void run(int epochs, const Tensor& images) {
    const data::DataLoader loader({images, (images.sum({1, 2, 3}) > 0).to(DType::int64)},
                                  {.batch_size = 16, .shuffle = true});
    for (int epoch = 0; epoch < epochs; ++epoch, scheduler.step()) {
      for (const TensorList& batch : loader) {
        optimizer.zero_grad();
        cross_entropy_loss(net.forward(batch[0]), batch[1]).backward();
        nn::utils::clip_grad_norm_(net.parameters(), 1);
        optimizer.step();
      }
    }
  }

  Net net;
  optim::AdamW optimizer{net.parameters(), {.lr = 0.02}};
  optim::lr_scheduler::Scheduler scheduler{optimizer, optim::lr_scheduler::cosine_annealing(12)};
};

TensorDict through_a_file(const TensorDict& state) {
  const std::string path = testing::TempDir() + std::to_string(std::random_device()()) + ".safetensors";
  save_tensors(state, path);
  TensorDict loaded = load_tensors(path);
  std::filesystem::remove(path);
  return loaded;
}

TEST(Training, LearnsAndResumesBitForBit) {
  manual_seed(0);
  const Tensor images = randn({64, 1, 4, 4});
  Trainer whole;
  whole.run(4, images);
  Trainer resumed;
  resumed.net.load_state_dict(through_a_file(whole.net.state_dict()));
  resumed.optimizer.load_state_dict(through_a_file(whole.optimizer.state_dict()));
  resumed.scheduler.load_state_dict(through_a_file(whole.scheduler.state_dict()));
  const Tensor generator = default_generator().get_state();
  whole.run(8, images);
  default_generator().set_state(generator);
  resumed.run(8, images);
  for (const auto& [name, t] : whole.net.state_dict())
    EXPECT_TRUE(equal(t, resumed.net.state_dict().at(name))) << name;
  whole.net.eval();
  EXPECT_GT((whole.net.forward(images).argmax(1) == (images.sum({1, 2, 3}) > 0)).sum().item<int>(), 60);
}

// Each optimizer fits a matrix, and a second one that loads its state takes the same steps.
TEST(Training, EveryOptimizerDescendsAndResumes) {
  using namespace optim;
  const std::vector<std::function<Optimizer(const TensorList&)>> makers = {
    [](const TensorList& p) { return RMSprop(p, {.momentum = 0.5, .centered = true}); },
    [](const TensorList& p) { return Adagrad(p, {.lr = 0.1}); },
    [](const TensorList& p) { return Adadelta(p, {.eps = 1e-3}); },
    [](const TensorList& p) { return Adamax(p, {.lr = 0.1}); },
    [](const TensorList& p) { return NAdam(p, {.lr = 0.1}); },
    [](const TensorList& p) { return RAdam(p, {.lr = 0.1}); },
    [](const TensorList& p) { return ASGD(p); },
    [](const TensorList& p) { return Rprop(p); },
    [](const TensorList& p) { return SparseAdam(p, {.lr = 0.1}); },
    [](const TensorList& p) { return Adafactor(p, {.lr = 0.1, .eps1 = 1e-3}); },
    [](const TensorList& p) { return Muon(p, {.lr = 0.1}); },
    [](const TensorList& p) { return LBFGS(p, {.max_iter = 2, .strong_wolfe = true}); },
  };
  const auto descend = [](Optimizer& optimizer) {
    for (int step = 0; step < 5; ++step) {
      optimizer.step([&] {
        optimizer.zero_grad();
        Tensor loss = sum(pow(optimizer.param_groups[0].params[0], 4));
        loss.backward();
        return loss;
      });
    }
  };
  for (size_t i = 0; i < makers.size(); ++i) {
    manual_seed(0);
    const Tensor weight = randn({4, 3}).requires_grad_();
    const auto start = sum(pow(weight, 4)).item<double>();
    Optimizer whole = makers[i]({weight});
    descend(whole);
    const Tensor copy = weight.detach().clone().requires_grad_();
    Optimizer resumed = makers[i]({copy});
    resumed.load_state_dict(through_a_file(whole.state_dict()));
    descend(whole);
    descend(resumed);
    EXPECT_TRUE(equal(weight, copy)) << i;
    EXPECT_LT(sum(pow(weight, 4)).item<double>(), 0.8 * start) << i;
  }
  EXPECT_THROW(LBFGS({zeros({1})}).step(), Error);
  EXPECT_THROW(Muon({zeros({1})}), Error);
  EXPECT_EQ(Adadelta({zeros({1})}, {.rho = 0.5}).param_groups[0].options.lr, 1);
  EXPECT_DOUBLE_EQ(lr_scheduler::cyclic(5, 2, 2, 0.5)(6, 1), 3);
}

TEST(Training, NamesWeightsAsPyTorchDoes) {
  std::vector<std::string> names;
  for (const auto& [name, t] : Net().named_parameters()) names.push_back(name);
  EXPECT_EQ(names, (std::vector<std::string>{"conv.weight", "conv.bias", "head.0.weight", "head.0.bias",
                                             "head.4.weight", "head.4.bias"}));
  EXPECT_THROW(nn::Linear(3), Error);
  EXPECT_THROW(nn::Linear(3, 4, nn::arg("padding", 1)), Error);
  EXPECT_THROW(Net().load_state_dict(nn::Linear(3, 4).state_dict()), Error);
}

TEST(Layers, TypedOptionsMakeTheSameLayerAsArguments) {
  manual_seed(1);
  const nn::Conv2d typed({.in_channels = 2, .out_channels = 3, .kernel_size = {3, 1}, .padding = "same"});
  manual_seed(1);
  const nn::Conv2d loose(2, 3, Shape{3, 1}, nn::arg("padding", "same"));
  const Tensor x = randn({1, 2, 4, 4});
  EXPECT_TRUE(equal(typed.forward(x), loose(x)));
  EXPECT_EQ(loose.options().out_channels, 3);
  EXPECT_EQ(nn::LayerNorm({5, 6}).weight().shape(), (Shape{5, 6}));

  const nn::Linear wide({.in_features = 2, .out_features = 3, .bias = false}, {.dtype = DType::float64});
  EXPECT_EQ(wide.weight().dtype(), DType::float64);
  EXPECT_FALSE(wide.bias().defined());
}

TEST(Layers, ReadTheirParametersFromTheModuleThatIsCalled) {
  const nn::Linear layer(2, 1, false);
  const Tensor x = ones({2});
  layer.register_parameter("weight", full({1, 2}, 3.0));
  const nn::Module copy = layer.clone();
  nn::init::constant_(layer.weight(), 1);
  EXPECT_EQ(layer(x).item<float>(), 2);
  EXPECT_EQ(copy(x).item<float>(), 6);
  EXPECT_EQ(
      func::functional_call(nn::Sequential{layer}, {{"0.weight", full({1, 2}, 5.0)}}, {x})[0].item<float>(),
      10);
  EXPECT_EQ(layer(x).item<float>(), 2);
}

TEST(Layers, ExplainWrongArguments) {
  const auto message = [](const std::function<void()>& make) -> std::string {
    try {
      make();
    } catch (const Error& error) {
      return error.what();
    }
    return "no error";
  };
  EXPECT_EQ(message([] { nn::Linear(3); }),
            "Linear: argument 'out_features' is missing. It takes: in_features out_features bias=True "
            "device=None dtype=None");
  EXPECT_EQ(message([] { nn::Linear(3, "four"); }), "Linear: argument 'out_features' has the wrong type");
  EXPECT_EQ(message([] { nn::Conv1d(3, 4, 1, nn::arg("groups", 2)); }),
            "Conv1d: 3 and 4 channels cannot form 2 groups");
  EXPECT_EQ(message([] { nn::MSELoss()(ones({1})); }),
            "MSELoss: argument 'target' is missing. It takes: input target");
}

TEST(Training, TeachesALoadedProgram) {
  const Program model = load(DIGITS_MODEL).requires_grad_();
  const Tensor images = rand({4, 1, 16, 16});
  optim::SGD optimizer(model.parameters(), {.lr = 0.01, .momentum = 0.5});
  for (int step = 0; step < 100; ++step) {
    model.zero_grad();
    cross_entropy_loss(model({images})[0], arange(4)).backward();
    optimizer.step();
  }
  const NoGradGuard no_grad;
  EXPECT_TRUE(equal(model({images})[0].argmax(1), arange(4)));
}

TEST(RandomEngine, DrawsWhatTheStandardOneDoes) {
  detail::RandomEngine ours{};
  ours.seed(7);
  std::mt19937_64 standard(7);
  for (int i = 0; i < 1000; ++i) ASSERT_EQ(ours(), standard());
}

TEST(Recurrent, PackedSequencesRunAsEachDoesAlone) {
  const nn::LSTM layer(3, 4, 2, nn::arg("bidirectional", true));
  const TensorList sequences{randn({2, 3}), randn({5, 3}), randn({3, 3})};
  const TensorList state{randn({4, 3, 4}), randn({4, 3, 4})};
  const auto [output, last] = layer.forward(nn::utils::rnn::pack_sequence(sequences, false), state);
  const auto [padded, lengths] = nn::utils::rnn::pad_packed_sequence(output, true);
  EXPECT_EQ(lengths.to_vector<int64_t>(), (std::vector<int64_t>{2, 5, 3}));
  for (int64_t i = 0; i < 3; ++i) {
    const TensorList alone = layer.forward(sequences[i], {state[0].select(1, i), state[1].select(1, i)});
    EXPECT_TRUE(allclose(padded[i].narrow(0, 0, sequences[i].size(0)), alone[0], 1e-4, 1e-5));
    EXPECT_TRUE(allclose(last[0].select(1, i), alone[1], 1e-4, 1e-5));
    EXPECT_TRUE(allclose(last[1].select(1, i), alone[2], 1e-4, 1e-5));
  }
  const nn::GRU plain(3, 4);
  EXPECT_TRUE(allclose(plain.forward(nn::utils::rnn::pack_sequence({sequences[1]})).output.data,
                       plain.forward(sequences[1])[0], 1e-4, 1e-5));
}

}  // namespace
}  // namespace taper
