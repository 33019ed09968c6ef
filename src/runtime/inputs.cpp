#include "runtime/inputs.h"

#include <taper/ops.h>

#include "base/optional_parts.h"
#include "formats/containers/pickle.h"
#include "runtime/session.h"

namespace taper::detail {
namespace {

bool is_unsigned(DType dtype) {
  return dtype == DType::uint8 || dtype == DType::uint16 || dtype == DType::uint32 || dtype == DType::uint64;
}

// Only integers are converted. Pixels that were not scaled to floats, and masks of another convention, are
// mistakes that a conversion would hide.
bool widens_to(DType from, DType to) {
  const auto is_integer = [](DType dtype) { return is_integral(dtype) && dtype != DType::bool_; };
  return is_integer(from) && is_integer(to) && itemsize(from) < itemsize(to) &&
         (is_unsigned(from) || !is_unsigned(to));
}

// An input that was left off the end becomes None.
Values bind_inputs(const Signature& signature, const TensorList& inputs) {
  Values leaves;
  leaves.reserve(signature.inputs.size());
  size_t next = 0;
  bool has_enough = true;
  for (const Signature::Input& input : signature.inputs) {
    if (input.is_constant) {
      leaves.push_back(input.example);
    } else if (next < inputs.size()) {
      const Tensor& given = inputs[next++];
      const bool is_number = input.example.is<Scalar>() && given.defined() && given.numel() == 1;
      leaves.push_back(is_number ? Value(given.item()) : Value(given));
    } else {
      has_enough = has_enough && signature.defaults().contains(leaves.size());
      leaves.emplace_back();
    }
  }
  if (has_enough && next == inputs.size()) return leaves;
  const std::vector<std::string> names = signature.input_names();
  fail_type("the model takes {} inputs ({}), but was given {}", names.size(), join(names), inputs.size());
}

Values bind_inputs(const Signature& signature, const TensorDict& inputs) {
  const std::vector<std::string> names = signature.input_names();
  for (const auto& [name, tensor] : inputs) {
    if (std::ranges::count(names, name) == 0)
      fail_type("the model has no input '{}'. Its inputs are: {}", name, join(names));
  }
  TensorList ordered;
  for (const std::string& name : names) {
    if (!inputs.contains(name) && !signature.defaults().contains(signature.index_of(name)))
      fail_type("input '{}' is missing. The inputs are: {}", name, join(names));
    ordered.push_back(inputs.contains(name) ? inputs.at(name) : Tensor());
  }
  return bind_inputs(signature, ordered);
}

Values read_sample_inputs(const Exported& model) {
  const std::vector<Signature::Input>& inputs = model.signature.inputs;
  Values leaves;
  if (inputs.empty()) return leaves;
  check(model.sample_inputs.size > 0, "the archive holds no sample inputs, so inputs must be given");
  const TorchFile file = with_error_context("the sample inputs", [&] {
    return if_built<kLoadsPt>(".pt files", [&] { return read_torch_file(model.sample_inputs); });
  });
  check(file.leaves.size() == inputs.size(),
        "the archive's sample inputs do not match its signature, so inputs must be given");
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Value& sample = file.leaves[i].second;
    if (inputs[i].is_constant)
      leaves.push_back(inputs[i].example);
    else if (sample.is<Tensor>())
      leaves.emplace_back(sample.get<Tensor>().clone());  // The model may write its input.
    else
      leaves.push_back(sample);
  }
  return leaves;
}

}  // namespace

Values leaves_for(const ProgramSession& session, const TensorList& inputs) {
  return with_error_context(session.path(), [&] {
    return completed_leaves(session, bind_inputs(session.model().signature, inputs));
  });
}

Values leaves_for(const ProgramSession& session, const TensorDict& inputs) {
  return with_error_context(session.path(), [&] {
    return completed_leaves(session, bind_inputs(session.model().signature, inputs));
  });
}

Values sample_leaves(const ProgramSession& session) {
  return with_error_context(session.path(), [&] { return read_sample_inputs(session.model()); });
}

Values completed_leaves(const ProgramSession& session, Values leaves) {
  const Signature& signature = session.model().signature;
  const std::vector<bool>& is_written = session.shared().state.is_input_written;
  if (leaves.size() != signature.inputs.size()) return leaves;  // Signature::check_inputs() gives the error.
  for (const auto& [input, fill] : signature.defaults()) {
    if (!leaves[input].is_none() || !leaves[fill.like].is<Tensor>()) continue;
    const auto& like = leaves[fill.like].get<Tensor>();
    leaves[input] = full(like.shape(), fill.value, signature.inputs[input].example.get<Tensor>().dtype(),
                         std::nullopt, like.device());
  }
  for (size_t i = 0; i < leaves.size(); ++i) {
    const Value& example = signature.inputs[i].example;
    if (!leaves[i].is<Tensor>() || !example.is<Tensor>() || is_written[i]) continue;
    const DType dtype = example.get<Tensor>().dtype();
    if (widens_to(leaves[i].get<Tensor>().dtype(), dtype)) leaves[i] = leaves[i].get<Tensor>().to(dtype);
  }
  return leaves;
}

void remove_constant_inputs(const Signature& signature, Values& leaves) {
  for (ptrdiff_t i = std::ssize(leaves) - 1; i >= 0; --i) {
    if (signature.inputs[i].is_constant) leaves.erase(leaves.begin() + i);
  }
}

StagedInputs::StagedInputs(Values& inputs, Device device) {
  for (Value& input : inputs) {
    for_tensors(input, [&](Tensor& t) {
      if (t.device() == device) return;
      check(!t.device().is_fake() || device.is_fake(),
            "an input is fake, but the program is not. Load or move the program under the FakeTensorMode");
      check(!t.device().is_meta() &&
                (has_host_memory(t.device()) || t.device() == Device::named_(Device::Type::cpu, 0, true)),
            "an input is on {}, but the program is on {}. Move one with .to()", t.device(), device);
      const Tensor original = std::exchange(t, t.to(device));
      staged_.push_back({original, t, storage_of(t)->stamp()});
    });
  }
}

void StagedInputs::send_back() const {
  for (const auto& [original, copy, stamp] : staged_) {
    if (storage_of(copy)->stamp() != stamp) original.copy_(copy);
  }
}

}  // namespace taper::detail
