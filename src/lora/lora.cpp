// The functions of taper::lora. Each edits a copy of the program's model, so a failure changes nothing.
#include <taper/ops.h>

#include "core/dispatch/autocast.h"
#include "lora/merging.h"
#include "lora/peft_files.h"
#include "runtime/editing.h"
#include "runtime/modules/parts.h"

namespace taper::lora {
namespace {

// Gives `body` a copy of the program's model. The caller's modes and autograd do not see what it computes.
void with_model(const Program& program, FunctionRef<void(Exported&)> body) {
  const EagerScope eagerly;
  const DispatchGuard guard(dispatch_state().for_internal_work());
  const DefaultFloats floats;
  with_error_context(program.session_().path(), [&] {
    Exported model = editable_model(program.session_());
    body(model);
  });
}

// Modules that the user has put into the program become a part of its graph, where they can have adapters.
void absorb_new_modules(const Program& program) {
  if (program.session_().parts()) Parts::of(program.session_()).absorb_changes();
}

void check_has_adapters(const Exported& model) {
  check(!adapters_of(model).empty(), "the program has no adapters. Call lora.add() or lora.load() first");
}

std::set<std::string> parameter_names(const Adapters& adapters, const BaseLayers& layers) {
  std::set<std::string> names;
  for (const auto& [name, adapter] : adapters) {
    const LayerKind kind = adaptable_layer(layers, name).kind;
    names.insert({down_name(name, kind), up_name(name, kind)});
  }
  return names;
}

// Makes the parameters with those names require grad, and no others.
void train_only(const Program& program, const std::set<std::string>& names) {
  const ProgramSession& session = program.session_();
  const std::vector<Weight>& weights = session.model().weights;
  const TensorList& tensors = session.own_weights().without_values();
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].kind == Weight::Kind::parameter) tensors[i].requires_grad_(false);
  }
  // A tied weight may be named only once, so this is a second loop.
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].kind == Weight::Kind::parameter && names.contains(weights[i].name))
      tensors[i].requires_grad_(is_floating_point(tensors[i].dtype()));
  }
}

// A saved copy of a layer's weight must be the layer's own, as far as 8 bits can tell.
void check_base_matrices(Exported& model, const BaseLayers& layers, const TensorDict& saved) {
  constexpr double kMaxError = 0.05;
  for (const auto& [name, tensor] : saved) {
    const Tensor own = read_matrices(model, {name}).at(name).cpu();
    const Tensor given =
        adaptable_layer(layers, name).is_stored_transposed && tensor.dim() == 2 ? tensor.t() : tensor;
    check(
        given.shape() == own.shape() &&
            norm(own - given).item<double>() <= kMaxError * norm(own).item<double>(),
        "the adapters come with another weight for the quantized layer '{}'. Load them into the float model, "
        "merge them, and quantize the result",
        name);
  }
}

// Sorts the weights that come with adapters by how they get into the model.
struct SavedWeights {
  SavedWeights(Exported& model, const BaseLayers& layers, const AdapterFiles& files) {
    TensorDict of_quantized_layers;
    for (const auto& [name, tensor] : files.base_matrices) {
      if (adaptable_layer(layers, name).is_quantized)
        of_quantized_layers[name] = tensor;
      else
        add_stored(model, name + ".weight", tensor);
    }
    check_base_matrices(model, layers, of_quantized_layers);
    for (const auto& [name, tensor] : files.weights) {
      const auto layer = name.ends_with(".weight") ? layers.find(parent_of(name)) : layers.end();
      if (layer != layers.end() && (layer->second.is_quantized || is_tied(model, layer->second.weight)))
        add_matrix(layer->first, layer->second, tensor);
      else
        add_stored(model, name, tensor);
    }
  }

  static bool is_tied(const Exported& model, size_t weight) {
    const auto key = [](const Weight& w) { return view_key(w.tensor); };
    return std::ranges::count(model.weights, key(model.weights[weight]), key) > 1;
  }

  static void check_shape(const std::string& name, const Tensor& given, const Shape& shape) {
    check(given.shape() == shape,
          "the adapters come with a '{}' of shape {}, and the model's has shape {}. Replace that layer "
          "first, or "
          "export the model with the same --num-labels",
          name, given.shape(), shape);
  }

  void add_stored(const Exported& model, const std::string& name, const Tensor& tensor) {
    const std::optional<size_t> index = find_weight(model, name);
    check(index.has_value(), "the adapters come with a weight '{}', which the model does not have", name);
    const Tensor& own = model.weights[*index].tensor;
    check(is_integral(own.dtype()) == is_integral(tensor.dtype()),
          "'{}' is {} in the model, and cannot take {}", name, own.dtype(), tensor.dtype());
    check_shape(name, tensor, own.shape());
    stored[name] = tensor;
  }

