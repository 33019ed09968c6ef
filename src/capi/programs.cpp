// Programs in the C API.
#include "base/cancel.h"
#include "capi/boundary.h"
#include "runtime/session.h"

using namespace taper;
using namespace taper::detail;
using namespace taper::detail::capi;

namespace taper::detail::capi {

// The name, shape and dtype of an input, an output or a parameter. A dynamic size is -1.
struct TensorDescription {
  // An input's dynamic sizes are given by `sizes`. For any other value, the example's own marks say which
  // they are.
  TensorDescription(std::string text, const Value& example,
                    std::span<const std::optional<Expression>> sizes = {})
      : name(std::move(text)) {
    if (!example.is<Tensor>() && !example.is<Scalar>()) return;
    const Tensor t = example.is<Tensor>() ? example.get<Tensor>() : wrap(example.get<Scalar>());
    dtype = static_cast<taper_dtype>(t.dtype());
    for (size_t d = 0; const int64_t size : t.shape()) {
      const bool varies = sizes.empty() ? (t.impl_().dynamic_dims >> d & 1) != 0 : sizes[d].has_value();
      shape.push_back(varies ? -1 : size);
      ++d;
    }
  }

  std::string name;
  Shape shape;
  taper_dtype dtype = TAPER_NO_DTYPE;
};

}  // namespace taper::detail::capi

// The descriptions are made once, as the C API returns pointers into them.
struct taper_program {
  explicit taper_program(Program loaded) : program(std::move(loaded)) {
    const Exported& model = program.session_().model();
    for (const Signature::Input& input : model.signature.inputs) {
      if (!input.is_constant) inputs.emplace_back(input.name, input.example, input.sizes);
    }
    add_outputs(model.signature, model.graph, outputs_by_mode[0]);
    if (model.training) add_outputs(model.training->signature, model.training->graph, outputs_by_mode[1]);
    // Asking for any parameter's values would unpack all weights, so only their indices are kept here.
    std::set<std::string> seen;
    for (size_t i = 0; i < model.weights.size(); ++i) {
      const auto& [name, kind, tensor, is_frozen] = model.weights[i];
      if (kind != Weight::Kind::parameter) continue;
      const bool is_tied_to_earlier = tensor.numel() > 0 && !seen.insert(view_key(tensor)).second;
      if (is_tied_to_earlier) continue;
      parameters.emplace_back(name, tensor);
      parameter_indices.push_back(i);
    }
  }

  static void add_outputs(const Signature& signature, const Graph& graph,
                          std::vector<TensorDescription>& descriptions) {
    for (const std::string& name : signature.output_names)
      descriptions.emplace_back(name, graph.outputs.at(descriptions.size()));
  }

  const std::vector<TensorDescription>& outputs() const {
    return outputs_by_mode[program.training() && program.session_().model().training ? 1 : 0];
  }

  Program program;
  std::vector<TensorDescription> inputs;
  std::vector<TensorDescription> parameters;
  std::array<std::vector<TensorDescription>, 2>
      outputs_by_mode;                    // Of the main graph, and of the training graph.
  std::vector<size_t> parameter_indices;  // Among the model's weights.
};

namespace taper::detail::capi {

const Program& program_of(const taper_program* handle) { return given(handle, "program")->program; }

taper_status create_program(taper_program** slot, FunctionRef<Program()> make) {
  return guarded([&] {
    taper_program*& result = cleared(slot, "program");
    result = new taper_program(make());
  });
}

}  // namespace taper::detail::capi

namespace {

template <class T>
const T& at_index(const std::vector<T>& items, size_t index) {
  check_index(index < items.size(), "index {} is out of range: there are {}", index, items.size());
  return items[index];
}

// `descriptions` is the member of taper_program that holds or returns the list to read.
template <class Descriptions>
taper_status describe(const taper_program* program, Descriptions descriptions, size_t index,
                      taper_description* description) {
  return guarded([&] {
    const auto& [name, shape, dtype] = at_index(std::invoke(descriptions, given(program, "program")), index);
    *given(description, "description") = {name.c_str(), shape.begin(), static_cast<int32_t>(shape.size()),
                                          dtype};
  });
}

void check_output_count(const taper_program* program, size_t count) {
  const std::vector<std::string>& names = program_of(program).output_names();
  if (count != names.size())
    fail_type("the model has {} outputs ({}), not {}", names.size(), join(names), count);
}

// Throws unless `target` can take an output of this shape, in which -1 stands for any size.
void check_target(const TensorDescription& output, const Shape& shape, const Tensor& target) {
  check(output.dtype != TAPER_NO_DTYPE, "output '{}' is None, so its place must be NULL", output.name);
  check(target.dtype() == to_dtype(output.dtype) && !is_meta(target) &&
            std::ranges::equal(shape, target.shape(), [](int64_t a, int64_t b) { return a < 0 || a == b; }),
        "output '{}' is {} of shape {}, but the tensor for it is {} of shape {}", output.name,
        to_dtype(output.dtype), shape, target.dtype(), target.shape());
}

}  // namespace

