// Fits a small network on any number of ranks, and goes on from its checkpoint if there is one:
//
//   mpirun -n 2 fit_together checkpoint 5
//   torchrun --nproc-per-node 3 --no-python fit_together checkpoint 10
#include <taper/data_parallel.h>
#include <taper/taper.h>

#include <cstdio>
#include <filesystem>

namespace dist = taper::distributed;
namespace nn = taper::nn;
using taper::Tensor;
using taper::TensorDict;

namespace {

constexpr int64_t kExamples = 1200, kBatch = 120;  // The batch is that of all ranks together.

void add_part(TensorDict& whole, const std::string& prefix, const TensorDict& part) {
  for (const auto& [name, tensor] : part) whole[prefix + name] = tensor;
}

TensorDict part_of(const TensorDict& whole, const std::string& prefix) {
  TensorDict part;
  for (const auto& [name, tensor] : whole) {
    if (name.starts_with(prefix)) part[name.substr(prefix.size())] = tensor;
  }
  return part;
}

void fit(const std::string& folder, int64_t epochs) {
  taper::manual_seed(0);
  const Tensor x = taper::randn({kExamples, 4});
  const Tensor y = x.sum({1}, true).sin();
  nn::parallel::DistributedDataParallel model(
      nn::Sequential{nn::Linear(4, 64), nn::Tanh(), nn::Linear(64, 1)});
  dist::ZeroRedundancyOptimizer optimizer(taper::optim::Adam(model.module.parameters(), {.lr = 0.05}));

  int64_t epoch = 0;
  if (std::filesystem::exists(folder + "/checkpoint.json")) {
    const TensorDict saved = dist::load_checkpoint(folder);
    model.module.load_state_dict(part_of(saved, "model."));
    optimizer.load_state_dict(part_of(saved, "optimizer."));
    epoch = saved.at("epochs").item<int64_t>();
  }
  while (epoch < epochs) {
    const Tensor total = taper::zeros({});
    const taper::TensorList batches =
        dist::sample_indices(kExamples, epoch).split(kBatch / dist::get_world_size());
    for (const Tensor& batch : batches) {
      optimizer.zero_grad();
      const Tensor loss = taper::mse_loss(model(x.index_select(0, batch)), y.index_select(0, batch));
      loss.backward();
      optimizer.step();
      total.add_(loss.detach() / batches.size());
    }
    dist::all_reduce(total, dist::ReduceOp::avg);

    TensorDict state{{"epochs", taper::tensor({++epoch})}};
    add_part(state, "model.", model.module.state_dict());
    add_part(state, "optimizer.", optimizer.state_dict());
    dist::save_checkpoint(state, folder);
    if (dist::get_rank() == 0)
      std::printf("epoch %lld: loss %.6f\n", static_cast<long long>(epoch), total.item<double>());
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::fputs("usage: fit_together FOLDER EPOCHS [gloo|mpi]\n", stderr);
    return 2;
  }
  try {
    dist::init_process_group({.backend = argc > 3 ? argv[3] : ""});
    fit(argv[1], std::stoi(argv[2]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
