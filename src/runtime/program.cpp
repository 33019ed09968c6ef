// The methods of Program, which is the public handle to a ProgramSession.
#include <set>

#include "autograd/tape.h"
#include "formats/tensors/state_dict.h"
#include "runtime/converting.h"
#include "runtime/files/saving.h"
#include "runtime/inputs.h"
#include "runtime/moving.h"

namespace taper {
namespace {

using detail::ProgramSession;
using detail::Weight;

template <class Inputs>
TensorList call_with(ProgramSession& session, const Inputs& inputs, const TensorList& substitutes = {}) {
  try {
    return detail::as_tensors(session.run(detail::leaves_for(session, inputs), substitutes));
  } catch (const std::bad_alloc&) {
    throw detail::caught_error();
  }
}

// Returns the user's handles to the weights of those kinds, among them those of modules that were put in.
std::vector<Weight> weights_of_kinds(const ProgramSession& session,
                                     std::initializer_list<Weight::Kind> kinds) {
  const auto is_unwanted = [&](const Weight& weight) { return std::ranges::count(kinds, weight.kind) == 0; };
  std::optional<std::vector<Weight>> changed =
      session.parts() ? session.parts()->changed_weights() : std::nullopt;
  std::vector<Weight> weights = changed ? *changed : session.model().weights;
  for (size_t i = 0; !changed && i < weights.size(); ++i) {
    if (!is_unwanted(weights[i])) weights[i].tensor = session.own_weights().handle(i);
  }
  std::erase_if(weights, is_unwanted);
  return weights;
}

// A tied weight appears under its first name only.
TensorDict distinct_handles(const ProgramSession& session, std::initializer_list<Weight::Kind> kinds) {
  TensorDict handles;
  std::set<const void*> seen;
  for (const Weight& weight : weights_of_kinds(session, kinds)) {
    const detail::TensorImpl& tensor = weight.tensor.impl_();
    if (seen.insert(tensor.tracking ? static_cast<const void*>(tensor.tracking.get()) : &tensor).second)
      handles[weight.name] = weight.tensor;
  }
  return handles;
}

// Converts or moves the weights of the modules that were put into the program.
void change_added_weights(const ProgramSession& session, detail::FunctionRef<Tensor(const Tensor&)> change) {
  const detail::NoGrad no_grad;
  const auto kinds = {Weight::Kind::parameter, Weight::Kind::buffer, Weight::Kind::transient_buffer};
  for (const auto& [name, tensor] : distinct_handles(session, kinds)) {
    // A weight of this program, or of another one inside it, is changed by its own program.
    if (!detail::variable_of(tensor).anchored) detail::set_data(tensor, change(tensor));
  }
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
  detail::move_session(*shared_, device);
  if (shared_->parts()) change_added_weights(*shared_, [&](const Tensor& t) { return t.to(device); });
  return *this;
}
const Program& Program::to(DType dtype) const {
  detail::convert_session(*shared_, dtype);
  if (shared_->parts())
    change_added_weights(*shared_,
                         [&](const Tensor& t) { return is_floating_point(t.dtype()) ? t.to(dtype) : t; });
  return *this;
}
const std::vector<std::string>& Program::warnings() const { return shared_->model().warnings; }

TensorList Program::parameters() const {
  TensorList tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

TensorDict Program::named_parameters() const { return distinct_handles(*shared_, {Weight::Kind::parameter}); }

TensorDict Program::named_buffers() const {
  return distinct_handles(*shared_, {Weight::Kind::buffer, Weight::Kind::transient_buffer});
}

TensorDict Program::state_dict() const {
  TensorDict state;
  for (const Weight& weight : weights_of_kinds(*shared_, {Weight::Kind::parameter, Weight::Kind::buffer}))
    state[weight.name] = detail::bare(weight.tensor);
  return state;
}

IncompatibleKeys Program::load_state_dict(const TensorDict& state, bool strict) const {
  return detail::with_error_context(shared_->path(),
                                    [&] { return detail::copy_state_dict(state_dict(), state, strict); });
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
  if (shared_->parts()) shared_->parts()->train(mode);
  return *this;
}

bool Program::training() const { return shared_->is_training(); }

void Program::save(const std::string& path) const {
  const detail::EagerScope eagerly;
  detail::save_session(*shared_, path);
}

void Program::set_num_threads(int count) const { shared_->threads = detail::checked_threads(count, 0); }

int Program::get_num_threads() const {
  const int own = shared_->threads;
  return own > 0 ? own : taper::get_num_threads();
}

Program Program::clone() const {
  Program copy(shared_->clone());
  if (shared_->parts()) shared_->parts()->apply_to_clone(copy.session_());
  return copy;
}

void Program::reset() const { shared_->reset(); }

TensorList func::functional_call(const Program& program, const TensorDict& tensors,
                                 const TensorList& inputs) {
  const detail::EagerScope eagerly;
  ProgramSession& session = program.session_();
  return call_with(session, inputs, session.own_weights().substitutes_for(tensors, true));
}

}  // namespace taper