taper_status taper_load(const char* path, const taper_load_options* options, taper_program** program) {
  return create_program(program, [&] { return load(given(path, "path"), to_load_options(options)); });
}

taper_status taper_load_from_memory(const void* data, size_t size, const taper_load_options* options,
                                    taper_program** program) {
  return create_program(program, [&] { return load_from_memory(data, size, to_load_options(options)); });
}

taper_status taper_program_clone(const taper_program* program, taper_program** clone) {
  return create_program(clone, [&] { return program_of(program).clone(); });
}

void taper_program_free(taper_program* program) { delete program; }

size_t taper_program_warning_count(const taper_program* program) {
  return program ? program->program.warnings().size() : 0;
}

const char* taper_program_warning(const taper_program* program, size_t index) {
  return index < taper_program_warning_count(program) ? program->program.warnings()[index].c_str() : nullptr;
}

size_t taper_program_input_count(const taper_program* program) {
  return program ? program->inputs.size() : 0;
}
size_t taper_program_output_count(const taper_program* program) {
  return program ? program->outputs().size() : 0;
}
size_t taper_program_parameter_count(const taper_program* program) {
  return program ? program->parameters.size() : 0;
}

taper_status taper_program_describe_input(const taper_program* program, size_t index,
                                          taper_description* input) {
  return describe(program, &taper_program::inputs, index, input);
}

taper_status taper_program_describe_output(const taper_program* program, size_t index,
                                           taper_description* output) {
  return describe(program, &taper_program::outputs, index, output);
}

taper_status taper_program_describe_parameter(const taper_program* program, size_t index,
                                              taper_description* parameter) {
  return describe(program, &taper_program::parameters, index, parameter);
}

taper_status taper_program_parameter(const taper_program* program, size_t index, taper_tensor** parameter) {
  return guarded([&] {
    taper_tensor*& result = cleared(parameter, "parameter");
    const size_t weight = at_index(given(program, "program")->parameter_indices, index);
    result = to_handle(program_of(program).session_().own_weights().handle(weight));
  });
}

taper_status taper_program_extra_file(const taper_program* program, const char* name, const char** data,
                                      size_t* size) {
  return guarded([&] {
    const char*& result = cleared(data, "data");
    const auto& files = program_of(program).extra_files();
    const auto found = files.find(given(name, "name"));
    check(found != files.end(), "the archive has no extra file '{}'", name);
    *given(size, "size") = found->second.size();
    result = found->second.c_str();
  });
}

taper_status taper_program_run(const taper_program* program, taper_tensor* const* inputs, size_t input_count,
                               taper_tensor** outputs, size_t output_count) {
  return guarded([&] {
    const std::span slots = cleared(outputs, output_count, "outputs");
    check_output_count(program, output_count);
    return_dense(program->program(from_handles(inputs, input_count, "inputs")), slots);
  });
}

taper_status taper_program_run_into(const taper_program* program, taper_tensor* const* inputs,
                                    size_t input_count, taper_tensor* const* outputs, size_t output_count) {
  return guarded([&] {
    check_output_count(program, output_count);
    const TensorList targets = from_handles(outputs, output_count, "outputs");
    const auto for_targets = [&](const auto& body) {
      for (size_t i = 0; i < targets.size(); ++i) {
        if (targets[i].defined()) body(i, program->outputs()[i], targets[i]);
      }
    };
    // The targets are checked before the call as far as possible, as the call may change the program's state.
    for_targets([](size_t, const TensorDescription& description, const Tensor& target) {
      check_target(description, description.shape, target);
      check_can_write(target);
    });
    const NoGrad no_grad;
    TensorList results = program->program(from_handles(inputs, input_count, "inputs"));

    for_targets([&](size_t i, const TensorDescription& description, const Tensor& target) {
      check_target(description, results[i].shape(), target);
      // A result may be a view of an input, whose memory may also be another output's target.
      if (storage_of(results[i])->external) results[i] = results[i].clone();
    });
    const Uninterrupted whole;
    for_targets([&](size_t i, const TensorDescription&, const Tensor& target) { target.copy_(results[i]); });
  });
}

taper_status taper_program_set_num_threads(taper_program* program, int32_t count) {
  return guarded([&] { program_of(program).set_num_threads(count); });
}

taper_status taper_program_reset(taper_program* program) {
  return guarded([&] { program_of(program).reset(); });
}

taper_status taper_program_train(taper_program* program, int32_t training) {
  return guarded([&] { program_of(program).train(training != 0); });
}

taper_status taper_program_set_requires_grad(taper_program* program, int32_t requires_grad) {
  return guarded([&] { program_of(program).requires_grad_(requires_grad != 0); });
}

taper_status taper_program_load_state_dict(taper_program* program, const char* path, int32_t strict) {
  return guarded(
      [&] { program_of(program).load_state_dict(load_tensors(given(path, "path")), strict != 0); });
}

taper_status taper_program_save(const taper_program* program, const char* path) {
  return guarded([&] { program_of(program).save(given(path, "path")); });
}