  void add_matrix(const std::string& name, const BaseLayer& layer, const Tensor& tensor) {
    check(
        !layer.is_quantized || !layer.sites[0].use.is_transposed,
        "the adapters come with a weight for '{}', which is quantized. Quantize with that layer in `exclude`",
        name);
    const Tensor matrix = layer.is_stored_transposed && tensor.dim() == 2 ? tensor.t() : tensor;
    check_shape(name + ".weight", matrix, layer.shape);
    matrices[name] = matrix;
  }

  TensorDict stored;  // These take the place of weights of the same names.
  Matrices
      matrices;  // These are for layers that are quantized or tied, and now get float weights of their own.
};

// The new tensors leave the weights of the program's clones as they are.
void replace_stored(Exported& model, const TensorDict& tensors) {
  for (const auto& [name, tensor] : tensors) {
    const Tensor old = model.weights[*find_weight(model, name)].tensor;
    const Tensor replacement = empty_like(old).copy_(tensor);
    for (Weight& weight : model.weights) {
      if (old.numel() > 0 && view_key(weight.tensor) == view_key(old)) weight.tensor = replacement;
    }
  }
}

// Loads into adapters that exist, and so keeps the parameters that an optimizer may hold.
void overwrite(const Exported& model, const Adapters& present, const Adapters& loaded,
               const SavedWeights& saved) {
  const auto is_alike = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.options.rank == b.second.options.rank &&
           a.second.scale() == b.second.scale();
  };
  check(std::ranges::equal(present, loaded, is_alike) && saved.matrices.empty(),
        "the program has other adapters than the folder. Call lora.remove() or lora.merge() first");
  for (const auto& [name, adapter] : loaded) {
    present.at(name).down.copy_(adapter.down);
    present.at(name).up.copy_(adapter.up);
  }
  for (const auto& [name, tensor] : saved.stored)
    model.weights[*find_weight(model, name)].tensor.copy_(tensor);
}

}  // namespace

Program add(const Program& program, const std::vector<std::string>& targets, const Options& options) {
  check_options(options);
  absorb_new_modules(program);
  with_model(program, [&](Exported& model) {
    const BaseLayers layers = find_base_layers_in_any_mode(model);
    Adapters adapters;
    for (const std::string& name : choose_layers(model, layers, targets))
      adapters[name] = new_adapter(layers.at(name), options);
    insert_adapters(model, layers, adapters);
    const std::set<std::string> trained = parameter_names(adapters_of(model), layers);
    replace_model(program.session_(), std::move(model));
    train_only(program, trained);
  });
  return program;
}

Program merge(const Program& program, bool dequantize) {
  absorb_new_modules(program);
  with_model(program, [&](Exported& model) {
    check_has_adapters(model);
    merge_adapters(model, dequantize);
    replace_model(program.session_(), std::move(model));
  });
  return program;
}

Program remove(const Program& program) {
  absorb_new_modules(program);
  with_model(program, [&](Exported& model) {
    check_has_adapters(model);
    remove_adapters(model);
    replace_model(program.session_(), std::move(model));
  });
  return program;
}

void save(const Program& program, const std::string& folder) {
  with_model(program, [&](Exported& model) {
    SessionParts* parts = program.session_().parts();
    if (parts && parts->changed_weights()) model = *parts->changed_model();
    check_has_adapters(model);
    write_adapter_files(folder, model, find_base_layers_in_any_mode(model));
  });
}

Program load(const Program& program, const std::string& folder, bool trainable) {
  absorb_new_modules(program);
  with_model(program, [&](Exported& model) {
    const BaseLayers layers = find_base_layers_in_any_mode(model);
    const AdapterFiles files = read_adapter_files(folder, layers);
    const SavedWeights saved(model, layers, files);
    std::set<std::string> trained = parameter_names(files.adapters, layers);
    for (const auto& [name, tensor] : files.weights) trained.insert(name);

    if (const Adapters present = adapters_of(model); !present.empty()) {
      overwrite(model, present, files.adapters, saved);
    } else {
      replace_stored(model, saved.stored);
      if (!saved.matrices.empty()) replace_matrices(model, saved.matrices, /*dequantize=*/true);
      insert_adapters(model, find_base_layers_in_any_mode(model), files.adapters);
      replace_model(program.session_(), std::move(model));
    }
    train_only(program, trainable ? trained : std::set<std::string>());
  });
  return program;
}

}  // namespace taper::lora
