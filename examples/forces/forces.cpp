// Relaxes a small cluster under an exported energy model, and then finds the derivatives of its forces.
//   python energy.py && forces energy.pt2
#include <taper/taper.h>

#include <iostream>

namespace {

using taper::Tensor;

constexpr double kCutoff = 2;

// The pairs of atoms within the cutoff, whose number changes as they move.
Tensor neighbours(const Tensor& positions) {
  const Tensor distances = taper::cdist(positions, positions);
  return ((distances < kCutoff) & (taper::eye(positions.size(0)) == 0)).nonzero().t();
}

// The archive gives the energy alone, or the forces too.
std::pair<Tensor, Tensor> energy_and_forces(const taper::Program& model, const Tensor& positions,
                                            const Tensor& species, bool create_graph) {
  const taper::TensorList outputs = model({positions, species, neighbours(positions.detach())});
  if (outputs.size() > 1) return {outputs[0], outputs[1]};
  return {outputs[0], -taper::autograd::grad({outputs[0]}, {positions}, {.create_graph = create_graph})[0]};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: forces MODEL\n";
    return 2;
  }
  constexpr int kAtoms = 12, kSteps = 200, kBar = 40;
  const taper::Program model = taper::load(argv[1]);
  taper::manual_seed(0);
  const Tensor species = taper::randint(10, {kAtoms});
  const Tensor positions = (3 * taper::rand({kAtoms, 3}, taper::DType::float64)).requires_grad_();

  std::cout << "Energy at the start: "
            << energy_and_forces(model, positions, species, false).first.item<double>() << '\n';
  taper::optim::Adam optimizer({positions}, {.lr = 0.01});
  for (int step = 1; step <= kSteps; ++step) {
    positions.set_grad(-energy_and_forces(model, positions, species, false).second.detach());
    optimizer.step();
    const int filled = step * kBar / kSteps;
    std::cerr << "\r[" << std::string(filled, '#') << std::string(kBar - filled, ' ') << "] " << step
              << (step == kSteps ? "\n" : "");
  }

  const auto [energy, forces] = energy_and_forces(model, positions, species, true);
  taper::TensorList rows;
  for (const Tensor& force : forces.flatten().unbind())
    rows.push_back(-taper::autograd::grad({force}, {positions}, {.retain_graph = true})[0].flatten());
  const Tensor hessian = taper::stack(rows);
  std::cout << "Energy at the end: " << energy.item<double>() << '\n'
            << "Largest force: " << forces.abs().max().item<double>() << '\n'
            << "Trace of the Hessian: " << hessian.trace().item<double>() << '\n'
            << "Its largest asymmetry: " << (hessian - hessian.t()).abs().max().item<double>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
