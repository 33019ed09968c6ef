#include "lora/peft_files.h"

#include <taper/ops.h>

#include <filesystem>

#include "base/file.h"
#include "lora/peft_config.h"

namespace taper::lora {
namespace {

constexpr const char* kConfigFile = "/adapter_config.json";
constexpr const char* kTensorFile = "/adapter_model.safetensors";
constexpr const char* kPickledTensorFile = "/adapter_model.bin";

// PEFT wraps the model twice, and keeps each adapted module inside its own as `base_layer`.
constexpr std::string_view kModelPrefix = "base_model.model.";
constexpr std::string_view kBaseLayer = ".base_layer";

std::string name_in_model(std::string key) {
  check(key.starts_with(kModelPrefix), "the name of tensor '{}' does not start with '{}'", key, kModelPrefix);
  key.erase(0, kModelPrefix.size());
  const std::string step = std::string(kBaseLayer) + ".";
  for (size_t at = key.find(step); at != std::string::npos; at = key.find(step))
    key.erase(at, kBaseLayer.size());
  return key;
}

// `name` is that of a module or a weight.
std::string name_in_peft(const std::string& name, const Adapters& adapters) {
  const std::string parent = parent_of(name);
  if (parent.empty()) return std::string(kModelPrefix) + name;
  const bool is_wrapped = adapters.contains(parent) && !leaf_of(name).starts_with("lora_");
  return name_in_peft(parent, adapters) + std::string(is_wrapped ? kBaseLayer : "") + "." + leaf_of(name);
}

// Returns the layer whose adapter has a parameter of this name.
std::optional<std::string> layer_of_parameter(const std::string& name) {
  for (const LayerKind kind : {LayerKind::linear, LayerKind::embedding}) {
    for (const std::string& suffix : {down_name("", kind), up_name("", kind)}) {
      if (name.ends_with(suffix)) return name.substr(0, name.size() - suffix.size());
    }
  }
  return std::nullopt;
}

// Checks the rank before allocating by it.
Adapter read_adapter(const TensorDict& tensors, const std::string& name, const BaseLayer& layer,
                     const Options& options) {
  const std::array names{down_name(name, layer.kind), up_name(name, layer.kind)};
  for (const std::string& parameter : names)
    check(tensors.contains(parameter), "the adapter of '{}' lacks '{}'", name, parameter);
  const Tensor& down = tensors.at(names[0]);
  check(down.dim() > 0 && down.size(0) == options.rank && down.numel() > 0,
        "'{}' has shape {}, but adapter_config.json gives it rank {}", names[0], down.shape(), options.rank);
  Adapter adapter = zero_adapter(layer, options);
  for (const auto& [parameter, target] :
       {std::pair(names[0], adapter.down), std::pair(names[1], adapter.up)}) {
    const Tensor& source = tensors.at(parameter);
    check(source.shape() == target.shape() && is_floating_point(source.dtype()),
          "'{}' is {} of shape {}, but this model needs floats of shape {}. Were the adapters trained on "
          "another "
          "model?",
          parameter, source.dtype(), source.shape(), target.shape());
    target.copy_(source);
  }
  return adapter;
}

}  // namespace

AdapterFiles read_adapter_files(const std::string& folder, const BaseLayers& layers) {
  const auto exists = [&](const char* file) {
    std::error_code error;
    return std::filesystem::exists(folder + file, error);
  };
  check(exists(kConfigFile), "{}: this is not a folder with an adapter_config.json", folder);
  const bool is_pickled = !exists(kTensorFile) && exists(kPickledTensorFile);
  const std::string path = folder + (is_pickled ? kPickledTensorFile : kTensorFile);
  const TensorDict stored = load_tensors(path);

  AdapterFiles files;
  TensorDict parameters;
  std::set<std::string> adapted;
  for (const auto& [key, tensor] : stored) {
    const std::string name = with_error_context(path, [&] { return name_in_model(key); });
    if (const std::optional<std::string> layer = layer_of_parameter(name)) {
      adapted.insert(*layer);
      parameters[name] = tensor;
    } else if (key.ends_with(std::string(kBaseLayer) + ".weight")) {
      files.base_matrices[parent_of(name)] = tensor;
    } else {
      files.weights[name] = tensor;
    }
  }
  const PeftConfig config = with_error_context(folder + kConfigFile, [&] {
    return read_peft_config(read_file(folder + kConfigFile).text(), adapted);
  });
  with_error_context(path, [&] {
    check(!adapted.empty(), "it holds no adapter");
    for (const std::string& name : adapted) {
      const BaseLayer& layer = adaptable_layer(layers, name);
      const bool follows_parent = is_adapted_with_parent(layers, name) && adapted.contains(parent_of(name));
      files.adapters[name] =
          read_adapter(parameters, name, layer, config.options.at(follows_parent ? parent_of(name) : name));
      if (follows_parent && config.doubles_out_proj) files.adapters[name].up.mul_(2);
    }
    check(parameters.size() == 2 * adapted.size(), "a layer has the adapters of two kinds of layers");
  });
  return files;
}

void write_adapter_files(const std::string& folder, const Exported& model, const BaseLayers& layers) {
  Adapters adapters = adapters_of(model);
  for (const auto& [name, adapter] : Adapters(adapters)) {
    adaptable_layer(layers, name);
    if (is_adapted_with_parent(layers, name))
      adapters.try_emplace(parent_of(name), zero_adapter(layers.at(parent_of(name)), adapter.options));
  }
  TensorDict tensors;
  std::set<std::string> own_parameters;
  for (const auto& [name, adapter] : adapters) {
    const LayerKind kind = layers.at(name).kind;
    tensors[name_in_peft(down_name(name, kind), adapters)] = adapter.down;
    tensors[name_in_peft(up_name(name, kind), adapters)] = adapter.up;
    own_parameters.insert({down_name(name, kind), up_name(name, kind)});
  }
  // Of an adapted module, or of the model itself, only the trained parameters are saved.
  std::set<std::string> saved_modules;
  for (const Weight& weight : model.weights) {
    if (!weight.tensor.requires_grad() || own_parameters.contains(weight.name)) continue;
    const std::string module = parent_of(weight.name);
    if (!module.empty() && !adapters.contains(module)) saved_modules.insert(module);
    tensors[name_in_peft(weight.name, adapters)] = weight.tensor;
  }
  for (const Weight& weight : model.weights) {
    const bool is_state = weight.kind == Weight::Kind::parameter || weight.kind == Weight::Kind::buffer;
    if (is_state && saved_modules.contains(parent_of(weight.name)))
      tensors[name_in_peft(weight.name, adapters)] = weight.tensor;
  }
  const std::string config = write_peft_config(model, layers, adapters, saved_modules);

  std::error_code error;
  std::filesystem::create_directories(folder, error);
  check(!error, "{}: cannot make the folder: {}", folder, error.message());
  save_tensors(tensors, folder + kTensorFile);
  write_file_atomically(folder + kConfigFile, config);
}

}  // namespace taper::lora
