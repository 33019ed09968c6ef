// The public face of an Instance.
#include <set>

#include "runtime/instance.h"

namespace taper {
namespace {

using detail::Weight;

TensorList as_tensors(const detail::Values& values) {
  TensorList tensors;
  for (const detail::Value& value : values) {
    tensors.push_back(value.is<Scalar>()   ? detail::wrap(value.get<Scalar>()).clone()
                      : value.is<Tensor>() ? value.get<Tensor>()
                                           : Tensor());
  }
  return tensors;
}

// Each is a new handle, so that changing its shape in place cannot change the program's.
TensorDict select(const detail::Instance& instance, std::initializer_list<Weight::Kind> kinds,
                  bool distinct) {
  TensorDict result;
  std::set<std::string> seen;
  for (size_t i = 0; i < instance.weights().size(); ++i) {
    const Weight& weight = instance.model().weights[i];
    const Tensor& t = instance.weights()[i];
    if (std::ranges::count(kinds, weight.kind) == 0) continue;
    if (distinct && t.numel() > 0 && !seen.insert(detail::view_key(t)).second) continue;
    result[weight.name] = t.alias();
  }
  return result;
}

}  // namespace

Program load(const std::string& path, const LoadOptions& options) {
  return Program(
      std::make_shared<detail::Instance>(detail::read_exported(path, options), path, options.optimize));
}

TensorList Program::operator()(const TensorList& inputs) const {
  return as_tensors(shared_->run(shared_->leaves_for(inputs)));
}
TensorList Program::operator()(const TensorDict& inputs) const {
  return as_tensors(shared_->run(shared_->leaves_for(inputs)));
}

std::vector<std::string> Program::input_names() const { return shared_->model().signature.input_names(); }

const std::vector<std::string>& Program::output_names() const {
  return shared_->model().signature.output_names;
}
const std::map<std::string, std::string>& Program::extra_files() const {
  return shared_->model().extra_files;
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

void Program::load_state_dict(const TensorDict& state, bool strict) const {
  const TensorDict own = state_dict();
  std::vector<std::string> problems;
  std::vector<std::pair<Tensor, Tensor>> copies;
  for (const auto& [name, target] : own) {
    if (!state.contains(name)) {
      if (strict) problems.push_back(detail::format("'{}' is missing", name));
    } else if (const Tensor& source = state.at(name);
               source.shape() != target.shape() || detail::is_meta(source)) {
      problems.push_back(
          detail::format("'{}' must hold data of shape {}, not {}", name, target.shape(), source.shape()));
    } else {
      detail::about(name, [&] { detail::begin_write(target); });
      copies.emplace_back(target, source);
    }
  }
  for (const auto& [name, tensor] : state) {
    if (strict && !own.contains(name)) problems.push_back(detail::format("'{}' is not expected", name));
  }
  detail::check(problems.empty(), "{}: cannot load the state dict: {}", shared_->path(),
                detail::join(problems, "; "));
  for (const auto& [target, source] : copies) target.copy_(source);
}

Program Program::clone() const { return Program(std::make_shared<detail::Instance>(*shared_)); }
void Program::reset() const { shared_->reset(); }

}  // namespace taper
