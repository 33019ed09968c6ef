#include "quantization/quantization.h"

#include <taper/ops.h>

#include <cmath>

#include "core/dispatch/autocast.h"
#include "runtime/instance.h"

namespace taper {
namespace detail {
namespace {

// No mode or gradient of the caller's may reach the weights that are made here.
struct Plainly {
  Eagerly eagerly;
  DispatchGuard guard{dispatch_state().for_internal_work()};
  DefaultFloats floats;
};

Scheme find_scheme(const std::string& name) {
  constexpr std::array<std::string_view, 4> kNames{"int8-dynamic", "int8-static", "int8-weight",
                                                   "int4-weight"};
  const auto* found = std::ranges::find(kNames, name);
  check(found != kNames.end(), "there is no scheme '{}', only: {}", name, join(kNames));
  return static_cast<Scheme>(found - kNames.begin());
}

// So that writes to one program never reach another, and the first one's file may be replaced.
Exported with_own_weights(Exported model) {
  std::map<const Storage*, std::shared_ptr<Storage>> copies;
  for (Weight& weight : model.weights) {
    std::shared_ptr<Storage>& copy = copies[storage_of(weight.tensor)];
    if (!copy)
      copy = storage_of(weight.tensor)->external ? storage_of(weight.tensor)->copy()
                                                 : weight.tensor.impl_().storage;
    (weight.tensor = bare(weight.tensor)).impl_().storage = copy;
  }
  const Bytes samples = std::exchange(model.sample_inputs, Bytes::allocate(model.sample_inputs.size));
  std::copy_n(samples.data, samples.size, model.sample_inputs.data);
  return model;
}

// The work is done on the CPU, and its result goes to the source's GPU.
Program beside(const Program& source, const Program& made) {
  return has_host_memory(source.device()) ? made : made.to(source.device());
}

// Outputs that are not floats count only in a model that has no others, by the share that differ.
double relative_error(const std::vector<TensorList>& actual, const std::vector<TensorList>& expected) {
  const auto is_float = [](const Tensor& t) { return t.defined() && !is_integral(t.dtype()); };
  const bool has_floats = std::ranges::any_of(expected[0], is_float);
  double worst = 0;
  for (size_t output = 0; output < expected[0].size(); ++output) {
    double off = 0;
    double whole = 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      const Tensor& a = actual[i][output];
      const Tensor& b = expected[i][output];
      if (!b.defined() || is_float(b) != has_floats) continue;
      if (a.shape() != b.shape()) return 1;
      const auto squared = [](const Tensor& t) {
        return sum(square(abs(t).to(DType::float64))).item<double>();
      };
      const Tensor same = (a == b) | (isnan(a) & isnan(b));
      off += has_floats ? squared(masked_fill(a - b, same, 0)) : sum(~same).item<double>();
      whole += has_floats ? squared(masked_fill(b, ~isfinite(b), 0)) : static_cast<double>(b.numel());
    }
    const double error = off == 0 ? 0 : has_floats ? std::sqrt(off / whole) : off / whole;
    worst = std::max(worst, std::isfinite(error) ? error : std::numeric_limits<float>::max());
  }
  return worst;
}

// Whether that input has one value throughout the samples.
bool is_uniform(std::span<const Sample> samples, size_t input) {
  Tensor value;
  for (const Sample& sample : samples) {
    const auto& t = sample[input].get<Tensor>();
    if (t.numel() == 0) continue;
    if (!value.defined()) value = t.flatten()[0];
    if (any(t != value).item<bool>()) return false;
  }
  return true;
}

std::vector<Sample> samples_of(const Program& program, const std::vector<TensorList>& calibration) {
  std::vector<Sample> samples;
  samples.reserve(calibration.size());
  for (const TensorList& inputs : calibration) samples.push_back(program.instance_().leaves_for(inputs));
  return samples;
}

}  // namespace

Quantization::Quantization(const Program& program, const std::string& scheme, std::vector<Sample> calibration,
                           const QuantizeOptions& options, Progress progress)
    : source_(program),
      scheme_(find_scheme(scheme)),
      samples_(std::move(calibration)),
      has_calibration_(!samples_.empty()),
      excluded_(options.exclude),
      progress_(progress ? std::move(progress) : [](auto...) {}) {
  const Plainly plainly;
  check(options.observer == "histogram" || options.observer == "min-max",
        "the observer must be 'histogram' or 'min-max', not '{}'", options.observer);
  check(options.max_error.value_or(0) >= 0, "max_error must not be negative");
  check(scheme_ != Scheme::int8_static || !samples_.empty(),
        "int8-static needs calibration data: a few calls' worth of real inputs");
  model_ = program.instance_().snapshot();
  for (Sample& sample : samples_) {
    for (Value& input : sample) for_tensors(input, [](Tensor& t) { t = moved(t, {}); });
  }
  about(program.instance_().path(), [&] {
    for (size_t i = 0; i < samples_.size(); ++i)
      about(format("calibration sample {}", i), [&] { model_.signature.check_inputs(samples_[i]); });
    layers_ = find_layers(model_);
    check(!layers_.empty(),
          "the model has no linear layer, convolution or embedding with constant float weights. Is it "
          "quantized already?");
    for (const std::string& name : options.exclude) {
      const auto is_there = [&](const std::string& path) { return is_inside(path, name); };
      check(std::ranges::any_of(model_.graph.nodes, is_there, &Node::module) ||
                std::ranges::any_of(model_.weights, is_there, &Weight::name),
            "there is no module '{}' to exclude. The first layer is '{}'", name,
            layers_.empty() ? "" : layers_[0].name);
      std::erase_if(layers_, [&](const Layer& layer) { return layer.is_inside(name); });
    }
  });
  if (scheme_ == Scheme::int8_static || options.max_error)
    observe(scheme_ == Scheme::int8_static && options.observer == "histogram");
  if (options.max_error) keep_until(*options.max_error);
}

// Of a layer that the samples give only zeros, or never reach, neither the range nor the error is known.
void Quantization::observe(bool clip) {
  check_samples();
  progress_("calibrating", 0, 1);
  about(source_.instance_().path(), [&] { observe_ranges(model_, samples_, layers_, clip); });
  const auto is_unobserved = [](const Layer& layer) {
    return std::ranges::any_of(layer.products, [](const Product& p) {
      return p.kind != Product::Kind::table && p.range.first == p.range.second;
    });
  };
  std::ranges::copy_if(layers_, std::back_inserter(unobserved_), is_unobserved);
  std::erase_if(layers_, is_unobserved);
}

std::vector<Layer> Quantization::kept_layers() const {
  std::vector<Layer> kept = unobserved_;
  std::ranges::copy(std::span(layers_).first(kept_), std::back_inserter(kept));
  return kept;
}

// Real calls have uniform inputs too, such as masks, so calibration is doubted only if it has no others. An
// archive's sample is doubted as soon as its first or its largest input is uniform.
bool Quantization::has_real_samples() {
  if (!has_calibration_ && model_.sample_inputs.size == 0) return false;
  const Plainly plainly;
  const Sample& first = samples()[0];
  std::vector<size_t> tensors;
  for (size_t i = 0; i < first.size(); ++i) {
    if (first[i].is<Tensor>()) tensors.push_back(i);
  }
  if (tensors.empty()) return true;
  const auto varies = [&](size_t input) { return !is_uniform(samples_, input); };
  if (has_calibration_) return std::ranges::any_of(tensors, varies);
  const auto size = [&](size_t input) { return first[input].get<Tensor>().numel(); };
  return varies(tensors[0]) && varies(std::ranges::max(tensors, {}, size));
}

void Quantization::check_samples() {
  if (has_real_samples()) return;
  check(!has_calibration_,
        "each input of the calibration data repeats one value, as a dummy example does. Give real inputs");
  fail(
      "the archive's sample inputs are missing or a dummy, such as zeros, so the error cannot be measured on "
      "them. Give real inputs as calibration data");
}

Program Quantization::program_of(Exported model, bool optimize) const {
  const Instance& source = source_.instance_();
  return Program(std::make_shared<Instance>(
      std::move(model), source.path(),
      LoadOptions{.optimize = optimize && source.is_optimized(), .threads = source.threads}));
}

Program Quantization::prepared() const {
  const Plainly plainly;
  return beside(
      source_,
      program_of(with_own_weights(with_fake_quantization(model_, quantized_layers(), scheme_, excluded_))));
}

Program Quantization::quantized() const {
  const Plainly plainly;
  Exported faked = with_fake_quantization(model_, quantized_layers(), scheme_, excluded_);
  if (!quantized_layers().empty()) faked = with_quantized_weights(std::move(faked));
  return beside(source_, program_of(with_own_weights(std::move(faked))));
}

const std::vector<Sample>& Quantization::samples() {
  if (samples_.empty()) samples_.push_back(source_.instance_().sample_leaves());
  return samples_;
}

std::vector<TensorList> Quantization::outputs_of(Exported model, size_t count, bool optimize) {
  const Program program = program_of(in_eval_mode(std::move(model)), optimize);
  std::vector<TensorList> outputs;
  for (Sample sample : std::span(samples()).first(count)) {
    for (Value& input : sample)
      for_tensors(input, [](Tensor& t) { t = t.clone(); });  // The model may write it.
    outputs.push_back(as_tensors(program.instance_().run(sample)));
  }
  return outputs;
}

double Quantization::error_of(const Program& form) {
  const Plainly plainly;
  check_samples();
  if (expected_.empty()) expected_ = outputs_of(model_, samples().size(), true);
  return relative_error(outputs_of(form.instance_().snapshot(), samples().size(), true), expected_);
}

const std::vector<Quantization::Sensitivity>& Quantization::sensitivities() {
  if (sensitivities_.size() == layers_.size()) return sensitivities_;
  const Plainly plainly;
  check_samples();
  const std::vector<TensorList> expected = outputs_of(model_, 1, false);
  Exported in_eval = model_;
  in_eval.training.reset();
  std::vector<std::pair<double, Layer>> ranked;
  for (const Layer& layer : layers_) {
    progress_("measuring layers", ranked.size(), layers_.size());
    ranked.emplace_back(
        relative_error(outputs_of(with_fake_quantization(in_eval, {&layer, 1}, scheme_, excluded_), 1, false),
                       expected),
        layer);
  }
  std::ranges::stable_sort(ranked, std::greater(), &std::pair<double, Layer>::first);
  layers_.clear();
  for (auto& [error, layer] : ranked) {
    sensitivities_.push_back({layer.name, error});
    layers_.push_back(std::move(layer));
  }
  return sensitivities_;
}

// By bisection, in which the upper end always meets the limit. With every layer kept there is no error.
void Quantization::keep_until(double max_error) {
  if (error_of(quantized()) <= max_error) return;
  sensitivities();
  size_t too_few = 0;
  size_t enough = layers_.size();
  while (too_few + 1 < enough) {
    progress_("choosing layers", layers_.size() - (enough - too_few), layers_.size());
    kept_ = (too_few + enough) / 2;
    (error_of(quantized()) <= max_error ? enough : too_few) = kept_;
  }
  kept_ = enough;
}

std::map<std::string, TensorList> example_inputs_of(const Program& program, const Sample& sample) {
  const Plainly plainly;
  return about(program.instance_().path(), [&] {
    program.instance_().model().signature.check_inputs(sample);
    return inputs_by_module(program.instance_().snapshot(), sample);
  });
}

}  // namespace detail

Program quantize(const Program& program, const std::string& scheme,
                 const std::vector<TensorList>& calibration, const QuantizeOptions& options) {
  return detail::Quantization(program, scheme, detail::samples_of(program, calibration), options).quantized();
}

Program ao::quantization::prepare_qat(const Program& program, const std::string& scheme,
                                      const std::vector<TensorList>& calibration,
                                      const QuantizeOptions& options) {
  return detail::Quantization(program, scheme, detail::samples_of(program, calibration), options).prepared();
}

Program ao::quantization::convert(const Program& prepared) {
  using namespace detail;
  const Plainly plainly;
  const Instance& source = prepared.instance_();
  Exported model = about(source.path(), [&] {
    return with_own_weights(with_quantized_weights(in_eval_mode(source.snapshot())));
  });
  const LoadOptions options{.optimize = source.is_optimized(), .threads = source.threads};
  return beside(prepared, Program(std::make_shared<Instance>(std::move(model), source.path(), options)));
}

std::map<std::string, TensorList> ao::quantization::get_fqn_to_example_inputs(const Program& program,
                                                                              const TensorList& inputs) {
  return detail::example_inputs_of(program, program.instance_().leaves_for(inputs));
}

}  // namespace taper
