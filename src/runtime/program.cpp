// The public face of an Instance.
#include <set>

#include "formats/tensors/state_dict.h"
#include "runtime/instance.h"

namespace taper {
namespace {

using detail::Weight;

template <class Inputs>
TensorList call_with(detail::Instance& instance, const Inputs& inputs, const TensorList& substitutes = {}) {
  try {
    return detail::as_tensors(instance.run(instance.leaves_for(inputs), substitutes));
  } catch (const std::bad_alloc&) {
    throw detail::caught_error();
  }
}

// Unless they are `distinct`, they are for a state dict, and have no history.
TensorDict select(const detail::Instance& instance, std::initializer_list<Weight::Kind> kinds,
                  bool distinct) {
  TensorDict result;
  std::set<std::string> seen;
  for (size_t i = 0; i < instance.weights().size(); ++i) {
    const Weight& weight = instance.model().weights[i];
    const Tensor& t = instance.weights()[i];
    if (std::ranges::count(kinds, weight.kind) == 0) continue;
    if (distinct && t.numel() > 0 && !seen.insert(detail::view_key(t)).second) continue;
    result[weight.name] = distinct ? instance.handle(i) : detail::bare(t);
  }
  return result;
}

}  // namespace

TensorList Program::operator()(const TensorList& inputs) const { return call_with(*shared_, inputs); }
TensorList Program::operator()(const TensorDict& inputs) const { return call_with(*shared_, inputs); }

std::vector<std::string> Program::input_names() const { return shared_->model().signature.input_names(); }

const std::vector<std::string>& Program::output_names() const { return shared_->signature().output_names; }
const std::map<std::string, std::string>& Program::extra_files() const {
  return shared_->model().extra_files;
}
Device Program::device() const { return shared_->device(); }
const Program& Program::to(Device device) const {
  shared_->move_to(device);
  return *this;
}
const std::vector<std::string>& Program::warnings() const { return shared_->model().warnings; }

TensorList Program::parameters() const {
  TensorList tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

TensorDict Program::named_parameters() const { return select(*shared_, {Weight::Kind::parameter}, true); }
TensorDict Program::named_buffers() const {
  return select(*shared_, {Weight::Kind::buffer, Weight::Kind::transient_buffer}, true);
}
TensorDict Program::state_dict() const {
  return select(*shared_, {Weight::Kind::parameter, Weight::Kind::buffer}, false);
}

IncompatibleKeys Program::load_state_dict(const TensorDict& state, bool strict) const {
  return detail::about(shared_->path(), [&] { return detail::copy_state_dict(state_dict(), state, strict); });
}

const Program& Program::requires_grad_(bool requires_grad) const {
  for (const Tensor& t : parameters()) t.requires_grad_(requires_grad && !detail::is_integral(t.dtype()));
  return *this;
}

void Program::zero_grad() const {
  for (const Tensor& t : parameters()) t.set_grad({});
}

const Program& Program::train(bool mode) const {
  shared_->set_training(mode);
  return *this;
}

bool Program::training() const { return shared_->is_training(); }

void Program::save(const std::string& path) const {
  const detail::Eagerly eagerly;
  shared_->save(path);
}

void Program::set_num_threads(int count) const { shared_->threads = detail::checked_threads(count, 0); }

int Program::get_num_threads() const {
  const int own = shared_->threads;
  return own > 0 ? own : taper::get_num_threads();
}

Program Program::clone() const { return Program(std::make_shared<detail::Instance>(*shared_)); }

void Program::reset() const { shared_->reset(); }

TensorList func::functional_call(const Program& program, const TensorDict& tensors,
                                 const TensorList& inputs) {
  const detail::Eagerly eagerly;
  detail::Instance& instance = program.instance_();
  return call_with(instance, inputs, instance.substitutes_for(tensors, true));
}

}  // namespace taper
