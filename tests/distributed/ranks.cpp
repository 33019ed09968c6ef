// The C++ interface, as each rank of a job runs it. test_distributed.py launches this.
#include <gtest/gtest.h>
#include <taper/data_parallel.h>
#include <taper/taper.h>

#include "base/file.h"

namespace taper {
namespace {

namespace dist = distributed;
using nn::parallel::DistributedDataParallel;

struct Ranks : testing::Test {
  static void SetUpTestSuite() { dist::init_process_group({.timeout = std::chrono::minutes(2)}); }

  int rank = dist::get_rank(), size = dist::get_world_size();
};

TEST_F(Ranks, CollectivesOfOneRunInOrderBesideAnothers) {
  const dist::ProcessGroup last = dist::new_group({size - 1});
  const Tensor sum = full({2}, rank + 1.0);
  const Tensor all = empty({size, 2});
  const dist::Work first = dist::all_reduce(sum, dist::ReduceOp::sum, {.async_op = true});
  const dist::Work second = dist::all_gather_single(all, sum, {.async_op = true});
  EXPECT_TRUE(dist::barrier({last}).is_completed());
  second.wait();
  EXPECT_TRUE(first.is_completed());
  EXPECT_EQ(all.to_vector<int>(), std::vector<int>(2 * size, size * (size + 1) / 2));
  EXPECT_EQ(last.rank(), rank == size - 1 ? 0 : -1);

  const dist::Work sending = dist::send(tensor({rank}), (rank + 1) % size, 3, {.async_op = true});
  const Tensor got = tensor({-1});
  const int source = dist::recv(got, {}, 3).source_rank();
  sending.wait();
  EXPECT_EQ(source, (rank + size - 1) % size);
  EXPECT_EQ(got.item<int>(), source);
}

TEST_F(Ranks, TheRecorderHasTheCallersLine) {
  dist::barrier();
  const std::string site = detail::format(R"(ranks.cpp", "line": {})", __LINE__ - 1);
  EXPECT_NE(detail::read_file(dist::dump_flight_recorder()).text().find(site), std::string::npos);
}

TEST_F(Ranks, AProgramsGradientsAreThoseOfTheJoinedBatch) {
  manual_seed(0);
  const Tensor x = randn({2, size, 2, 1, 16, 16});
  const Program alone = load(DIGITS_MODEL).requires_grad_();
  (alone({x.flatten(0, 2)})[0].square().sum() / size).backward();

  DistributedDataParallel model(load(DIGITS_MODEL).requires_grad_(), {.bucket_cap_mb = 0.01});
  {
    const auto guard = model.no_sync();
    model(x[0][rank])[0].square().sum().backward();
  }
  model(TensorList{x[1][rank]})[0].square().sum().backward();
  for (const auto& [name, expected] : alone.named_parameters()) {
    const Tensor error = model.module.named_parameters().at(name).grad() - expected.grad();
    EXPECT_LT(error.abs().max().item<double>(), 1e-4 * expected.grad().abs().max().item<double>()) << name;
  }
}

TEST_F(Ranks, AModuleIsCalledByItsOwnForward) {
  struct Scaled : nn::Module {
    Tensor weight = register_parameter("weight", ones({}));
    Tensor forward(int factor) const { return weight * factor; }
  };
  DistributedDataParallel model{Scaled()};
  model(2 * rank).backward();
  EXPECT_FLOAT_EQ(model.module.weight.grad().item<float>(), size - 1);
}

TEST_F(Ranks, ARankThatHasFinishedAddsZeros) {
  struct Scaled : nn::Module {
    Tensor weight = register_parameter("weight", zeros({}));
    Tensor forward() const { return weight * size; }
    int size = dist::get_world_size();
  };
  DistributedDataParallel model{Scaled()};
  optim::SGD optimizer(model.module.parameters(), {.lr = 1});
  model.join([&] {
    for (int step = 0; step < rank; ++step) {
      optimizer.zero_grad();
      model().backward();
      optimizer.step();
    }
  });
  EXPECT_FLOAT_EQ(model.module.weight.item<float>(), -0.5F * static_cast<float>(size * (size - 1)));
}

TEST_F(Ranks, ACheckpointKeepsWhatDiffersByRank) {
  const std::string alone = detail::format("only{}", rank);
  dist::save_checkpoint({{"alike", ones({2})}, {"place", tensor({rank})}, {alone, tensor({rank})}}, "saved");
  const TensorDict own = dist::load_checkpoint("saved");
  EXPECT_EQ(std::ssize(own), 2 + size);
  EXPECT_EQ(own.at("alike").to_vector<int>(), std::vector<int>(2, 1));
  EXPECT_EQ(own.at("place").item<int>(), rank);
  EXPECT_EQ(dist::load_checkpoint("saved", size - 1).at("place").item<int>(), size - 1);
}

}  // namespace
}  // namespace taper
