// The methods of Program, which is the public handle to a ProgramSession.
#include <set>

#include "formats/tensors/state_dict.h"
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

// Returns the user's handles to the weights of those kinds. A tied weight appears under its first name only.
TensorDict distinct_handles(const ProgramSession& session, std::initializer_list<Weight::Kind> kinds) {
  TensorDict handles;
  std::set<std::string> seen;
  const TensorList& tensors = session.own_weights().without_values();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Weight& weight = session.model().weights[i];
    if (std::ranges::count(kinds, weight.kind) == 0) continue;
    const bool is_new = tensors[i].numel() == 0 || seen.insert(detail::view_key(tensors[i])).second;
    if (is_new) handles[weight.name] = session.own_weights().handle(i);
  }
  return handles;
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
  const TensorList& tensors = shared_->own_weights().without_values();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, kind, loaded, is_frozen] = shared_->model().weights[i];
    if (kind == Weight::Kind::parameter || kind == Weight::Kind::buffer)
      state[name] = detail::bare(tensors[i]);
  }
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

Program Program::clone() const { return Program(shared_->clone()); }

void Program::reset() const { shared_->reset(); }

TensorList func::functional_call(const Program& program, const TensorDict& tensors,
                                 const TensorList& inputs) {
  const detail::EagerScope eagerly;
  ProgramSession& session = program.session_();
  return call_with(session, inputs, session.own_weights().substitutes_for(tensors, true));
}

}  // namespace taper
