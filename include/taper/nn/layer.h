// Layer, the base class that gives every built-in layer its constructors and makes it callable as a Module.
#pragma once

#include <taper/nn/module.h>

#include <array>
#include <tuple>

namespace taper::nn {

// A convolution's padding: a size for each dimension, or "same" or "valid".
using Padding = std::variant<Shape, std::string>;

// Where a layer's parameters are made, and with which dtype.
struct Placement {
  std::optional<Device> device = {};
  std::optional<DType> dtype = {};
};

}  // namespace taper::nn

namespace taper::detail {

// Assigns positional and keyword arguments to typed variables, by Python's rules. The variables are listed in
// their positional order, and an optional one holds its default.
class ArgumentBinder {
 public:
  using Variable = std::variant<bool*, int64_t*, double*, std::string*, Shape*, Tensor*, TensorList*,
                                nn::Padding*, std::optional<int64_t>*, std::optional<double>*,
                                std::optional<DType>*, std::optional<Device>*>;

  ArgumentBinder& required(const char* name, Variable variable);
  ArgumentBinder& optional(const char* name, Variable variable);

  // `callee` is the name that an error gives.
  void bind(std::string_view callee, const std::vector<nn::Argument>& arguments) const;
  // Returns a text such as "in_features out_features bias=True".
  std::string signature() const;

 private:
  struct Entry {
    const char* name;
    Variable variable;
    bool is_required;
  };
  std::vector<Entry> entries_;
};

// Checks the placement and runs `build`, with the layer's name in front of any error.
void build_layer(std::string_view name, const nn::Placement& placement, const std::function<void()>& build);

// Chooses among the names of a layer's forms for 1, 2 and 3 dimensions.
constexpr const char* name_for_dims(int dims, const std::array<const char*, 3>& names) {
  return names.at(dims - 1);
}

inline TensorList as_results(const Tensor& result) { return {result}; }
inline TensorList as_results(TensorList results) { return results; }

}  // namespace taper::detail

namespace taper::nn {

// The options of a layer that has none.
struct NoOptions {
  static void declare_(detail::ArgumentBinder& /*binder*/) {}
};

// A layer is a class `Self` that derives from this one, and has
//   - a `kName`, for errors;
//   - a typed forward();
//   - a build_(), if it has parameters, buffers or submodules, or options to check;
//   - a `kInputs` or a call_(), if forward() takes anything but one tensor.
// Its options are a struct whose declare_() gives their names and their positional order.
template <class Self, class LayerOptions = NoOptions>
class Layer : public Module {
 public:
  using Options = LayerOptions;

  // Takes typed options: Conv2d({.in_channels = 3, .out_channels = 16, .kernel_size = 3, .padding = 1}).
  explicit Layer(const Options& options, const Placement& placement = {}) { initialize(options, placement); }

  // Takes PyTorch's arguments, by position or by name: Conv2d(3, 16, 3, arg("padding", 1)).
  template <class... A>
    requires(std::convertible_to<A, Argument> && ...)
  explicit Layer(const A&... arguments) : Layer(std::vector<Argument>{Argument(arguments)...}, Loose_()) {}

  // A list of sizes is the first argument, as in LayerNorm({5, 6}). It must not be read as several options.
  template <size_t kCount>
  explicit Layer(const int64_t (&sizes)[kCount]) : Layer(Shape(sizes, sizes + kCount)) {}

  const Options& options() const { return *options_; }

  struct Loose_ {};
  Layer(const std::vector<Argument>& arguments, Loose_ /*tag*/) {
    Options options;
    Placement placement;
    detail::ArgumentBinder binder;
    options.declare_(binder);
    binder.optional("device", &placement.device).optional("dtype", &placement.dtype);
    binder.bind(Self::kName, arguments);
    initialize(options, placement);
  }

  // Makes a typed handle to a module that is already such a layer.
  Layer(const Module& module, std::shared_ptr<const Options> options)
      : Module(module), options_(std::move(options)) {}

  // The names of forward()'s tensors.
  static constexpr std::array kInputs{"input"};

  void build_(const Placement& /*placement*/) const {}

  // Calls forward() with the arguments of Module::call().
  TensorList call_(const std::vector<Argument>& arguments) const {
    std::array<Tensor, Self::kInputs.size()> inputs;
    detail::ArgumentBinder binder;
    for (size_t i = 0; i < inputs.size(); ++i) binder.required(Self::kInputs[i], &inputs[i]);
    binder.bind(Self::kName, arguments);
    const auto& self = static_cast<const Self&>(*this);
    return std::apply([&](const auto&... each) { return detail::as_results(self.forward(each...)); }, inputs);
  }

 private:
  void initialize(const Options& options, const Placement& placement) {
    options_ = std::make_shared<const Options>(options);
    set_layer_name_(Self::kName);
    set_forward_([options = options_](const Module& module, const std::vector<Argument>& arguments) {
      return Self(module, options).call_(arguments);
    });
    detail::build_layer(Self::kName, placement, [&] { Self(*this, options_).build_(placement); });
  }

  std::shared_ptr<const Options> options_;
};

// A layer with parameters named "weight" and "bias". A parameter that its options leave out is undefined.
template <class Self, class LayerOptions>
struct AffineLayer : Layer<Self, LayerOptions> {
  using Layer<Self, LayerOptions>::Layer;
  Tensor weight() const { return this->own_tensor_("weight"); }
  Tensor bias() const { return this->own_tensor_("bias"); }
};

}  // namespace taper::nn
